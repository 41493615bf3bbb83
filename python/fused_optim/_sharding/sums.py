"""Combining the sums of a rule's passes over the ranks that hold the other parts of each tensor."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C
from .._options.tables import Tables
from .._state import formats, sides
from .._tensors import shards

# Of one parameter: the index of the tensor that holds its sums, and for each sum the first and the
# count of its runs there.
Places = tuple[int, Sequence[Sequence[tuple[int, int]]]]


class Summed(NamedTuple):
    """A DTensor, as its program sees it."""

    param: Tensor
    program: _C.Program
    axes: sides.Axes
    parts: int = 1  # of each matrix, under `split_sizes`


class _Collective(NamedTuple):
    group: Any
    device_type: str
    is_max: bool


class _Sum(NamedTuple):
    position: int  # among the parameter's sums in this exchange
    space: _C.Space
    of: Summed


class SumExchange:
    """It has a collective for each process group that cuts through a sum, and another for maxima.

    Each collective has room for every parameter, whichever of them have gradients.
    """

    replicas: Sequence[tuple[Any, str]] = ()

    def __init__(self, number: int, members: Iterable[Summed], wave: int = -1) -> None:
        self._number, self._wave = number, wave
        self._sums: dict[_Collective, list[_Sum]] = {}
        known: dict[object, list[tuple[_Collective, int, _C.Space]]] = {}
        for each in members:
            spec = shards.spec_of(each.param)
            key = id(spec.mesh), spec.placements, each.param.ndim, each.program, each.axes
            if key not in known:
                known[key] = list(_crossings(each, number))
            for collective, position, space in known[key]:
                self._sums.setdefault(collective, []).append(_Sum(position, space, each))
        self.is_shared = bool(known)
        for sums in self._sums.values():  # as the module lays out the sums over whole tensors
            sums.sort(key=operator.attrgetter("position"))

    def attach(self, plan: _C.Step) -> None:
        plan.exchange_sums()

    def run(self, plan: _C.Step) -> None:
        if self._sums:
            self._add_up(plan.sums(), plan.places(self._number, self._wave))
        plan.resume(self._number, self._wave)

    def join_with_nothing(self) -> None:
        self._add_up([], {})

    def _add_up(self, sums: Sequence[Tensor | None], places: Mapping[int, Places]) -> None:
        for collective, members in self._sums.items():
            _combine(collective, members, sums, places)


def summed_in(schema: _C.Schema, tables: Tables) -> Iterator[Summed]:
    """Each DTensor whose program does not run in waves."""
    for at, group in enumerate(tables.groups):
        precision = schema.precision_of(group, tables.defaults, at)
        for param in filter(shards.spec_of, group["params"]):
            program = precision.program_for(formats.ndim_of(param, precision))
            if program and not program.iterates:
                yield Summed(param, program, sides.axes_of(param, precision))


def _crossings(member: Summed, exchange: int) -> Iterator[tuple[_Collective, int, _C.Space]]:
    mesh = (spec := shards.spec_of(member.param)).mesh
    sums = () if mesh.get_coordinate() is None else member.program.sums_before(exchange)
    for position, (passed, slot) in enumerate(sums):
        summed = {*_dimensions(passed, member)} - {*_dimensions(slot.space, member)}
        for at, cut in enumerate(shards.cuts_of(spec)):
            if cut.dim in summed and mesh.size(at) > 1:
                is_max = slot.fold == _C.Fold.MAX
                collective = _Collective(mesh.get_group(at), mesh.device_type, is_max)
                yield collective, position, slot.space


def _dimensions(space: _C.Space, member: Summed) -> list[int]:
    """Those along which a value of that space differs. In waves, each matrix acts as a tensor."""
    if space == _C.Space.TENSOR and not member.program.iterates:
        return []
    return [dim for dim in range(member.param.ndim) if dim not in sides.reduced(space, member.axes)]


def _count(space: _C.Space, member: Summed) -> int:
    shape = shards.local_part(member.param).shape
    parts = 1 if space == _C.Space.ROWS else member.parts
    return parts * math.prod(shape[dim] for dim in _dimensions(space, member))


def _combine(
    collective: _Collective,
    members: list[_Sum],
    sums: Sequence[Tensor | None],
    places: Mapping[int, Places],
) -> None:
    kind, identity = collective.device_type, -math.inf if collective.is_max else 0.0
    moved = {at: each.to(kind) for at, each in enumerate(sums) if each is not None}
    runs: list[tuple[int | None, int, int]] = []  # of sums that are neighbours in one tensor
    for position, space, member in members:
        if (found := places.get(id(member.param))) is None:
            runs.append((None, 0, _count(space, member)))
            continue
        for first, count in found[1][position]:
            if runs and runs[-1][0] == found[0] and sum(runs[-1][1:]) == first:
                _, first, earlier = runs.pop()
                count += earlier
            runs.append((found[0], first, count))
    views = [
        torch.full((count,), identity, dtype=torch.float64, device=kind)
        if holder is None
        else moved[holder].narrow(0, first, count)
        for holder, first, count in runs
    ]

    values = torch.cat(views)
    if not values.numel():  # on all the group's ranks. On CUDA, the copy below would divide by zero
        return
    if collective.is_max:  # a collective's maximum may drop a NaN, so those travel as flags
        both = torch.stack(
            [values.nan_to_num(-math.inf, math.inf, -math.inf), values.isnan().double()]
        )
        dist.all_reduce(both, dist.ReduceOp.MAX, collective.group)
        values = both[0].masked_fill(both[1] > 0, math.nan)
    else:
        dist.all_reduce(values, group=collective.group)
    torch.split_with_sizes_copy(values, [view.numel() for view in views], out=views)
    for at, own in enumerate(sums):
        if own is not None and moved[at] is not own:
            own.copy_(moved[at])
