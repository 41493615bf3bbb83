"""A link carries tensors between a device and the host, beside the device's own work."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .cuda_graphs import has_async_allocator

# The most in one copy, and how many such chunks may have arrived on the device and not been used.
# On an H100, Llama 1B's forward and backward take 1.5% longer with 32 MiB, and 6% with 8.
CHUNK_BYTES, BUFFERS = 128 << 20, 3
# Whoever sends waits while more than this has not yet reached the host.
BYTES_IN_FLIGHT = 256 << 20
# A smaller copy counts as this much, which bounds the number of copies too.
_SMALLEST_BYTES = 64 << 10
_SCALARS_AT_ONCE = 1024

# The end of some work: an object with `synchronize`, or None if the work is known to have ended.
Mark = Any


def wait_for(mark: Mark) -> None:
    if mark is not None:
        mark.synchronize()


class Queue:
    """Does work in order. This one is the CPU's, and does the work at once."""

    def run(self, work: Callable[[], object] | None, *after: Mark) -> Mark:
        for mark in after:
            wait_for(mark)
        if work:
            work()
        return None

    def follow(self, mark: Mark) -> None:
        """Makes all later work wait for the mark."""
        self.run(None, mark)

    def keep(self, tensor: Tensor) -> None:
        """Keeps the tensor's memory from being reused before this queue has finished with it."""


@dataclasses.dataclass
class _StreamQueue(Queue):
    stream: torch.cuda.Stream

    def run(self, work: Callable[[], object] | None, *after: Mark) -> Mark:
        for mark in dict.fromkeys(after):
            self.follow(mark)
        if work:
            with self.stream:
                work()
        return self.stream.record_event()

    def follow(self, mark: Mark) -> None:
        if mark is not None:
            self.stream.wait_event(mark)

    def keep(self, tensor: Tensor) -> None:
        tensor.record_stream(self.stream)


def new_queue(device: torch.device) -> Queue:
    if device.type == "cpu":
        return Queue()
    # With a high priority, a short kernel does not wait for the whole of backward's next one.
    return _StreamQueue(torch.cuda.Stream(device, priority=-1))


def callers_queue(device: torch.device) -> Queue:
    return Queue() if device.type == "cpu" else _StreamQueue(torch.cuda.current_stream(device))


class Link:
    """Hold `lock` while you use a link."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.inward, self.kernels, self.outward = (new_queue(device) for _ in range(3))
        # Each buffer on the device, with the end of the work that last used it.
        self._buffers: collections.deque[tuple[Tensor, Mark]] = collections.deque()
        self._in_flight: collections.deque[tuple[int, Mark]] = collections.deque()
        self._bytes_in_flight = 0
        #: What the sender gives the link at once. It must not wait for any of that to arrive.
        self.burst_bytes = 0
        self._scalars: list[Tensor] = []
        self._kept: collections.deque[tuple[Tensor, Mark]] = collections.deque()

    def new_scalar(self) -> Tensor:
        """A float64 zero on the device, for a caller that keeps it.

        Many are allocated at once. Otherwise cudaMallocAsync cuts each one out of the memory of a
        gradient that has just left, the next gradient no longer fits there, and its pool grows.
        """
        with self.lock:
            if not self._scalars:
                block = torch.zeros(_SCALARS_AT_ONCE, dtype=torch.float64, device=self.device)
                self._scalars = list(block)
            return self._scalars.pop()

    def make_room(self) -> None:
        while self._bytes_in_flight > max(BYTES_IN_FLIGHT, self.burst_bytes):
            size, arrived = self._in_flight.popleft()
            self._bytes_in_flight -= size
            wait_for(arrived)
        self.release_finished()

    def keep_until(self, tensor: Tensor, end: Mark) -> None:
        """Keeps a tensor's memory from being reused while the link's queues still work on it."""
        # cudaMallocAsync does not reuse memory that was freed through another stream, and grows its
        # pool instead. So under that allocator the tensor is freed only once its work has ended.
        if self.device.type == "cuda" and has_async_allocator():
            self._kept.append((tensor, end))
        else:
            self.kernels.keep(tensor)
            self.outward.keep(tensor)

    def release_finished(self) -> None:
        while self._kept and self._kept[0][1].query():
            self._kept.popleft()

    def send(self, chunk: Tensor, host: Tensor, *after: Mark) -> Mark:
        """Starts to copy a tensor from the device into its place on the host."""
        arrived = self.outward.run(lambda: host.copy_(chunk, non_blocking=True), *after)
        self._in_flight.append((size := max(chunk.nbytes, _SMALLEST_BYTES), arrived))
        self._bytes_in_flight += size
        return arrived

    def fetch(self, hosts: Sequence[Tensor], *after: Mark) -> tuple[list[Tensor], Mark]:
        """Starts to copy tensors to the device. The copies must be kept until they have arrived."""
        copies = [torch.empty_like(host, device=self.device) for host in hosts]

        def fill() -> None:
            for copy, host in zip(copies, hosts, strict=True):
                copy.data.copy_(host, non_blocking=True)

        # The caller's queue may still have work that uses this memory.
        return copies, self.inward.run(fill, callers_queue(self.device).run(None), *after)

    def add_from_host(
        self, chunk: Tensor, chunk_ready: Mark, host: Tensor, host_ready: Mark
    ) -> Mark:
        """Starts to add a flat tensor on the host to one on the device."""
        memory, free = self._next_buffer(host.nbytes)
        buffer = memory[: host.nbytes].view(host.dtype)
        filled = self.inward.run(lambda: buffer.copy_(host, non_blocking=True), free, host_ready)
        added = self.kernels.run(lambda: chunk.add_(buffer), filled, chunk_ready)
        self._buffers.append((memory, added))
        return added

    def _next_buffer(self, size: int) -> tuple[Tensor, Mark]:
        if len(self._buffers) == BUFFERS and (oldest := self._buffers.popleft())[0].nbytes >= size:
            return oldest
        memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        self.inward.keep(memory)
        self.kernels.keep(memory)
        return memory, callers_queue(self.device).run(None)
