"""One parameter that lives on the host, and the way of its gradients back to there."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import unserializable_hook

from .._options.tables import Tables
from .._runtime import host_memory, interrupts, links, torch_internals
from .._runtime.entry import entry_point, never_compiled
from .._runtime.weak import WeakValues
from .._tensors import guards, layouts
from .._tensors.host_sum import HostSum
from .._tensors.results import CPU

# By the parameter's id. A Weight holds its parameter, so no id is reused while it is here.
_all: "WeakValues[Weight]" = WeakValues()


def of(param: object) -> "Weight | None":
    return _all.get(id(param))


def among(tables: Tables) -> "list[Weight]":
    return [each for param in tables.params() if (each := of(param))] if _all else []


def settle(weights: "list[Weight]", tables: Tables) -> Tensor | None:
    """Readies them for a step. Returns the norm of all the tables' gradients, if it is known."""
    norms: list[Tensor] = []
    for each in reversed(weights):  # the first layers' gradients are still on their way
        if (norm := each.measured_norm()) is not None:
            norms.append(norm)
        if each.param.grad is not None:
            guards.lift(each.param)
            guards.lift(each.param.grad)
    if not norms or len(norms) < sum(param.grad is not None for param in tables.params()):
        return None
    norms.reverse()
    total: Tensor = torch.linalg.vector_norm(torch.stack([n.to(norms[0].device) for n in norms]))
    return total


class Weight:
    """The parameter and its `.grad` are ordinary CPU tensors, which anybody may use or replace."""

    def __init__(self, param: Parameter, arena: host_memory.Arena, link: links.Link) -> None:
        self.param, self.device, self._arena, self._link = param, link.device, arena, link
        #: Where its block comes in a forward pass, and so when it should be updated.
        self.place = 0
        #: Whether somebody may read `.grad` during backward, without a hook that we could see.
        self.is_watched = False
        #: False while a step has yet to write it.
        self.is_updated: Callable[[], bool] = lambda: True
        #: Returns once no step refers to its last gradient.
        self.wait_for_step: Callable[[], object] = lambda: None
        self._sum: HostSum | None = None
        # The storage through which `.grad` was given the sum's memory, while any tensor has it.
        self._given: Callable[[], object] = lambda: None
        self._hook: Any = None
        _all[id(param)] = self

    def is_home(self) -> bool:
        return bool(guards.wait_of(self.param)) or self._arena.holds(self.param)

    def come_home(self, keeps_aliases: bool) -> None:
        """Moves the parameter into our host memory, unless another process shares its memory.

        With `keeps_aliases`, it also stays where it is while another tensor shares its memory.
        """
        if self.is_home():
            return
        param = self.param
        is_seen = param.is_shared() or (keeps_aliases and torch_internals.shares_memory(param))
        if not (param.is_cpu and is_seen):
            self._move_in()

    def new_anchor(self) -> Tensor:
        """A tensor on the device, with no memory, whose gradient goes to the parameter."""
        if self._hook is None:
            self._hook = guards.lift(self.param).register_hook(_before_accumulating)
        anchor: Tensor = _Anchor.apply(self.param, self)
        return anchor

    def measured_norm(self) -> Tensor | None:
        """That of `.grad`, on the device, unless somebody has used `.grad` since backward."""
        grad, total = self.param.grad, self._sum
        is_known = grad is not None and total and guards.wait_of(grad) == total.settle
        return total.settle()[1] if total and is_known else None

    def can_take(self, gradient: Tensor, accumulator: Any) -> bool:
        """Whether nobody could tell if we added the gradient to `.grad` in autograd's place."""
        grad = self.param.grad
        return (
            type(gradient) is Tensor
            and gradient.layout == torch.strided
            and gradient.numel() > 0
            and not (torch.is_grad_enabled() or self.is_watched)
            and torch_internals.count_gradient_hooks(self.param) <= 1
            and torch_internals.will_accumulate(accumulator)
            and (grad is None or self._is_the_sum(grad))
        )

    @entry_point
    def take(self, gradient: Tensor) -> None:
        """The gradient is added on the device, and the sum leaves while backward goes on."""
        with interrupts.deferred():
            if (grad := self.param.grad) is None:
                grad = self._start_sum()
            assert self._sum is not None
            # Our own guard can stay on, since the link orders the uses of a sum.
            if not (is_guarded := guards.wait_of(grad) == self._sum.settle):
                guards.lift(grad)
            self._sum.add(gradient)
            if not is_guarded:
                guards.put(grad, self._sum.settle)
                self.param.grad = grad

    def _move_in(self) -> None:
        param = self.param
        with torch.inference_mode(False), torch.no_grad():
            grad, memory = param.grad, self._new_like_param(param.dtype)
            param.grad, param.data = None, memory.copy_(param)
            param.grad = None if grad is None else grad.to(CPU)
        host_memory.note_alias(param)

    def _new_like_param(self, dtype: torch.dtype) -> Tensor:
        param = self.param
        strides = layouts.dense_strides(param)
        return self._arena.zeros(param.numel(), dtype).as_strided_(param.shape, strides)

    def _is_the_sum(self, grad: Tensor) -> bool:
        if (total := self._sum) is None:
            return False
        return guards.wait_of(grad) == total.settle or (
            type(guards.lift(grad)) is Tensor
            and grad.layout == torch.strided
            and (grad.data_ptr(), grad.dtype) == (total.memory.data_ptr(), total.memory.dtype)
            and layouts.is_laid_out_like(grad, total.memory)
        )

    def _start_sum(self) -> Tensor:
        """It keeps its memory from step to step, unless somebody still has the last gradient."""
        self.wait_for_step()
        param, total = self.param, self._sum
        dtype = param.grad_dtype or param.dtype
        fits = (
            total and total.memory.dtype == dtype and layouts.is_laid_out_like(total.memory, param)
        )
        if not (total and fits) or self._given() is not None:
            total = self._sum = HostSum(self._new_like_param(dtype), self._link, lambda: None)
        total.zero()
        # A storage of its own shows when the last alias of this gradient has gone.
        grad = torch_internals.with_own_storage(total.memory)
        self._given = weakref.ref(grad.untyped_storage())
        host_memory.note_alias(grad)
        return grad


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)
        shape, dtype = param.shape, param.grad_dtype or param.dtype
        return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=weight.device)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is not None and ctx.weight.can_take(gradient, ctx.next_functions[0][0]):
            ctx.weight.take(gradient)
            return None, None
        return None if gradient is None else gradient.to(CPU), None


@unserializable_hook  # type: ignore[untyped-decorator]
@never_compiled
def _before_accumulating(gradient: Tensor | None) -> None:
    """Autograd is about to add to `.grad` on the CPU, and takes no notice of a guard."""
    param = getattr(torch_internals.running_autograd_node(), "variable", None)
    if gradient is not None and param is not None and param.grad is not None:
        guards.lift(param.grad)
