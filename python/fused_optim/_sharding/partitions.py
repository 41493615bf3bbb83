"""Wrappers that give each rank's optimizer a part of the model as plain tensors.

Nothing in such a tensor says that it is a part, so the optimizer has to recognise the wrapper.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from .._runtime import callers, torch_internals


class Partition(NamedTuple):
    wrapper: str  # its name, for messages
    cuts_tensors: bool
    # How to clip, unless `ranks` lets the step do so.
    remedy: str = ""
    takes_norm_group: bool = True
    # The process group that has the other parts, if it is known.
    ranks: Any = None
    # Gives the optimizer whose groups overwrite ours before each step, or None.
    outer: Callable[[], Any] = lambda: None


_FSDP1 = Partition(
    "FullyShardedDataParallel",
    cuts_tensors=True,
    remedy="Pass norm_group='world', or the process group that it shards over",
)
_DEEPSPEED = Partition(
    "DeepSpeed's engine",
    cuts_tensors=True,
    remedy="The engine steps one partition at a time, so even norm_group cannot join them. Use "
    "its own gradient_clipping and loss scaling",
    takes_norm_group=False,
)


def at_construction() -> Partition | None:
    """ZeroRedundancyOptimizer makes the optimizer itself."""
    module = sys.modules.get("torch.distributed.optim")
    zero = module and callers.instance_of(module.ZeroRedundancyOptimizer, "_init_local_optimizer")
    if not zero:
        return None
    name = "ZeroRedundancyOptimizer"
    return Partition(name, cuts_tensors=False, ranks=zero.process_group, outer=weakref.ref(zero))


def at_first_step(params: Iterable[Tensor]) -> Partition | None:
    """These wrappers replace the parameters of an optimizer that exists already."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    module = sys.modules.get("deepspeed.runtime.base_optimizer")
    if module and callers.instance_of(module.ZeROOptimizer, "step", "initialize_optimizer_states"):
        return _DEEPSPEED
    return _FSDP1 if torch_internals.are_cut_by_fsdp1(params) else None
