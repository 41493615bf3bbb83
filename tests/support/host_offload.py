"""Offloading CPU parameters, so that the pipeline runs without a GPU."""

import collections
import contextlib
import ctypes
import os
import threading
from unittest import mock

from fused_optim import _C
from fused_optim._offload.placement import Offloaded
from fused_optim._state.staging import Staging

# The directions whose copies are put off until somebody waits for them. Others are made at once.
LATE = {"outward"}


class Stream:
    """Copies in order. An event is the number of batches of copies that come before it."""

    def __init__(self, direction):
        self.direction, self.waiting, self.done = direction, collections.deque(), 0

    def add(self, copies, after=lambda: None):
        self.waiting.append((copies, after))
        event = self.record()
        if self.direction not in LATE:
            self.wait(event)
        return event

    def record(self):
        return self.done + len(self.waiting)

    def wait(self, event):
        while self.done < event:
            copies, after = self.waiting.popleft()
            after()
            for copy in copies:
                ctypes.memmove(*copy)
            self.done += 1


class Channel:
    """As on a GPU, all the steps of one route take turns at its ring."""

    def __init__(self):
        self.lock, self.inward, self.outward = (
            threading.RLock(),
            Stream("inward"),
            Stream("outward"),
        )
        self.filled, self.emptied = [0] * _C.RING_BUFFERS, [0] * _C.RING_BUFFERS
        self.buffer = 0


_channels = collections.defaultdict(Channel)
os.register_at_fork(after_in_child=_channels.clear)


class Queue:
    """See csrc/backend/transfer_queue.h."""

    def __init__(self, channel):
        self.channel, self.end = channel, 0

    def follow_caller(self):
        """The CPU has no streams."""

    def open(self):
        self.channel.lock.acquire()

    def close(self):
        self.channel.inward.wait(self.channel.inward.record())
        self.end = self.channel.outward.record()
        self.channel.lock.release()

    def next_buffer(self):
        self.channel.buffer = (self.channel.buffer + 1) % _C.RING_BUFFERS
        return self.channel.buffer

    def fetch(self, buffer, copies):
        channel, emptied = self.channel, self.channel.emptied[buffer]
        channel.filled[buffer] = channel.inward.add(copies, lambda: channel.outward.wait(emptied))

    def await_buffer(self, buffer):
        self.channel.inward.wait(self.channel.filled[buffer])

    def send_back(self, buffer, copies):
        self.channel.emptied[buffer] = self.channel.outward.add(copies)

    def wait(self):
        with self.channel.lock:
            self.channel.outward.wait(self.end)


def _queue(_, gpu, route):
    return Queue(_channels[route]) if gpu < 0 else None


@contextlib.contextmanager
def offloading_cpu_parameters():
    with (
        mock.patch.object(Offloaded, "may_offload", staticmethod(lambda device: True)),
        mock.patch.object(Staging, "queue", _queue),
    ):
        yield
