"""The points of a step at which ranks need each other, after they have agreed to take it."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from .. import _C
from .._options.tables import Tables
from .._sharding.sums import SumExchange, summed_in
from .._sharding.totals import TotalExchange
from .core import Core
from .delegation import Delegation
from .request import StepRequest
from .statistics import StatisticsExchange, has_parts


class Exchange(Protocol):
    """Every rank makes the same collectives, whichever gradients and state it has."""

    #: Whether it has any collective.
    is_shared: bool
    #: Each process group of replicas that it uses, with the kind of device that the group takes.
    replicas: Sequence[tuple[Any, str]]

    def attach(self, plan: _C.Step) -> None:
        """Checks and allocates, and makes the plan's later stages wait. It writes nothing."""

    def run(self, plan: _C.Step) -> None:
        """Makes its collectives, and runs the stages that have waited for them."""

    def join_with_nothing(self) -> None:
        """Makes the same collectives, in a step that this rank does not take."""


def exchanges_of(
    core: Core,
    tables: Tables,
    request: StepRequest,
    has_shards: bool,
    delegates: bool = False,
) -> list[Exchange]:
    """The program's exchanges that these parameters need, and then any for statistics.

    `delegates` says that some of this rank's own matrices cannot be multiplied where they lie.
    """
    found: list[Exchange] = []
    takes_sums = _C.Exchange.SUMS in core.spec.exchanges
    has_owners = has_shards or delegates or core.settings.replica_group is not None
    summed = list(summed_in(core.spec.schema, tables)) if has_shards and takes_sums else []
    for number, kind in enumerate(core.spec.exchanges):
        if kind == _C.Exchange.SUMS and (has_shards or core.spec.totals):
            end = 0
            for (exchange, in_group), alike in itertools.groupby(core.spec.totals):
                slots = range(end, end := end + len(list(alike)))
                if exchange == number:
                    found.append(TotalExchange(slots, in_group, tables, core.norm_group))
            found.append(SumExchange(number, summed))
        elif kind == _C.Exchange.MATRICES and has_owners:
            found.append(Delegation(core, tables))
    if core.settings.statistics:
        # A step in backward adds up those of all its buckets at its end.
        is_shared = request.selection is None and has_parts(core, has_shards)
        found.append(StatisticsExchange(core, tables, request, is_shared))
    return found
