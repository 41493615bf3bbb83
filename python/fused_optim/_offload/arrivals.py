"""Finding the moment at which a parameter's gradient belongs to .grad and to nobody else."""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from .._runtime import torch_internals
from .._runtime.entry import never_compiled
from .._tensors import shards


class _Incoming(NamedTuple):
    #: Whether .grad was None, and the gradient is not cut from a buffer of the user's.
    is_fresh: bool
    #: The tensor that backward computed. If DDP has hooked the parameter, autograd still has it.
    computed: Callable[[], Tensor | None] = lambda: None


class Arrivals:
    """The two hooks of a parameter. They call `take` when .grad is a tensor that may be replaced.

    The parameter keeps this object alive, and this object does not refer to the parameter.
    """

    def __init__(self, param: Tensor, take: Callable[[Tensor], None]) -> None:
        self._take, self._lock = take, threading.Lock()
        # The threads on which autograd is about to write .grad, which it does without the GIL.
        self._expected: dict[int, _Incoming] = {}
        is_trained = param.requires_grad
        param.requires_grad_()  # torch refuses to hook a frozen parameter, but keeps its hooks
        self._before = param.register_hook(self._expect)
        # Another hook must never see the tensor that we take. It might start work on that tensor
        # in a stream of its own, which would leave no trace for us to find.
        self._after = torch_internals.hook_first(param, self._arrive)
        param.requires_grad_(is_trained)

    def is_on(self, param: Tensor) -> bool:
        return torch_internals.has_hook(param, self._after)

    def remove(self) -> None:
        self._before.remove()
        self._after.remove()

    def refresh(self, param: Tensor) -> None:
        """Call it between backward passes."""
        torch_internals.reattach_hooks(param)
        self._expected.clear()  # torch.autograd.grad and failed passes announce what never comes

    @unserializable_hook  # type: ignore[untyped-decorator]
    @never_compiled
    def _expect(self, gradient: Tensor | None) -> None:
        param = getattr(torch_internals.running_autograd_node(), "variable", None)
        with self._lock:
            incoming = _Incoming(is_fresh=False)
            is_first = param is not None and param.grad is None
            if is_first and gradient is not None and not torch_internals.is_lent(gradient):
                incoming = _Incoming(is_fresh=True, computed=weakref.ref(gradient))
            self._expected[threading.get_ident()] = incoming

    @never_compiled
    def _arrive(self, param: Tensor) -> None:
        with self._lock:
            incoming = self._expected.pop(threading.get_ident(), None)
            if incoming is None:  # FSDP2 is the caller, or swap_tensors has detached the first hook
                torch_internals.reattach_tensor_hooks(param)
                is_fresh = shards.is_sharded(param) and not torch_internals.has_fsdp2_added()
                incoming = _Incoming(is_fresh)
            # Of several threads, the last to arrive takes the sum.
            if not self._expected and _is_plain(param) and _is_unshared(param, incoming):
                self._take(param)


def _is_plain(param: Tensor) -> bool:
    gradient = param.grad
    if gradient is None or gradient.requires_grad:  # create_graph=True has given it a history
        return False
    spec = shards.spec_of(param)
    if spec and getattr(gradient, "placements", None) != spec.placements:  # the step reduces it
        return False
    local = local_gradient(param)
    is_dense = type(local) is Tensor and local.layout == torch.strided and not local.is_nested
    return is_dense and local.numel() > 0


def _is_unshared(param: Tensor, incoming: _Incoming) -> bool:
    """Whether nobody can reach the gradient's memory other than through .grad."""
    if shards.is_sharded(param):
        if incoming.is_fresh:  # FSDP2 still refers to it, but has finished with it
            return True
        if torch_internals.is_held_elsewhere(param.grad, torch_internals.LOCAL_TENSOR):
            return False
    if torch_internals.is_held_elsewhere(param, "grad"):
        return False
    local = local_gradient(param)
    # The backward of torch.cat, for one, cuts the gradients of all its inputs from one tensor.
    is_a_slice = incoming.is_fresh and local.nbytes < local.untyped_storage().nbytes()
    return is_a_slice or not torch_internals.shares_memory(local, incoming.computed())


def local_gradient(param: Tensor) -> Tensor:
    """This rank's part of .grad."""
    local: Tensor = torch_internals.awaited(shards.local_part(param.grad))
    return local
