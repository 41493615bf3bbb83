"""Combining the sums of a rule's sweeps over the ranks that hold the other parts of each tensor."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C
from .._tensors import shards

# Of one parameter in one turn: the index of the tensor that holds its sums, and where each is.
Places = tuple[int, Sequence[tuple[int, int]]]


class _Collective(NamedTuple):
    turn: int
    group: Any
    device_type: str
    is_max: bool


class _Sum(NamedTuple):
    param: Tensor
    position: int  # among the parameter's sums in that turn
    dims: Sequence[int]  # the dimensions of the parameter that it has a number for


class SideSums:
    """Every rank must make the same collectives, whichever gradients it has.

    So each collective has room for every parameter. A turn has one for each process group that cuts
    through a sum, and one more if it has maxima too.
    """

    def __init__(self, schema: _C.Schema, params: Iterable[Tensor]) -> None:
        self._sums: dict[_Collective, list[_Sum]] = {}
        known: dict[object, list[tuple[_Collective, int, list[int]]]] = {}
        for param in params:
            if spec := shards.spec_of(param):
                if (key := (id(spec.mesh), spec.placements, param.ndim)) not in known:
                    known[key] = list(_crossings(schema, spec, param.ndim))
                for collective, position, dims in known[key]:
                    self._sums.setdefault(collective, []).append(_Sum(param, position, dims))

    def add_up(self, turn: int, sums: Sequence[Tensor], places: Mapping[int, Places]) -> None:
        """`places` is by id(parameter), and leaves out those that this rank does not update."""
        for collective, members in self._sums.items():
            if collective.turn == turn:
                _combine(collective, members, sums, places)

    def add_up_nothing(self) -> None:
        """Joins the collectives of every turn, in a step that this rank does not take."""
        for turn in sorted({collective.turn for collective in self._sums}):
            self.add_up(turn, [], {})


def _crossings(
    schema: _C.Schema, spec: Any, ndim: int
) -> Iterable[tuple[_Collective, int, list[int]]]:
    mesh, counts = spec.mesh, dict[int, int]()
    for turn, passed, slot in () if mesh.get_coordinate() is None else schema.side_sums_for(ndim):
        position = counts[turn] = counts.get(turn, -1) + 1
        kept = _dimensions(slot.space, ndim)
        for at, cut in enumerate(shards.cuts_of(spec)):
            if cut.dim in _dimensions(passed, ndim) and cut.dim not in kept and mesh.size(at) > 1:
                is_max = slot.fold == _C.Fold.MAX
                yield (
                    _Collective(turn, mesh.get_group(at), mesh.device_type, is_max),
                    position,
                    kept,
                )


def _dimensions(space: _C.Space, ndim: int) -> list[int]:
    """Those along which a value of that space differs."""
    gone = {_C.Space.ROWS: (1,), _C.Space.COLUMNS: (2,), _C.Space.MATRICES: (1, 2)}.get(space, ())
    return [] if space == _C.Space.TENSOR else [d for d in range(ndim) if ndim - d not in gone]


def _combine(
    collective: _Collective,
    members: list[_Sum],
    sums: Sequence[Tensor],
    places: Mapping[int, Places],
) -> None:
    kind, identity = collective.device_type, -math.inf if collective.is_max else 0.0
    moved = [each if each.device.type == kind else each.to(kind) for each in sums]
    views = []
    for param, position, dims in members:
        if found := places.get(id(param)):
            views.append(moved[found[0]].narrow(0, *found[1][position]))
        else:
            count = math.prod(shards.local_part(param).shape[dim] for dim in dims)
            views.append(torch.full((count,), identity, dtype=torch.float64, device=kind))

    values = torch.cat(views)
    if collective.is_max:  # a collective's maximum may drop a NaN, so those travel as flags
        both = torch.stack(
            [values.nan_to_num(-math.inf, math.inf, -math.inf), values.isnan().double()]
        )
        dist.all_reduce(both, dist.ReduceOp.MAX, collective.group)
        values = both[0].masked_fill(both[1] > 0, math.nan)
    else:
        dist.all_reduce(values, group=collective.group)
    torch.split_with_sizes_copy(values, [view.numel() for view in views], out=views)
    for own, copy in zip(sums, moved, strict=True):
        if copy is not own:
            own.copy_(copy)
