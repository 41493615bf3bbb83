"""The exchanges of a program that orthogonalises, as csrc/rules/iteration.h describes it.

A parameter is delegated if other ranks share in its matrices, if those cannot be taken apart
where they lie, or if its weights are on the host. The module writes the directions of a wave of
such parameters into tensors that are made here, and later moves the weights along what it then
finds in them.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._options.groups import describe
from .._options.tables import Tables
from .._runtime.threads import thread_count
from .._sharding import exchange
from .._sharding.families import Family, Member, families_of
from .._sharding.owners import Wave
from .._sharding.sums import SumExchange, Summed
from .._state import geometry
from .._tensors import layouts, shards
from .._weights import weight
from .core import Core


class _Trip(NamedTuple):
    wave: Wave
    number: int
    directions: dict[int, Tensor]  # by index in the family


class Delegation:
    def __init__(self, core: Core, tables: Tables) -> None:
        self._core, self._tables = core, tables
        self._families = families_of(tables, core.spec.schema, core.settings.replica_group)
        self._trips: list[tuple[Family, list[_Trip]]] = []
        self._updated: dict[int, int] = {}  # by id(parameter), its position in the plan
        self._reserve: list[Tensor] = []
        self.is_shared = any(family.axes for family in self._families)
        axes = (axis for family in self._families for axis in family.axes if axis.has_replicas)
        self.replicas: Sequence[tuple[Any, str]] = list(
            dict.fromkeys((axis.group, axis.device_type) for axis in axes)
        )

    def attach(self, plan: _C.Step) -> None:
        params = plan.params()
        self._updated = {id(param): at for at, param in enumerate(params)}
        for family in self._families:
            for member in family.members:
                self._check(member)
        on_host = {id(param) for param in params if weight.of(param)}
        self._lay_out(on_host | {id(params[at]) for at in plan.inseparable()})
        self._reserve = self._allocate_reserve()
        delegated = {
            self._updated[id(member.param)]: (member, trip.number, direction)
            for family, trips in self._trips
            for trip in trips
            for at, direction in trip.directions.items()
            if id((member := family.members[at]).param) in self._updated
        }
        for at in plan.delegate(
            {
                at: (wave, direction, member.share() if member.program.looks_at_matrices else None)
                for at, (member, wave, direction) in delegated.items()
            }
        ):
            raise _inseparable(delegated[at][0])

    def run(self, plan: _C.Step | None) -> None:
        self._reserve.clear()
        for family, trips in self._trips:
            exchange.overlap(self._travel(family, trip, plan) for trip in trips)

    def join_with_nothing(self) -> None:
        self._updated = {}
        self._lay_out(set())
        self.run(None)

    def _check(self, member: Member) -> None:
        what = describe(member.group, *member.place)
        self._core.spec.check_param(member.param, member.group, self._tables.defaults, what)

    def _lay_out(self, delegated: set[int]) -> None:
        """The directions of all waves share one tensor on each device."""
        self._trips, numbers = [], itertools.count()
        needs: dict[torch.device, int] = collections.Counter()
        places: list[tuple[_Trip, int, Member, int]] = []
        for family in self._families:
            if not family.axes:
                family = Family((), [m for m in family.members if id(m.param) in delegated])
            self._trips.append((family, trips := []))
            for wave in family.waves():
                trips.append(trip := _Trip(wave, next(numbers), {}))
                used = collections.Counter[torch.device]()
                for at in wave.params:
                    local = shards.local_part((member := family.members[at]).param)
                    places.append((trip, at, member, used[device := layouts.kernel_device(local)]))
                    used[device] += -(-local.numel() // 8) * 8  # kernels like 16-byte alignment
                    needs[device] = max(needs[device], used[device])

        memories = {
            d: torch.empty(size, dtype=torch.bfloat16, device=d) for d, size in needs.items()
        }
        for trip, at, (param, group, *_), offset in places:
            local = shards.local_part(param)
            may_be_random = self._core.store.precision_of(group, self._tables).may_be_random
            strides = geometry.kernel_strides(param, may_be_random)
            memory = memories[layouts.kernel_device(local)]
            trip.directions[at] = memory.as_strided(local.shape, strides, offset)

    def _allocate_reserve(self) -> list[Tensor]:
        """As much as `run` will allocate, so that a lack of memory shows before any write.

        Once the reserve is freed, torch's allocator keeps its memory for those allocations.
        """
        needs: dict[torch.device, int] = collections.Counter()
        for family, trips in self._trips:
            # Each wave under way holds what it sends and receives, and one holds both twice.
            copies = min(len(trips), 2 * len(family.axes)) + 1 if family.axes else 1
            for trip in trips:
                sent = sum(each.nbytes for each in trip.directions.values()) * bool(family.axes)
                need = copies * (sent + trip.wave.owned_bytes) + trip.wave.workspace_bytes
                for device in {_multiplying_device(family.members[at]) for at in trip.directions}:
                    needs[device] = max(needs[device], need)
        return [torch.empty(size, dtype=torch.uint8, device=d) for d, size in needs.items()]

    def _travel(self, family: Family, trip: _Trip, plan: _C.Step | None) -> Iterator[None]:
        """Takes one wave through the whole step. It pauses at each collective."""
        if plan:
            plan.resume(0, trip.number, is_after=False)
        members = [family.members[at] for at in trip.directions]
        # The exchanges of any other program in the wave are the first of these.
        exchanges = max((each.program.exchanges for each in members), key=len)
        for number, kind in enumerate(exchanges):
            if kind == _C.Exchange.MATRICES:
                yield from self._visit_owners(family, trip, has_plan=plan is not None)
                if plan:
                    plan.resume(number, trip.number)
                continue
            sums = SumExchange(number, _summed(members), trip.number)
            sums.run(plan) if plan else sums.join_with_nothing()

    def _visit_owners(self, family: Family, trip: _Trip, has_plan: bool) -> Iterator[None]:
        for at, direction in trip.directions.items():
            if id(family.members[at].param) not in self._updated:
                direction.zero_()
        orthogonalize = functools.partial(self._orthogonalize, family.members) if has_plan else dict
        return exchange.round_trip(trip.wave, family.axes, trip.directions, orthogonalize)

    def _orthogonalize(self, members: list[Member], held: exchange.Blocks) -> exchange.Blocks:
        threads = thread_count(self._core.settings.num_threads)
        call = _C.Orthogonalization(self._core.spec.schema, self._tables.defaults, threads)
        for parcel, block in held.items():
            member = members[parcel.param]
            held[parcel] = block.to(_multiplying_device(member)).contiguous()
            call.add(held[parcel], member.group, not member.program.looks_at_matrices)
        call.run()
        return held


def _summed(members: list[Member]) -> Iterator[Summed]:
    for param, _, _, spread, program, precision in members:
        if shards.is_sharded(param) and program.looks_at_matrices:
            axes = precision.axes_of(param.shape)
            yield Summed(param, program, axes, len(spread.split_sizes) or 1)


def _inseparable(member: Member) -> ValueError:
    return ValueError(
        f"the rule takes sums over each matrix of {describe(member.group, *member.place)}, so "
        "each must be one run of memory. Make the parameter contiguous"
    )


def _multiplying_device(member: Member) -> torch.device:
    on_host = weight.of(member.param)
    return on_host.device if on_host else layouts.kernel_device(shards.local_part(member.param))
