"""A twin is what a module computes with in the place of a parameter: a view of its copy."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_internals
from .._tensors import guards
from .weight import Weight


class Twin(Tensor):
    """A write through `.data` advances its version too, so that no write to a weight is lost."""

    __torch_function__ = torch_internals.no_torch_function
    _is_param = True  # which makes it an instance of nn.Parameter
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


class Twins:
    """All the twins of a weight share one anchor until `forget`.

    So autograd adds up a tied weight's gradients in the order that it would for a resident weight.
    """

    def __init__(self) -> None:
        self._anchors: dict[Weight, Tensor] = {}

    def of(self, weight: Weight, values: Tensor) -> Tensor:
        with torch.inference_mode(False):  # this turns autograd on, too
            twin: Twin = torch_internals.as_class(values, Twin)
            if weight.param.requires_grad:
                if weight not in self._anchors:
                    self._anchors[weight] = weight.new_anchor()
                twin = _Attach.apply(self._anchors[weight], [twin])
        vars(twin).update(guards.attributes_of(weight.param), stands_for=weight.param)
        return twin

    def forget(self) -> None:
        self._anchors.clear()


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, twin: list[Tensor]) -> Tensor:
        """In a list the twin is no input, and so the result is no view that forbids writing."""
        ctx.set_materialize_grads(False)
        return twin.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
