"""Which rank orthogonalises each matrix, and in which wave. All ranks work out the same answer.

An axis is a process group whose ranks each have a piece of a tensor, or each have all of it. A
parcel is what one rank owns: a parameter, or some of the matrices of a stack. A wave is the
parameters whose parcels travel together.
"""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from .._tensors import shards

# A wave ends once each rank has this many bytes to orthogonalise, if they are shared out evenly.
WAVE_BYTES = 128 << 20
# The iteration's limit on its workspace, unless one matrix needs more, and cuBLAS's workspace.
_WORKSPACE_BYTES, _LIBRARY_BYTES = 384 << 20, 32 << 20


class Spread(NamedTuple):
    """A parameter's matrices, and how they are divided."""

    shape: tuple[int, ...]  # when the pieces on all the axes are joined
    cuts: tuple[shards.Cut, ...]  # one for each axis, in the order in which the axes divide it
    is_stack: bool
    split_sizes: tuple[int, ...]


class Division(NamedTuple):
    """What one axis makes of the block that its ranks have between them."""

    shape: tuple[int, ...]
    dim: int | None
    runs: tuple[tuple[range, ...], ...]  # for each rank, its indices along `dim`

    def shape_on(self, rank: int) -> tuple[int, ...]:
        if self.dim is None:
            return self.shape
        return (
            *self.shape[: self.dim],
            sum(map(len, self.runs[rank])),
            *self.shape[self.dim + 1 :],
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Parcel:
    param: int  # its index among the spreads
    rows: slice  # of the first dimension of this rank's shard
    owner: tuple[int, ...]  # a rank on each axis
    divisions: tuple[Division, ...]


class Wave(NamedTuple):
    params: tuple[int, ...]
    parcels: tuple[Parcel, ...]
    owned_bytes: int  # of the directions that this rank orthogonalises
    workspace_bytes: int  # that it needs to do so


@functools.lru_cache(maxsize=32)
def plan_waves(
    spreads: tuple[Spread, ...], sizes: tuple[int, ...], ranks: tuple[int, ...]
) -> tuple[Wave, ...]:
    """`sizes` has the number of ranks on each axis, and `ranks` this one's place among them."""
    # The costliest parcel goes to the least loaded rank, and so on down.
    loads = [(0, owner) for owner in itertools.product(*map(range, sizes))]
    parts = [_parts_of(spread, len(loads)) for spread in spreads]
    order = sorted(range(len(spreads)), key=lambda at: -_cost(parts[at][0][1]))
    waves, params, parcels, owned, size = [], [], [], [], 0
    for param in order:
        for rows, part in parts[param]:
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + _cost(part), owner))
            parcels.append(Parcel(param, rows, owner, divisions_of(part, sizes, ranks)))
            owned += [part] * (owner == ranks)
        params.append(param)
        size += 2 * math.prod(spreads[param].shape)
        if size >= WAVE_BYTES * len(loads) or param == order[-1]:
            owned_bytes = sum(2 * math.prod(part.shape) for part in owned)
            waves.append(Wave(tuple(params), tuple(parcels), owned_bytes, workspace_bytes(owned)))
            params, parcels, owned, size = [], [], [], 0
    return tuple(waves)


@functools.lru_cache(maxsize=1024)
def divisions_of(
    spread: Spread, sizes: tuple[int, ...], ranks: tuple[int, ...]
) -> tuple[Division, ...]:
    divisions, shape = [], spread.shape
    for (dim, stretches), size, own in zip(spread.cuts, sizes, ranks, strict=True):
        indices = range(0 if dim is None else shape[dim])
        runs = tuple(tuple(shards.chunks_of(indices, stretches, size, at)) for at in range(size))
        divisions.append(Division(shape, dim, runs))
        shape = divisions[-1].shape_on(own)
    return tuple(divisions)


def _parts_of(spread: Spread, owners: int) -> list[tuple[slice, Spread]]:
    length, *rest = spread.shape
    if not spread.is_stack or length == 0:
        return [(slice(None), spread)]
    count = min(length, owners)
    bounds = [-(-length * at // count) for at in range(count + 1)]
    return [
        (slice(start, stop), spread._replace(shape=(stop - start, *rest)))
        for start, stop in itertools.pairwise(bounds)
    ]


def workspace_bytes(spreads: Iterable[Spread]) -> int:
    """At least what the iteration takes for these matrices: see csrc/engine/newton_schulz.cpp."""
    stacks = [
        (count, 2 * (2 * short * max(long, 3 * short) + short * short) + 1024)
        for spread in spreads
        for count, short, long in _matrices_of(spread)
    ]
    most = max([_WORKSPACE_BYTES, *(each for _, each in stacks)])
    return min(sum(count * each for count, each in stacks), most) + _LIBRARY_BYTES


def _cost(spread: Spread) -> int:
    """The multiplications of five rounds in the Gram form, with symmetric products."""
    stacks = _matrices_of(spread)
    return sum(count * short * short * (6 * long + 14 * short) for count, short, long in stacks)


def _matrices_of(spread: Spread) -> list[tuple[int, int, int]]:
    """For each part of a split: how many such matrices there are, and their short and long side."""
    at = len(spread.shape) - 2 if spread.is_stack else 0
    count, columns = math.prod(spread.shape[:at]), math.prod(spread.shape[at + 1 :])
    rows = spread.split_sizes or (spread.shape[at],)
    return [(count, min(each, columns), max(each, columns)) for each in rows]
