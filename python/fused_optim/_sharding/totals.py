"""Adding up a number of each tensor over all of an optimizer's parameters, or over each group's."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._options.settings import RankGroup
from .._options.tables import Tables
from .._tensors import results
from .ranks import Ranks


class TotalExchange:
    """Replaces each term by the total. The SumExchange that follows it resumes the program.

    The ranks that share a tensor have one term for it, so only `norm_group` needs a collective.
    A *part* is the parameters that one total spans.
    """

    replicas: Sequence[tuple[Any, str]] = ()

    def __init__(self, slots: range, in_group: bool, tables: Tables, norm_group: RankGroup) -> None:
        self.slots, self._tables = slots, tables
        self._parts = len(tables.groups) if in_group else 1
        self.is_shared = norm_group is not None
        self._ranks = Ranks(tables.groups, [], norm_group) if self.is_shared else None
        self._totals: Sequence[Tensor] = ()  # for each part, one for each slot

    def totals_for(self, group: int) -> Sequence[Tensor]:
        return self._totals[group if self._parts > 1 else 0].unbind()

    def attach(self, plan: _C.Step) -> None:
        pass

    def run(self, plan: _C.Step) -> None:
        terms = [
            self._terms_by_part(plan, at, sums)
            for at, sums in enumerate(plan.sums())
            if sums is not None and plan.count(at)
        ]
        if not terms:
            self.join_with_nothing()
            return
        if self._ranks:
            columns = plan.tensor_sums(self.slots.start, len(self.slots))
            self._add_up(results.table_of(columns, list(self._tables.params())))
        else:
            self._totals = list(map(_total_of, zip(*terms, strict=True)))
        for of_worklist in terms:
            for each, totals in zip(of_worklist, self._totals, strict=True):
                each.copy_(totals.unsqueeze(1))

    def join_with_nothing(self) -> None:
        count = len(list(self._tables.params()))
        self._add_up(torch.zeros(len(self.slots), count, dtype=torch.float64, device="cpu"))

    def _terms_by_part(self, plan: _C.Step, worklist: int, sums: Tensor) -> list[Tensor]:
        """Each has a row for each slot. A worklist has its tensors in the order of the groups."""
        count = plan.count(worklist)
        ends = [0, count]
        if self._parts > 1:
            origins = plan.origins(worklist)
            ends = [bisect.bisect_left(origins, start) for start in plan.group_starts()]
        return [
            sums.as_strided(
                (len(self.slots), end - start), (count, 1), self.slots.start * count + start
            )
            for start, end in itertools.pairwise(ends)
        ]

    def _add_up(self, table: Tensor) -> None:
        """`table` has a column for each parameter."""
        spread = table.new_zeros(self._parts, *table.shape)
        sizes = [len(group["params"]) for group in self._tables.groups]
        ends = itertools.accumulate(sizes if self._parts > 1 else [sum(sizes)], initial=0)
        for part, (start, end) in enumerate(itertools.pairwise(ends)):
            spread[part, :, start:end] = table[:, start:end]
        self._totals = (self._ranks.total(spread) if self._ranks else spread.sum(-1)).unbind()


def _total_of(terms: Sequence[Tensor]) -> Tensor:
    first, *others = (each.sum(1) for each in terms)
    return sum((each.to(first.device) for each in others), first)
