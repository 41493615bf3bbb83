"""Updating parameters a few at a time, with offloaded ones on a thread of their own."""

import collections
import contextlib
import dataclasses
import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from .._options.tables import Tables
from .._runtime import interrupts
from .._sharding import gradients
from .._state.random_ids import RandomIds
from .._step.core import Core
from .._step.request import Selection, StepRequest
from .._step.resolver import Resolver
from .._step.step import Step
from .._tensors import shards
from . import stale_reads

# A bucket is this share of all gradients, within these sizes.
SHARE = 1 / 32
SMALLEST_BYTES, LARGEST_BYTES = 256 << 10, 128 << 20
# Backward waits while more offloaded buckets than this hold their gradients.
IN_FLIGHT = 4

# None for work on the CPU.
Stream = torch.cuda.Stream | None


@functools.cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="fused-optim")


os.register_at_fork(after_in_child=_worker.cache_clear)  # the child has no such thread


@dataclasses.dataclass
class _Bucket:
    params: list[Tensor] = dataclasses.field(default_factory=list)
    places: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    bytes: int = 0


class Buckets:
    """Each gradient is used, and freed, on the stream that made it."""

    def __init__(self, core: Core, tables: Tables, total_bytes: int) -> None:
        self._core, self._tables = core, tables
        self._limit = min(max(total_bytes * SHARE, SMALLEST_BYTES), LARGEST_BYTES)
        self._open: dict[Stream, _Bucket] = collections.defaultdict(_Bucket)
        self._streams: set[torch.cuda.Stream] = set()
        self._in_flight: collections.deque[tuple[Step, Stream, Future[None]]] = collections.deque()
        self.random_ids = RandomIds.of_tables(tables)
        self.watched = stale_reads.UpdatedParameters()
        #: How many parameters have been written, and whether one of those may be half written.
        self.updated = 0
        self.has_failed = False

    def add(self, param: Tensor, group_index: int, index: int) -> None:
        local = shards.local_part(param)
        stream = torch.cuda.current_stream(local.device) if local.is_cuda else None
        shards.await_gradient(param)
        # This cannot wait for the bucket, which may close at another point on another rank.
        if gradients.needs_collectives(param, param.grad):
            param.grad = gradients.redistributed(param, param.grad)
        bucket = self._open[stream]
        bucket.params.append(param)
        bucket.places.setdefault(group_index, []).append(index)
        bucket.bytes += bytes_on_a_rank(param)
        if bucket.bytes >= self._limit:
            self._update(stream)

    def flush(self) -> None:
        for stream in list(self._open):
            self._update(stream)
        self.drain()

    def drain(self) -> None:
        """Waits for every started update, even if one fails. The caller's stream follows them."""
        with interrupts.deferred(), contextlib.ExitStack() as stack:
            self.watched.release()
            while self._streams:
                stream = self._streams.pop()
                stack.callback(torch.cuda.current_stream(stream.device).wait_stream, stream)
            for _ in self._in_flight:
                stack.callback(self._finish_oldest)

    def _update(self, stream: Stream) -> None:
        bucket = self._open.pop(stream)
        with _on(stream):
            request = StepRequest(selection=Selection(bucket.places, self.random_ids))
            resolver = Resolver(self._core, self._tables, request)
            step = Step(self._core, self._tables, request, resolver)
            with interrupts.deferred():
                try:
                    self._start(step, stream)
                finally:
                    self.updated += len(bucket.params) * step.has_started()
                for param in bucket.params:
                    param.grad = None
                    self.watched.add(param)
                while len(self._in_flight) > IN_FLIGHT:
                    self._finish_oldest()

    def _start(self, step: Step, stream: Stream) -> None:
        if stream is not None:
            self._streams.add(stream)
        step.launch()
        # Collectives must come at the same point on each rank, whichever state it offloads.
        if step.offloads and not step.has_collectives:
            self._in_flight.append((step, stream, _worker().submit(_offload, step, stream)))
        else:
            step.offload()
            step.finish()

    def _finish_oldest(self) -> None:
        step, stream, offloading = self._in_flight.popleft()
        try:
            offloading.result()
            with _on(stream):
                step.finish()
        except BaseException:
            self.has_failed = True
            raise


def bytes_on_a_rank(param: Tensor) -> int:
    """The mean, so that ranks with the same gradients close their buckets at the same points."""
    spec = shards.spec_of(param)
    return param.numel() * param.element_size() // (int(spec.num_shards) if spec else 1)


def _offload(step: Step, stream: Stream) -> None:
    """For the worker. Where Muon's products go through torch, they follow this thread's stream."""
    if stream is not None:
        torch.cuda.set_device(stream.device)  # cuBLAS needs the thread to have a context
    with _on(stream):
        step.offload()


def _on(stream: Stream) -> contextlib.AbstractContextManager[object]:
    # torch.cuda.stream(None) would start CUDA.
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
