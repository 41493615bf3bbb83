"""Noticing a wrapper, such as DDP, that averages gradients after autograd has called them final."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._runtime import torch_internals
from .._tensors import shards

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def _note_wrapper(parent: torch.nn.Module, name: str, child: object) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


torch.nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def known_reducer(params: Sequence[Tensor]) -> str | None:
    """Names the wrapper of any of these, unless that is a DDP older than this module."""
    if any(map(shards.is_under_fsdp1, params)):
        return "FullyShardedDataParallel has not yet reduced the gradients; use fully_shard"
    if _is_under_ddp(params):
        gc.collect()  # the wrapper may be garbage
        if _is_under_ddp(params):
            return "DistributedDataParallel (DDP) has not yet reduced the gradients"
    return None


def _is_under_ddp(params: Sequence[Tensor]) -> bool:
    theirs = {id(p) for ddp in _wrappers if "reducer" in vars(ddp) for p in ddp.parameters()}
    return bool(theirs) and not theirs.isdisjoint(map(id, params))


class _Reads(torch_internals.TorchDispatchMode):
    def __init__(self, tensor: Tensor | None) -> None:
        super().__init__()
        self._tensor = tensor
        self.has_seen_one = False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.has_seen_one |= any(argument is self._tensor for argument in args)
        return function(*args, **(kwargs or {}))


def after_other_hooks(param: Tensor, go_on: Callable[[bool], None]) -> None:
    """From the parameter's post-accumulate hook: later calls go_on(whether a hook read .grad).

    Reducers hang their hooks on the node that accumulates the gradient, and autograd runs those
    after the parameter's own. So this finds a reducer whenever and however it was made.
    """
    node = torch_internals.running_autograd_node()
    if getattr(node, "variable", None) is not param:  # FSDP2 calls the parameter's hooks itself
        return go_on(False)

    def last_hook(*_: object) -> None:
        handle.remove()
        torch_internals.pop_dispatch_mode()
        go_on(reads.has_seen_one)

    handle = node.register_hook(last_hook)
    # If a hook raises, autograd puts back the stack of modes, but would not undo a `with`.
    torch_internals.push_dispatch_mode(reads := _Reads(param.grad))
