"""A mapping whose entries go when their values do, and that never swallows a Ctrl-C.

weakref.WeakValueDictionary runs Python code when a value dies. A signal that has arrived while the
value's memory was being freed is handled in that code, where Python ignores every exception.
"""

import functools
import weakref
from typing import Generic, TypeVar

_V = TypeVar("_V")


class WeakValues(Generic[_V]):
    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[_V]] = {}

    def __bool__(self) -> bool:
        return bool(self._references)

    def __setitem__(self, key: int, value: _V) -> None:
        # The callback is given the dead reference, which `pop` takes for its default.
        self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))

    def get(self, key: int) -> _V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def discard(self, key: int) -> None:
        self._references.pop(key, None)

    def clear(self) -> None:
        self._references.clear()

    def values(self) -> list[_V]:
        return [value for each in self._references.copy().values() if (value := each()) is not None]
