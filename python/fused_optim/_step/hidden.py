"""The update of weights on the host, which goes on behind the next forward and backward pass.

Forward waits for each block's weights, so the blocks are updated in its order. Where the rule
allows it, only the weights are written then, and the block's state is *put off*. The state is
written afterwards, in the order in which backward needs the gradients' memory again.
"""

import functools
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .. import _C
from .._options.tables import Tables
from .._tensors import guards
from .._weights import weight
from .status import StepStatus

_GROWTH = 0.1  # of the share that is put off, after a step whose state nobody had to wait for


@functools.cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="fused-optim-step")


os.register_at_fork(after_in_child=_worker.cache_clear)  # the child has no such thread


class Pace:
    """The share of the state to put off. No result depends on it.

    The two halves of an update take longer than the whole, so only as much is put off as backward
    has time to hide. One step that is waited for, as before a checkpoint, changes nothing.
    """

    def __init__(self) -> None:
        self.share = self._last_fit = 1.0

    def note(self, writing_seconds: float, waiting_seconds: float) -> None:
        """How long the state that was put off took to write, and how long that held anybody up."""
        fit = min(self.share + _GROWTH, 1)
        if waiting_seconds and writing_seconds:
            fit = self.share * max(1 - waiting_seconds / writing_seconds, 0)
        self.share, self._last_fit = max(fit, self._last_fit), fit


class _Progress:
    """It refers to no tensor, so a guard that is never lifted keeps no other tensor alive."""

    def __init__(self, worklists: list[int], put_off: set[int]) -> None:
        self.moved = {at: threading.Event() for at in worklists}
        self.done = {at: threading.Event() if at in put_off else self.moved[at] for at in worklists}
        self.put_off = [at for at in reversed(worklists) if at in put_off]
        self.ended = threading.Event()
        self.errors: list[BaseException] = []
        #: When the writing of the state that was put off began, and how long it took.
        self.began, self.writing_seconds = float("inf"), 0.0
        self.waiting_seconds = 0.0

    def wait(self, event: threading.Event) -> None:
        if not event.is_set():
            start = time.perf_counter()
            event.wait()
            self.waiting_seconds += max(time.perf_counter() - max(start, self.began), 0)
        if self.errors:
            raise RuntimeError(
                "The last step failed after step() had returned, so only some parameters have "
                "been updated. Load a checkpoint"
            ) from self.errors.pop()


class HiddenUpdate:
    """The plan has been started, so the step's options and counts are fixed already."""

    def __init__(self, plan: _C.Step, tables: Tables, status: StepStatus, pace: Pace) -> None:
        order = sorted((block, at) for at, block in enumerate(plan.blocks()) if block is not None)
        everything = plan.params()
        params = {at: [everything[index] for index in plan.origins(at)] for _, at in order}
        put_off = {at for at in _first_share(params, pace.share) if plan.has_halves(at)}
        self._progress = progress = _Progress(list(params), put_off)
        self._guarded: list[Tensor] = []
        self._pace = pace
        try:
            _worker().submit(_update, [plan], progress, status)
        except RuntimeError:  # once the main thread has ended, Python's workers take no more work
            _worker().shutdown(cancel_futures=True)  # so that the update cannot run a second time
            _update([plan], progress, status)
        for at, of_block in params.items():
            moved, done = progress.moved[at], progress.done[at]
            until_moved, until_done = (functools.partial(progress.wait, e) for e in (moved, done))
            for param in of_block:
                if on_host := weight.of(param):
                    on_host.is_updated, on_host.wait_for_step = moved.is_set, until_done
                state = list(filter(torch.is_tensor, tables.state[param].values()))
                self._guarded += state
                for tensor in (*filter(torch.is_tensor, [param.grad]), *state):
                    guards.put(tensor, until_done)
                guards.put(param, until_moved)

    def finish(self) -> None:
        progress = self._progress
        progress.wait(progress.ended)
        self._pace.note(progress.writing_seconds, progress.waiting_seconds)
        while self._guarded:
            guards.lift(self._guarded.pop())


def _first_share(params: dict[int, list[Tensor]], share: float) -> list[int]:
    """The first worklists that have no more than that share of the elements between them."""
    ends = list(itertools.accumulate(sum(map(Tensor.numel, each)) for each in params.values()))
    return [at for at, end in zip(params, ends, strict=True) if end <= share * ends[-1]]


def _update(plans: list[_C.Step], progress: _Progress, status: StepStatus) -> None:
    """`plans` is emptied before the end is announced, since a plan holds the state."""
    try:
        for at, moved in progress.moved.items():
            if moved is progress.done[at]:
                plans[0].update_block(at)
                plans[0].release_gradients(at)
            else:
                plans[0].update_weights(at)
            moved.set()
        if progress.put_off:
            progress.began = time.perf_counter()
            for at in progress.put_off:
                plans[0].update_state(at)
                plans[0].release_gradients(at)
                progress.done[at].set()
            progress.writing_seconds = time.perf_counter() - progress.began
    except BaseException as error:
        status.mark_unfinished(f"{type(error).__name__} stopped the last step midway")
        progress.errors.append(error)
    finally:
        plans.clear()
        for event in (*progress.moved.values(), *progress.done.values(), progress.ended):
            event.set()
