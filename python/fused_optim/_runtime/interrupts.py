"""Putting Ctrl-C off until a step, or the beginning or the end of a `with` block, is whole."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from . import callers


def _handler() -> Callable[[int, FrameType | None], Any] | None:
    """None if no Python handler can run on this thread."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    return handler if is_main and callable(handler) else None


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    if (handler := _handler()) is None:
        yield
        return
    caught: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: caught.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, caught[0])


class Shielded(contextlib.AbstractContextManager[None]):
    """Ctrl-C interrupts the body of the block at once, but waits for its entry or its exit.

    `deferred` cannot do that from within the exit, since the signal may come before its first line.
    """

    def __init__(self, block: contextlib.AbstractContextManager[None]) -> None:
        self._block, self._is_pending = block, False

    def __enter__(self) -> None:
        self._outer = _handler()
        with contextlib.ExitStack() as stack:
            stack.callback(self._hand_back)
            if self._outer:
                signal.signal(signal.SIGINT, self._interrupt)
            stack.enter_context(self._block)
            self._pass_on()
            self._stack = stack.pop_all()

    def __exit__(self, *error: Any) -> bool | None:
        return self._stack.__exit__(*error)

    def _interrupt(self, *_: object) -> None:
        self._is_pending = True
        edges = (Shielded.__enter__.__code__, Shielded.__exit__.__code__)
        if not any(frame.f_code in edges for frame in callers.frames()):
            self._pass_on()

    def _pass_on(self) -> None:
        if self._is_pending and self._outer:
            self._is_pending = False
            self._outer(signal.SIGINT, None)

    def _hand_back(self) -> None:
        if self._outer and signal.getsignal(signal.SIGINT) == self._interrupt:
            signal.signal(signal.SIGINT, self._outer)
        self._pass_on()
