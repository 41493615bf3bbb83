"""Finding the library that is calling an optimizer, where that library tells it in no other way."""

import inspect
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames() -> Iterator[FrameType]:
    """This thread's stack, from the innermost call outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def modules_of_callers(count: int) -> list[str | None]:
    """The module that has called the running function, then that caller's caller's, and so on."""
    outer = list(itertools.islice(frames(), 3, 3 + count))  # past `frames`, this and that function
    return [frame.f_globals.get("__name__") for frame in outer] + [None] * (count - len(outer))


def is_inside(module: str, function: str) -> bool:
    return any(
        frame.f_code.co_name == function and frame.f_globals.get("__name__") == module
        for frame in frames()
    )


def instance_of(cls: type, *methods: str) -> Any:
    """The innermost instance of the class that is running one of those methods, or None."""
    owners = (frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name in methods)
    return next((owner for owner in owners if isinstance(owner, cls)), None)
