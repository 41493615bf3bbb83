"""What every way into the kernels needs around it."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from . import _threads

_P = ParamSpec("_P")
_R = TypeVar("_R")


def never_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    # torch.optim's own decorator puts off importing dynamo, which takes a second, until a call.
    disable = getattr(torch, "_disable_dynamo", torch.compiler.disable)
    hidden: Callable[_P, _R] = disable(function)
    return hidden


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Hides `function` from torch.compile, and keeps it from hanging in a forked child."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not _threads.is_forked():
            return function(*args, **kwargs)
        with _threads.torch_on_one_thread():
            return function(*args, **kwargs)

    return never_compiled(run)
