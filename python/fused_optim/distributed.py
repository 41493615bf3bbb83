"""Loading torch.distributed.checkpoint folders, whatever format they hold."""

import contextlib as _contextlib
import os as _os
from collections.abc import Iterator

import torch

from ._checkpoint.loader import Loader as _Loader
from ._optimizers import base as _base
from ._options.tables import Tables as _Tables
from ._sharding.ranks import Ranks as _Ranks

__all__ = ["load_optimizer"]


def load_optimizer(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    checkpoint_id: str | _os.PathLike[str],
    key: str = "optimizer",
) -> None:
    """Loads the optimizer in a distributed checkpoint, and converts it to this one's format.

    The folder may be from torch's optimizer of the same rule or from ours, in any precision, with
    any placements and on any number of ranks. The state is read one parameter at a time. A folder
    that does not fit raises and changes nothing. If the parameters are DTensors, every rank of
    their meshes must call this, and an error on one rank is raised on all.

    Args:
        model: gives the parameters their names. Its weights are not loaded.
        optimizer: one of this package's, or a trainer's wrapper of one.
        checkpoint_id: the folder that `torch.distributed.checkpoint.save` wrote.
        key: where the saved dict had the optimizer. Join the keys of nested dicts with dots.
    """
    from ._checkpoint import folder, sharded  # torch.distributed.checkpoint is slow to import

    optimizer = getattr(optimizer, "optimizer", optimizer)
    if not isinstance(optimizer, _base.FusedOptimizer):
        raise TypeError(f"load_optimizer needs an optimizer of fused_optim, not {type(optimizer)}")
    core, groups = _base.core_of(optimizer), optimizer.param_groups
    ranks = _Ranks(groups, [], None)
    with _failing_together(ranks):
        opened = folder.Folder(checkpoint_id)
        state_dict = sharded.state_dict_of(opened, key, model, groups, core.spec)
        _Loader(core).check(_Tables.of(optimizer), state_dict)
    with _failing_together(ranks):
        optimizer.load_state_dict(state_dict)


@_contextlib.contextmanager
def _failing_together(ranks: _Ranks) -> Iterator[None]:
    try:
        yield
    except Exception:
        ranks.has_any_failed(True)
        raise
    if ranks.has_any_failed(False):
        raise RuntimeError("load_optimizer failed on another rank, whose error gives the cause")
