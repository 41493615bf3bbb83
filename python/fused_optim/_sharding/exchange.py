"""Carrying a wave's directions to their owners and back. owners.py explains the words."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .owners import Division, Parcel, Wave

Blocks = dict[Parcel, Tensor]


class Axis(NamedTuple):
    group: Any
    device_type: str  # of the tensors that the group takes
    size: int
    rank: int
    has_replicas: bool


def round_trip(
    wave: Wave,
    axes: Sequence[Axis],
    directions: Mapping[int, Tensor],
    orthogonalize: Callable[[Blocks], Blocks],
) -> Iterator[None]:
    """Replaces each direction by its part of the orthogonalised whole.

    It pauses after starting each collective, and meanwhile has no use for the directions' memory.
    `axes` are in the order in which they divide a tensor, with those of replicas last.
    """
    held = {parcel: directions[parcel.param][parcel.rows] for parcel in wave.parcels}
    targets, concerned = list(held.values()), {}
    for level, axis in reversed(list(enumerate(axes))):
        concerned[level] = list(held)
        held = yield from _gather(held, level, axis)
    held = orthogonalize(held)
    for level, axis in enumerate(axes):
        held = yield from _deal_out(held, concerned[level], level, axis)
    torch._foreach_copy_(targets, list(held.values()))


def overlap(trips: Iterable[Iterator[None]]) -> None:
    """Runs the trips so that each collective has another wave's products to hide behind."""
    waiting, under_way, ended = iter(trips), list[Iterator[None]](), object()
    while under_way := [*itertools.islice(waiting, 1), *under_way]:
        under_way = [trip for trip in under_way if next(trip, ended) is not ended]


def _gather(held: Blocks, level: int, axis: Axis) -> Generator[None, None, Blocks]:
    """Joins the blocks whose owner has this rank's place on the axis. It empties `held`."""
    by_owner = _by_owner(held, level, axis)
    own = by_owner[axis.rank]
    if axis.has_replicas:
        return {parcel: held[parcel] for parcel in own}
    shapes = [[p.divisions[level].shape_on(rank) for p in own] for rank in range(axis.size)]
    arrival = _send(axis, [[held.pop(parcel) for parcel in each] for each in by_owner], shapes)
    yield
    pieces = zip(*arrival(), strict=True)
    return {p: _join(p.divisions[level], each) for p, each in zip(own, pieces, strict=True)}


def _deal_out(
    held: Blocks, parcels: list[Parcel], level: int, axis: Axis
) -> Generator[None, None, Blocks]:
    """The reverse of `_gather`, which was given `parcels`."""
    by_owner = _by_owner(parcels, level, axis)
    shapes = [[p.divisions[level].shape_on(axis.rank) for p in each] for each in by_owner]
    arrival = _send(
        axis,
        [[_piece(p.divisions[level], held[p], rank) for p in held] for rank in range(axis.size)],
        shapes,
    )
    held.clear()
    yield
    arrived = dict(zip(itertools.chain(*by_owner), itertools.chain(*arrival()), strict=True))
    return {parcel: arrived[parcel] for parcel in parcels}


def _by_owner(parcels: Iterable[Parcel], level: int, axis: Axis) -> list[list[Parcel]]:
    by_owner: list[list[Parcel]] = [[] for _ in range(axis.size)]
    for parcel in parcels:
        by_owner[parcel.owner[level]].append(parcel)
    return by_owner


def _join(division: Division, pieces: Sequence[Tensor]) -> Tensor:
    assert division.dim is not None
    runs: list[tuple[int, Tensor]] = []
    for piece, own in zip(pieces, division.runs, strict=True):
        parts = piece.split_with_sizes([len(run) for run in own], division.dim)
        runs += zip((run.start for run in own), parts, strict=True)
    return torch.cat([part for _, part in sorted(runs, key=lambda run: run[0])], division.dim)


def _piece(division: Division, block: Tensor, rank: int) -> Tensor:
    if division.dim is None:
        return block
    parts = [block.narrow(division.dim, run.start, len(run)) for run in division.runs[rank]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, division.dim)


def _send(
    axis: Axis, outgoing: list[list[Tensor]], shapes: list[list[tuple[int, ...]]]
) -> Callable[[], list[list[Tensor]]]:
    """Starts one collective with some tensors for each rank, and some of `shapes` from each.

    The result waits for it, and returns what each rank has sent.
    """
    nothing = torch.empty(0, dtype=torch.bfloat16, device=axis.device_type)
    flat = [tensor.reshape(-1).to(nothing.device) for each in outgoing for tensor in each]
    sizes = [[math.prod(shape) for shape in each] for each in shapes]
    incoming = [sum(each) for each in sizes]
    received = nothing.new_empty(sum(incoming))
    counts = [sum(tensor.numel() for tensor in each) for each in outgoing]
    work = dist.all_to_all_single(
        received, torch.cat([nothing, *flat]), incoming, counts, axis.group, async_op=True
    )

    def arrival() -> list[list[Tensor]]:
        work.wait()
        parts = iter(received.split_with_sizes([size for each in sizes for size in each]))
        return [[next(parts).view(shape) for shape in each] for each in shapes]

    return arrival
