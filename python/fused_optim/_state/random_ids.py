"""Numbering the streams of random numbers that parameters are rounded by."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .._options.tables import Tables
from .._runtime import cuda_graphs
from .._tensors.shards import is_under_fsdp1
from . import formats

# With use_orig_params, each rank of FSDP1 steps only some of the parameters, and saving fails
# unless the ranks agree on each id. So FSDP1's parameters are numbered by position, from here.
_BY_POSITION = 1 << 30


class RandomIds:
    """Gives out ids for one step or one load, starting past the largest in the state.

    The state is the only record of which ids are taken. So a step that is refused uses none up,
    and a resumed run goes on with the ids that the unbroken run would.
    """

    def __init__(self, entries: Iterable[object], params: Iterable[Tensor]) -> None:
        """Both are the whole optimizer's, and are read only when an id is needed."""
        self._entries, self._params = entries, params
        self._first: int | None = None
        self._given: dict[int, int] = {}
        self._positions: dict[int, int] = {}

    @classmethod
    def of_tables(cls, tables: Tables) -> "RandomIds":
        return cls(tables.state.values(), tables.params())

    def of(self, param: Tensor) -> int:
        """The same id each time it is asked. The first call may wait for the GPU."""
        if self._first is None:
            cuda_graphs.refuse("the making of a parameter's state: take one step before capturing")
            taken = (e.get(formats.RANDOM_ID) for e in self._entries if isinstance(e, Mapping))
            counted = (each for each in map(_as_int, taken) if each < _BY_POSITION)
            self._first = 1 + max(counted, default=-1)
            self._positions = {id(p): at for at, p in enumerate(self._params) if is_under_fsdp1(p)}
        if id(param) in self._positions:
            return _BY_POSITION + self._positions[id(param)]
        return self._given.setdefault(id(param), self._first + len(self._given))


def _as_int(value: object) -> int:
    """-1 for what is no id. State under a key that is no parameter's has not been checked."""
    if isinstance(value, Tensor) and value.dtype == torch.int32 and value.numel() == 1:
        return int(value)
    return -1
