"""Noticing that backward reads weights which the same backward pass has already updated.

Autograd orders every use of a parameter that has a gradient. It knows nothing of `w.detach()` in a
block that activation checkpointing runs again. So until backward ends, an updated parameter has a
subclass that sees what is done with it.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._runtime import callers
from .._runtime.torch_internals import without_subclass_functions


class _Updated:
    __slots__ = ()
    own_class: ClassVar[type]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with without_subclass_functions():
            result = function(*args, **(kwargs or {}))
            is_outside_autograd = isinstance(result, Tensor) and not (
                result.requires_grad and torch.is_grad_enabled()
            )
        name = getattr(function, "__name__", "")
        takes_only_its_type = name.endswith(("_like", "_as")) or name.startswith("new_")
        if is_outside_autograd and not takes_only_its_type and _is_computing_gradients():
            raise RuntimeError(
                "step_in_backward has already updated a weight that backward now reads outside "
                "autograd, as a checkpointed block does with `weight.detach()`. Use step(), or "
                "pass that block a clone of the weight"
            )
        return result


class _UpdatedParameter(_Updated, torch.nn.Parameter):
    __slots__ = ()
    own_class = torch.nn.Parameter


class _UpdatedTensor(_Updated, Tensor):
    __slots__ = ()
    own_class = Tensor


_WATCHED: dict[type, Any] = {cls.own_class: cls for cls in (_UpdatedParameter, _UpdatedTensor)}


def _is_computing_gradients() -> bool:
    """True in a recomputation or a custom Function's backward; false in a hook, which may log."""
    for frame in callers.frames():
        module = frame.f_globals.get("__name__", "")
        if module in ("torch.utils.checkpoint", "torch.autograd.function"):
            return True
        if module == "torch.autograd.graph" or module.endswith("_backward.block"):
            return False  # where the innermost backward pass, or our own hook, began
    return False


class UpdatedParameters:
    def __init__(self) -> None:
        self._params: list[Any] = []

    def add(self, param: Tensor) -> None:
        if watched := _WATCHED.get(type(param)):
            self._params.append(param)
            param.__class__ = watched

    def release(self) -> None:
        while self._params:
            param = self._params.pop()
            param.__class__ = getattr(param, "own_class", type(param))
