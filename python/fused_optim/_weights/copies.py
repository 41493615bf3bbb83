"""The weights' copies on the device: which to have, which to fetch ahead, and which to drop."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from .._runtime import links, torch_internals
from .._tensors import guards
from .weight import Weight


@dataclasses.dataclass(eq=False)
class Copy:
    weight: Weight
    values: Tensor
    arrival: links.Mark
    of_version: int  # of the parameter
    own_version: int  # of `values`, which moves on if the model writes to the copy
    # Between passes: true while the parameter's guard shows that nobody has used its memory.
    is_current: bool = True
    user: links.Queue | None = None  # the last to have waited for its arrival

    def spoil(self) -> None:
        self.is_current = False


class Order:
    """The blocks of one pass, expected to come as they came in the last pass of its kind."""

    def __init__(self, expected: Sequence[Module]) -> None:
        self._expected, self._next = expected, 0
        self.seen: list[Module] = []

    def note(self, block: Module) -> None:
        if not self.seen or self.seen[-1] is not block:
            self.seen.append(block)
            if block in self.coming():
                self._next = self._expected.index(block, self._next) + 1

    def coming(self) -> Sequence[Module]:
        return self._expected[self._next :]


class Copies:
    """A copy is an ordinary tensor, so dropping one never harms code that still has it."""

    def __init__(self, link: links.Link) -> None:
        self._link = link
        self._copies: dict[Weight, Copy] = {}
        self._visiting: dict[Weight, Copy] = {}  # those that do not stay
        self._by_storage: dict[int, Copy] = {}
        # The host's memory that the copies under way read, and the end of the last of them.
        self._sources: list[Tensor] = []
        self._last_arrival: links.Mark = None
        self._staying: set[Weight] = set()

    def let_stay(self, weights: Iterable[Weight]) -> None:
        """The copies of these weights stay from one pass to the next."""
        self._staying = set(weights)
        self._visiting = {w: copy for w, copy in self._copies.items() if w not in self._staying}

    def provide(self, now: Sequence[Weight], ahead: Sequence[Sequence[Weight]]) -> None:
        """Starts to fetch those blocks' weights, and drops the copies that are no longer needed."""
        wanted = {each: self._copies.get(each) for each in itertools.chain(now, *ahead)}
        for weight, copy in (wanted | self._visiting).items():
            if copy:
                self._write_back(copy)
                is_idle = weight not in wanted and not self._is_in_use(copy)
                if is_idle or not self._is_fresh(copy):
                    self._drop(copy)
        self._fetch(now)
        for block in ahead:
            # Waiting for a step now would leave the device idle.
            if not all(weight.is_updated() for weight in block):
                break
            self._fetch(block)

    def values_of(self, weight: Weight) -> Tensor:
        """The caller's queue waits for them to arrive."""
        if weight not in self._copies:
            self._fetch([weight])
        copy, queue = self._copies[weight], links.callers_queue(self._link.device)
        if copy.user != queue:
            queue.follow(copy.arrival)
            queue.keep(copy.values)
            copy.user = queue
        return copy.values

    def behind(self, tensor: Tensor) -> Copy | None:
        """The copy of which that plain tensor is a view."""
        return self._by_storage.get(torch_internals.storage_key(tensor))

    def end_pass(self, keeping: Iterable[Weight] = ()) -> None:
        """Afterwards anybody may write to the parameters, so no copy may still be reading one."""
        links.wait_for(self._last_arrival)
        self._sources.clear()
        kept = self._staying.union(keeping)
        for copy in list(self._copies.values()):
            self._write_back(copy)
            copy.arrival, param = None, copy.weight.param
            if copy.weight in kept and copy.is_current and guards.wait_of(param) != copy.spoil:
                # A penalty on the weights saves the parameter. Backward could not read it guarded.
                if torch_internals.may_be_saved_for_backward(param):
                    copy.spoil()
                else:
                    guards.put(param, copy.spoil)
            if copy.weight not in kept or not copy.is_current:
                self._drop(copy)

    def _fetch(self, weights: Sequence[Weight]) -> None:
        if not (missing := [each for each in weights if each not in self._copies]):
            return
        with torch.inference_mode(False), torch.no_grad():
            sources = [guards.lift(each.param).detach() for each in missing]
            self._sources += sources
            fetched, self._last_arrival = self._link.fetch(sources)
        for weight, source, values in zip(missing, sources, fetched, strict=True):
            versions = torch_internals.version_of(source), torch_internals.version_of(values)
            copy = self._copies[weight] = Copy(weight, values, self._last_arrival, *versions)
            self._by_storage[torch_internals.storage_key(values)] = copy
            if weight not in self._staying:
                self._visiting[weight] = copy

    def _drop(self, copy: Copy) -> None:
        """The memory goes back to the caller's queue, which must not reuse it before it is full."""
        if (
            copy.arrival is not None
            and (queue := links.callers_queue(self._link.device)) != copy.user
        ):
            queue.follow(copy.arrival)
        del self._copies[copy.weight], self._by_storage[torch_internals.storage_key(copy.values)]
        self._visiting.pop(copy.weight, None)
        if guards.wait_of(copy.weight.param) == copy.spoil:
            guards.lift(copy.weight.param)

    def _write_back(self, copy: Copy) -> None:
        """A model may write to its weights as it computes, as an Embedding with max_norm does."""
        if (version := torch_internals.version_of(copy.values)) != copy.own_version:
            copy.weight.param.data.copy_(copy.values)
            copy.own_version, copy.is_current = version, True

    @staticmethod
    def _is_fresh(copy: Copy) -> bool:
        return copy.is_current and torch_internals.version_of(copy.weight.param) == copy.of_version

    @staticmethod
    def _is_in_use(copy: Copy) -> bool:
        """Whether some code could still write to it."""
        return torch_internals.shares_memory(copy.values)
