"""The update of weights on the host, which goes on behind the next forward pass."""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .. import _C
from .._options.tables import Tables
from .._tensors import guards
from .._weights import weight
from .status import StepStatus


@functools.cache
def _worker() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="fused-optim-step")


os.register_at_fork(after_in_child=_worker.cache_clear)  # the child has no such thread


class _Progress:
    """It refers to no tensor, so a guard that is never lifted keeps no other tensor alive."""

    def __init__(self, worklists: list[int]) -> None:
        self.updated = {at: threading.Event() for at in worklists}
        self.ended = threading.Event()
        self.errors: list[BaseException] = []

    def wait(self, event: threading.Event) -> None:
        event.wait()
        if self.errors:
            raise RuntimeError(
                "The last step failed after step() had returned, so only some parameters have "
                "been updated. Load a checkpoint"
            ) from self.errors.pop()


class HiddenUpdate:
    """The plan has been started, so the step's options and counts are fixed already."""

    def __init__(self, plan: _C.Step, tables: Tables, status: StepStatus) -> None:
        blocks, params = plan.blocks(), plan.params()
        order = sorted((block, at) for at, block in enumerate(blocks) if block is not None)
        self._progress = progress = _Progress([at for _, at in order])
        self._guarded: list[Tensor] = []
        _worker().submit(_update, [plan], progress, status)
        wait_for_all = functools.partial(progress.wait, progress.ended)
        for at, updated in progress.updated.items():
            wait = functools.partial(progress.wait, updated)
            for param in (params[index] for index in plan.origins(at)):
                if on_host := weight.of(param):
                    on_host.is_updated, on_host.wait_for_step = updated.is_set, wait_for_all
                for tensor in (param, param.grad, *tables.state[param].values()):
                    if isinstance(tensor, Tensor):
                        guards.put(tensor, wait)
                self._guarded += filter(torch.is_tensor, tables.state[param].values())

    def finish(self) -> None:
        self._progress.wait(self._progress.ended)
        while self._guarded:
            guards.lift(self._guarded.pop())


def _update(plans: list[_C.Step], progress: _Progress, status: StepStatus) -> None:
    """`plans` is emptied before the end is announced, since a plan holds the gradients."""
    try:
        for at, updated in progress.updated.items():
            plans[0].update_block(at)
            updated.set()
    except BaseException as error:
        status.mark_unfinished(f"{type(error).__name__} stopped the last step midway")
        progress.errors.append(error)
    finally:
        plans.clear()
        for event in (*progress.updated.values(), progress.ended):
            event.set()
