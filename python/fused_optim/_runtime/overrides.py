"""Finding out whether someone has replaced another library's method with one of their own."""

import inspect
from typing import Any

# A subclass may have its own of these, and still take the same steps.
_HARMLESS = {"__init__", "__new__", "__init_subclass__", "__repr__", "__str__", "__del__"}
# torch wraps `step` for its hooks and for its schedulers, and so do we.
_WRAPPERS = ("torch.optim.optimizer", "torch.optim.lr_scheduler", "torch._compile", "fused_optim")


def definer_of(owner: Any, name: str) -> str:
    """The module whose code runs as that method. `functools.wraps` would falsify `__module__`."""
    return _module_of(_unwrapped(getattr(owner, name, None)))


def changed_methods(instance: Any, base: type) -> list[str]:
    """Those of `base` that the instance or its class has replaced."""
    return [
        name
        for name, method in inspect.getmembers(base, inspect.isfunction)
        if name not in _HARMLESS and _unwrapped(getattr(instance, name)) is not _unwrapped(method)
    ]


def _module_of(function: Any) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def _unwrapped(method: Any) -> Any:
    while True:
        method = getattr(method, "__func__", method)
        if not (hasattr(method, "__wrapped__") and _module_of(method).startswith(_WRAPPERS)):
            return method
        method = method.__wrapped__
