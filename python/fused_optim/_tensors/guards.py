"""A guard makes whoever next uses a tensor's memory wait for work that is under way on it.

A guarded tensor has a subclass that sees torch's functions. The first one that needs more than the
tensor's description waits, and lifts the guard. Code that goes around those functions, as
`torch.tensor(weight)` does, finds no memory and gets an error.
"""

import inspect
import os
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from .._runtime import callers, host_memory, torch_internals
from .._runtime.entry import never_compiled
from .._runtime.weak import WeakValues

Wait = Callable[[], object]

_KEY = "_fused_optim_guard"
_REASON = (
    "fused_optim.offload_weights may still be working on this tensor, and cannot see this use of "
    "it. Pass tensor.detach() instead, which waits"
)
_MAKING = Parameter.__new__.__code__
_ATTRIBUTES = (
    *("shape", "ndim", "dtype", "device", "layout", "nbytes", "itemsize", "is_cpu", "is_cuda"),
    *("is_meta", "is_sparse", "is_leaf", "requires_grad", "grad", "grad_dtype", "grad_fn"),
    *("_version", "_backward_hooks", "_post_accumulate_grad_hooks"),
)
_METHODS = (
    *("size", "dim", "numel", "stride", "element_size", "is_contiguous"),
    *("is_floating_point", "is_complex"),
)
# What may be done to a guarded tensor at once. zero_grad() needs the last of these.
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(Tensor, name) for name in _METHODS),
    inspect.getattr_static(Tensor, "grad").__set__,
}


class _Guard(NamedTuple):
    memory: Tensor
    wait: Wait


class _Guarded:
    __slots__ = ()
    own_class: ClassVar[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Some code makes a parameter by calling the type of another."""
        return cls.own_class(*args, **kwargs)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _DESCRIBING:
            with torch_internals.without_subclass_functions():
                return function(*args, **(kwargs or {}))
        torch_internals.map_instances(_Guarded, lift, (args, kwargs))
        result = function(*args, **(kwargs or {}))
        # Given a subclass, Parameter() wants `detach` to return the class that the tensor has now.
        if function is Tensor.detach and any(each.f_code is _MAKING for each in callers.frames()):
            result.__class__ = cls.own_class
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return lift(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return lift(self).__deepcopy__(memo)

    def __repr__(self) -> str:
        return repr(lift(self))


class _GuardedParameter(_Guarded, Parameter):  # type: ignore[misc]
    __slots__ = ()
    own_class = Parameter


class _GuardedTensor(_Guarded, Tensor):  # type: ignore[misc]
    __slots__ = ()
    own_class = Tensor


_CLASSES: dict[type, Any] = {cls.own_class: cls for cls in (_GuardedParameter, _GuardedTensor)}
_guarded = WeakValues[Tensor]()


def put(tensor: Tensor, wait: Wait) -> None:
    """If some use of the memory would go unnoticed, this waits at once instead."""
    cls = _CLASSES.get(type(lift(tensor)))
    if (
        cls is None
        or tensor.is_inference()
        or torch_internals.shares_memory(tensor)
        or host_memory.is_foreign(tensor)
        or (alias := torch_internals.unreadable_alias(tensor, _REASON)) is None
    ):
        wait()
        return
    vars(tensor)[_KEY] = _Guard(tensor.data, wait)
    _guarded[id(tensor)], tensor.__class__ = tensor, cls
    with torch_internals.without_subclass_functions():
        tensor.data = alias


def wait_of(tensor: Tensor) -> Wait | None:
    """What the tensor's guard was given. None once anybody has used the tensor."""
    guard = vars(tensor).get(_KEY)
    return guard.wait if guard else None


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those that others have set on it."""
    return {key: value for key, value in vars(tensor).items() if key != _KEY}


def lift(tensor: Any, waits: bool = True) -> Any:
    """Returns the tensor. If the wait raises, the guard stays."""
    if guard := vars(tensor).get(_KEY):
        if waits:
            guard.wait()
        with torch_internals.without_subclass_functions():
            tensor.data = guard.memory
        tensor.__class__ = getattr(tensor, "own_class", type(tensor))
        vars(tensor).pop(_KEY, None)
        _guarded.discard(id(tensor))
    return tensor


def _lift_all() -> None:
    """A child has neither the threads nor the driver that a guard waits for."""
    for tensor in _guarded.values():
        lift(tensor)


os.register_at_fork(before=_lift_all)
