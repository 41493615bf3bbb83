"""What ZeroRedundancyOptimizer's own checkpoints would leave out.

That class saves its own groups and our entries of state, but not our groups with their notes.
"""

from typing import Any

from torch.optim import Optimizer

from .._options.tables import Tables
from .._step.skips import Skips

_KEY = "fused_optim_skips_v1"


def keep_skips(zero: Optimizer, inner: Optimizer, skips: Skips) -> None:
    """All ranks skip the same steps, so any rank's counts and history serve for all."""

    def save(_: Optimizer, saved: dict[str, Any]) -> None:
        if noted := skips.saved():
            saved[_KEY] = noted

    def load(_: Optimizer, saved: dict[str, Any]) -> None:
        skips.restore(Tables.of(inner), saved.get(_KEY))

    zero.register_state_dict_post_hook(save)
    zero.register_load_state_dict_pre_hook(load)
