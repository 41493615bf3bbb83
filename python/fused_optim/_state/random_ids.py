"""Numbering the streams of random numbers that parameters are rounded by."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from .._runtime import cuda_graphs
from . import formats


class RandomIds:
    """Gives out ids for one step or one load, starting past the largest in the state.

    The state is the only record of which ids are taken. So a step that is refused uses none up,
    and a resumed run goes on with the ids that the unbroken run would.
    """

    def __init__(self, entries: Iterable[object]) -> None:
        self._entries = entries
        self._first: int | None = None
        self._given: dict[int, int] = {}

    def of(self, param: Tensor) -> int:
        """The same id each time it is asked. The first call may wait for the GPU."""
        if self._first is None:
            cuda_graphs.refuse("the making of a parameter's state: take one step before capturing")
            taken = (e.get(formats.RANDOM_ID) for e in self._entries if isinstance(e, Mapping))
            self._first = 1 + max((int(each) for each in taken if each is not None), default=-1)
        return self._given.setdefault(id(param), self._first + len(self._given))
