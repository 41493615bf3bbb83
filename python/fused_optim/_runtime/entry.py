"""What every way into the kernels needs around it."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from . import cuda_graphs
from .threads import has_lost_its_workers, torch_on_one_thread

_P = ParamSpec("_P")
_R = TypeVar("_R")


def never_compiled(function: Callable[_P, _R], recursive: bool = True) -> Callable[_P, _R]:
    """Without `recursive`, the functions that it calls may still be compiled."""
    # torch.optim's own decorator puts off importing dynamo, which takes a second, until a call.
    disable = getattr(torch, "_disable_dynamo", torch.compiler.disable)
    hidden: Callable[_P, _R] = disable(function, recursive=recursive)
    return hidden


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes `function` safe under torch.compile, in a forked child, and in a failing capture."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            if not has_lost_its_workers():
                return function(*args, **kwargs)
            with torch_on_one_thread():
                return function(*args, **kwargs)
        except Exception as error:
            if cuda_graphs.allocates_on_replay():  # its frames hold tensors that must be freed now
                error.__traceback__ = None
                raise error
            raise

    return never_compiled(run)
