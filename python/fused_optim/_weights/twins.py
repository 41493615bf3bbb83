"""A twin is what a module computes with in the place of a parameter: a view of its copy."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_internals
from .._runtime.entry import never_compiled
from .._tensors import guards
from .weight import Weight

_set_data = inspect.getattr_static(Tensor, "data").__set__


class Twin(Tensor):
    """A write through `.data` advances its version too, so that no write to a weight is lost.

    Its hooks, its `.grad` and whether it is trained are those of the parameter.
    """

    __torch_function__ = torch_internals.no_torch_function
    _is_param = True  # which makes it an instance of nn.Parameter
    is_held = True  # by its module, which goes on computing with it
    stands_for: Tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise RuntimeError(
                "a weight that is on the host cannot change its shape or dtype during a forward "
                "pass. Run the model once before you call offload_weights"
            )
        self.detach().copy_(values.detach())

    @property
    def grad(self) -> Tensor | None:
        return None if torch_internals.is_being_compiled() else self.stands_for.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.stands_for.grad = None if value is None else value.cpu()

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        device = self.device

        def on_the_device(gradient: Tensor | None) -> Tensor | None:
            new = None if gradient is None else hook(gradient.to(device))
            return None if new is None else new.cpu()

        return self.stands_for.register_hook(on_the_device)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> Any:
        return self.stands_for.register_post_accumulate_grad_hook(hook)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode and self.is_held and not self.requires_grad:
            raise RuntimeError(
                "a weight that is on the host cannot be unfrozen while its own block computes. "
                "Unfreeze it before that block is called"
            )
        self.stands_for.requires_grad_(mode)
        return self if mode else self.detach_()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)


class _LentTwin(Twin):
    """For code outside the weight's block. The block has computed with another twin."""

    is_held = False
    anchor: Tensor | None

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.autograd.grad:  # which hands on its inputs by position
            inputs = [
                each.anchor if isinstance(each, cls) and each.requires_grad else each
                for each in args[1]
            ]
            args = (args[0], inputs, *args[2:])
        elif function in (torch.autograd.backward, Tensor.backward):
            kwargs = torch_internals.map_instances(cls, lambda each: each.stands_for, kwargs)
        with torch_internals.without_subclass_functions():
            return function(*args, **kwargs)


class Twins:
    """All the twins of a weight share one anchor until `forget`.

    So autograd adds up a tied weight's gradients in the order that it would for a resident weight.
    """

    def __init__(self) -> None:
        self._anchors: dict[Weight, Tensor] = {}

    def of(self, weight: Weight, values: Tensor, is_lent: bool) -> Tensor:
        with torch.inference_mode(False):  # this turns autograd on, too
            twin: Twin = torch_internals.as_class(values, _LentTwin if is_lent else Twin)
            if weight.param.requires_grad:
                if weight not in self._anchors:
                    self._anchors[weight] = weight.new_anchor()
                twin = _attached(twin, self._anchors[weight])
        vars(twin).update(
            guards.attributes_of(weight.param),
            stands_for=weight.param,
            anchor=self._anchors.get(weight),
        )
        return twin

    def forget(self) -> None:
        self._anchors.clear()


def _attached(twin: Twin, anchor: Tensor) -> Twin:
    """Autograd sums a result's gradients in the dtype that the result had when it was made.

    So a twin that has the anchor's dtype for that moment follows the parameter's `grad_dtype`.
    """
    if twin.dtype != anchor.dtype:
        values = twin.detach()
        _set_data(twin, anchor)
        _set_data(twin := _Attach.apply(anchor, [twin]), values)
        return twin
    attached: Twin = _Attach.apply(anchor, [twin])
    return attached


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, twin: list[Tensor]) -> Tensor:
        """In a list the twin is no input, and so the result is no view that forbids writing."""
        ctx.set_materialize_grads(False)
        return twin.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
