"""Noticing that a backward pass starts from a loss which a GradScaler has scaled.

Nothing in autograd's graph tells a scaler's product from any other. So while somebody is watching,
`scale` is wrapped in torch.amp.GradScaler and its subclasses, to put a hook on what it returns. The
hook changes no gradient.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._runtime.entry import never_compiled
from .._runtime.torch_internals import after_this_backward


class Watch:
    #: Whether such a backward pass is running.
    is_scaled = False

    def clear(self) -> None:
        self.is_scaled = False


_watches: set[Watch] = set()
_unwrapped: dict[Any, Callable[..., Any]] = {}  # the `scale` of each class that has a wrapper now
_lock = threading.Lock()


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    with _lock:
        _watches.add(watch := Watch())
        _wrap(torch.amp.GradScaler)
    try:
        yield watch
    finally:
        with _lock:
            _watches.remove(watch)
            while _unwrapped and not _watches:
                cls, scale = _unwrapped.popitem()
                cls.scale = scale


def _tell_the_watches(_: object) -> None:
    for watch in list(_watches):
        watch.is_scaled = True
        after_this_backward(watch.clear)


def _marked(scaled: Any) -> Any:
    if isinstance(scaled, Tensor) and scaled.grad_fn is not None:
        scaled.grad_fn.register_prehook(_tell_the_watches)
    elif isinstance(scaled, list | tuple):
        for each in scaled:
            _marked(each)
    return map(_marked, scaled) if isinstance(scaled, Iterator) else scaled


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scale_and_mark(self: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(self, *args, **kwargs)
        return _marked(scaled) if self.is_enabled() else scaled

    return never_compiled(scale_and_mark)  # torch.compile skips torch's own `scale` too


def _wrap(cls: Any) -> None:
    if "scale" in vars(cls) and cls not in _unwrapped:
        _unwrapped[cls] = cls.scale
        cls.scale = _marking(cls.scale)
    for subclass in cls.__subclasses__():
        _wrap(subclass)
