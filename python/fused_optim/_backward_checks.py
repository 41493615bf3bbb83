"""What makes a step during backward wrong."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from . import _groups, _overlap, _reducers, _shards

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer

SCALED = "a GradScaler has scaled this loss, and must see all gradients to skip on overflow"
REDUCED = (
    "a hook reads each gradient after it is final, as DistributedDataParallel (DDP) does to "
    "reduce it"
)


def check_options(optimizer: "FusedOptimizer") -> None:
    settings = optimizer._settings
    if not optimizer._is_elementwise:
        refuse(f"{type(optimizer).__name__}'s rule is not element-wise")
    if settings.max_grad_norm:
        refuse("max_grad_norm needs the norm of all gradients before the first update")
    if settings.skip_nonfinite:
        refuse("skip_nonfinite must see all gradients before the first update")
    if settings.fuse_grad_scaler:
        refuse("fuse_grad_scaler skips on overflow, so must see all gradients before an update")


def check_params(groups: list[_groups.Group], trained: Sequence[Tensor]) -> None:
    if reason := _reducers.known_reducer(trained):
        refuse(reason)
    # A step checks only the parameters of its own bucket.
    if pair := _overlap.find_pair([_shards.local_part(param) for param in trained]):
        raise _groups.shared_memory_error(groups, trained[pair[0]], trained[pair[1]])


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"step_in_backward cannot be used: {reason}")
