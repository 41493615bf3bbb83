"""Sorting the parameters whose matrices involve other ranks by the axes that they travel along."""

import bisect
import itertools
import math
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from .. import _C
from .._options.groups import Group, may_get_gradient
from .._options.settings import RankGroup
from .._options.tables import Tables
from .._tensors import shards
from .._tensors.shards import Cut
from .exchange import Axis
from .owners import Spread, Wave, plan_waves
from .ranks import device_type_for, process_group


class Member(NamedTuple):
    param: Tensor
    group: Group
    place: tuple[int, int]  # the group's index, and the parameter's in the group
    spread: Spread
    program: _C.Program
    precision: _C.GroupPrecision

    def share(self) -> _C.Share | None:
        """What this rank has of each matrix, if the parameter is a DTensor."""
        if not shards.is_sharded(self.param):
            return None
        shape = self.param.shape
        (rows,), columns = self.precision.axes_of(shape)
        own = shards.own_indices(self.param, shape)[rows]
        ends = itertools.accumulate(self.spread.split_sizes or [shape[rows]], initial=0)
        bounds = itertools.pairwise(bisect.bisect_left(own, end) for end in ends)
        width = math.prod(shape[dim] for dim in columns)
        return _C.Share([stop - start for start, stop in bounds], shape[rows], width)


class Family(NamedTuple):
    """With no axes, its parameters' matrices are whole on this rank, and are this rank's alone."""

    axes: tuple[Axis, ...]
    members: list[Member]

    def waves(self) -> tuple[Wave, ...]:
        return plan_waves(
            tuple(member.spread for member in self.members),
            tuple(axis.size for axis in self.axes),
            tuple(axis.rank for axis in self.axes),
        )


def families_of(tables: Tables, schema: _C.Schema, replica_group: RankGroup) -> list[Family]:
    """All ranks get the same families in the same order, whichever gradients they have."""
    of_replicas: tuple[Axis, ...] = ()
    if replica_group is not None:
        group = process_group(replica_group, "replica_group")
        if (size := dist.get_world_size(group)) > 1:
            of_replicas = (Axis(group, device_type_for(group), size, dist.get_rank(group), True),)

    members: dict[tuple[Axis, ...], list[Member]] = {}
    known: dict[tuple[Any, ...], tuple[tuple[Axis, ...], tuple[Cut, ...]]] = {}
    for at, group in enumerate(tables.groups):
        if (options := schema.matrix_options(group, tables.defaults, at)) is None:
            continue
        is_batch, splits = options.reading == _C.Reading.BATCH, tuple(options.split_sizes)
        precision = schema.precision_of(group, tables.defaults, at)
        for index, param in enumerate(group["params"]):
            program = precision.program_for(param.ndim)
            if not (program and program.iterates and may_get_gradient(param)):
                continue
            # How many leading dimensions count the matrices of a stack.
            stacked = max(param.ndim - 2, 0) if is_batch else 0
            axes, cuts, shape = of_replicas, (Cut(),) * len(of_replicas), tuple(param.shape)
            if spec := shards.spec_of(param):
                if spec.mesh.get_coordinate() is None:  # this rank has no part in it
                    continue
                if (key := (id(spec.mesh), spec.placements, stacked)) not in known:
                    known[key] = _axes_and_cuts(spec, stacked)
                axes, cuts = known[key]
                shape = (*shards.local_part(param).shape[:stacked], *shape[stacked:])
            spread = Spread(shape, cuts, stacked > 0, splits)
            member = Member(param, group, (at, index), spread, program, precision)
            members.setdefault(axes, []).append(member)
    return [Family(*pair) for pair in members.items()]


def _axes_and_cuts(spec: Any, stacked: int) -> tuple[tuple[Axis, ...], tuple[Cut, ...]]:
    """A dimension of the mesh that only deals out whole matrices is no axis."""
    mesh, pairs = spec.mesh, []
    for at, (cut, size) in enumerate(zip(shards.cuts_of(spec), mesh.shape, strict=True)):
        if size > 1 and (cut.dim is None or cut.dim >= stacked):
            group, rank = mesh.get_group(at), mesh.get_coordinate()[at]
            pairs.append((Axis(group, mesh.device_type, size, rank, cut.dim is None), cut))
    pairs.sort(key=lambda pair: pair[0].has_replicas)
    return tuple(axis for axis, _ in pairs), tuple(cut for _, cut in pairs)
