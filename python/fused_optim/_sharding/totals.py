"""Adding up a number of each tensor over all of an optimizer's parameters."""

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
    """

    replicas: Sequence[tuple[Any, str]] = ()

    def __init__(self, first_slot: int, slots: int, tables: Tables, norm_group: RankGroup) -> None:
        self._first, self._slots, self._tables = first_slot, slots, tables
        self.is_shared = norm_group is not None
        self._ranks = Ranks(tables.groups, [], norm_group) if self.is_shared else None
        self.totals: Sequence[Tensor] = ()

    def attach(self, plan: _C.Step) -> None:
        pass

    def run(self, plan: _C.Step) -> None:
        terms = [
            sums.as_strided((self._slots, count), (count, 1), self._first * count)
            for at, sums in enumerate(plan.sums())
            if sums is not None and (count := plan.count(at))
        ]
        if not terms:
            self.join_with_nothing()
            return
        if self._ranks:
            columns = plan.tensor_sums(self._first, self._slots)
            totals = self._ranks.total(results.table_of(columns, list(self._tables.params())))
        else:
            first, *others = (each.sum(1) for each in terms)
            totals = sum((each.to(first.device) for each in others), first)
        for each in terms:
            each.copy_(totals.unsqueeze(1))
        self.totals = totals.unbind()

    def join_with_nothing(self) -> None:
        table = torch.zeros(
            self._slots, len(list(self._tables.params())), dtype=torch.float64, device="cpu"
        )
        self.totals = (self._ranks.total(table) if self._ranks else table.sum(1)).unbind()
