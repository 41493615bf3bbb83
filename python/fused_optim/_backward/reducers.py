"""Noticing a wrapper, such as DDP, that averages gradients after autograd has called them final."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._runtime import torch_internals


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
