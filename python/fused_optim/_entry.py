"""What every way into the kernels needs around it."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from . import _threads

_P = ParamSpec("_P")
_R = TypeVar("_R")


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Hides `function` from torch.compile, and keeps it from hanging in a forked child."""

    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not _threads.is_forked():
            return function(*args, **kwargs)
        with _threads.torch_on_one_thread():
            return function(*args, **kwargs)

    hidden: list[Callable[_P, _R]] = []

    def enter(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not hidden:
            # torch.compiler.disable imports dynamo, which takes a second.
            if "torch._dynamo" not in sys.modules:
                return run(*args, **kwargs)
            hidden.append(torch.compiler.disable(run))
        return hidden[0](*args, **kwargs)

    # torch.compile keeps what it compiles by code object, and gives up on one with many variants.
    enter.__code__ = enter.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(enter)
