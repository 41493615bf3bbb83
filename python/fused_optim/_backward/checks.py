"""What makes a step during backward wrong."""

from collections.abc import Sequence
from typing import NoReturn

from torch import Tensor

from .._options.groups import Group, shared_memory_error
from .._step.core import Core
from .._tensors import overlap, shards

SCALED = "a GradScaler has scaled this loss, and must see all gradients to skip on overflow"
REDUCED = (
    "a hook reads each gradient after it is final, as DistributedDataParallel (DDP) does to "
    "reduce it"
)


def check_options(core: Core) -> None:
    settings = core.settings
    if core.spec.totals:
        refuse(f"{core.name} needs a sum over all parameters before it can end a step")
    if settings.max_grad_norm:
        refuse("max_grad_norm needs the norm of all gradients before the first update")
    if settings.skip_nonfinite:
        refuse("skip_nonfinite must see all gradients before the first update")
    if settings.skip_spikes:
        refuse("skip_spikes needs the norm of all gradients before the first update")
    if settings.fuse_grad_scaler:
        refuse("fuse_grad_scaler skips on overflow, so must see all gradients before an update")


def check_params(groups: list[Group], trained: Sequence[Tensor]) -> None:
    if any(map(shards.is_under_fsdp1, trained)):
        refuse("FullyShardedDataParallel has not yet reduced the gradients; use fully_shard")
    # A step checks only the parameters of its own bucket.
    if pair := overlap.find_pair([shards.local_part(param) for param in trained]):
        raise shared_memory_error(groups, trained[pair[0]], trained[pair[1]])


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"step_in_backward cannot be used: {reason}")
