"""The sum of one parameter's gradients, kept in host memory."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime import cuda_graphs, host_memory, interrupts, links
from . import layouts, list_ops


class HostSum:
    """Copies run beside the caller's work. Each use of the sum follows the use before it.

    Gradients are added on their device, as autograd would add them. Each sum is measured there
    before it is sent, so a step finds the norm of the last one ready.
    """

    def __init__(self, memory: Tensor, link: links.Link, find: Callable[[], Tensor | None]) -> None:
        """`memory` is a dense tensor on the host. `find` gives the parameter, while it can."""
        self._last_use: links.Mark = None
        self._process = os.getpid()
        self.memory, self.device, self.find_param, self._link = memory, link.device, find, link
        self._norm = link.new_scalar()
        self._is_zero = False  # whatever the memory holds
        #: Changes whenever the memory stops holding the sum that it held.
        self.generation = 0

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        """It uses no global name, because those are gone by the time that Python exits."""
        if self._last_use is not None and self._process == getpid():  # a child has no driver
            self._last_use.synchronize()

    def check_process(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError(host_memory.INHERITED)

    def restart(self, gradient: Tensor) -> None:
        """Begins a new sum. Nobody may write to `gradient` afterwards."""
        self.generation += 1
        is_laid_out = layouts.has_strides(gradient, self.memory.stride())
        self.replace(gradient if is_laid_out else self._new().copy_(gradient))

    def replace(self, values: Tensor) -> None:
        """Takes a tensor that `fetch` gave. Nobody may write to that tensor afterwards."""
        self._send(lambda: values, adds=False)

    def add(self, gradient: Tensor) -> None:
        """Works on a copy, because the caller may write to the gradient's memory next."""
        self._send(lambda: self._new().copy_(gradient), adds=True)

    def zero(self) -> None:
        with self._link.lock:
            self._use(self._norm.zero_)
            self._is_zero = True

    def fetch(self) -> Tensor:
        """A copy on the device."""
        values = self._new()
        if self._is_zero:
            return values.zero_()
        self._use(lambda: values.copy_(self.memory, non_blocking=True))
        return values

    def norm(self) -> Tensor:
        """The L2 norm, in float64 on the device."""
        norm = torch.empty_like(self._norm)
        self._use(lambda: norm.copy_(self._norm))
        return norm

    def settle(self) -> tuple[Tensor, Tensor]:
        """Waits for the copies, and lends the memory and the norm until the sum next changes."""
        cuda_graphs.refuse("an update whose gradients are on the host")
        links.wait_for(self._last_use)
        with self._link.lock:
            self._link.release_finished()
        if self._is_zero:
            self.memory.zero_()
            self._is_zero = False
        return self.memory, self._norm

    def _new(self) -> Tensor:
        like = self.memory
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self.device)

    def _use(self, work: Callable[[], object]) -> None:
        cuda_graphs.refuse("a use of a gradient that is on the host")
        with self._link.lock:
            self._last_use = links.callers_queue(self.device).run(work, self._last_use)

    def _send(self, make_values: Callable[[], Tensor], adds: bool) -> None:
        cuda_graphs.refuse("a backward pass whose gradients go to the host")
        with (link := self._link).lock:
            link.make_room()
            values = make_values().as_strided((self.memory.numel(),), (1,))
            with interrupts.deferred():
                try:
                    self._send_chunks(values, adds and not self._is_zero)
                except BaseException:
                    self.generation += 1  # the sum is half written
                    raise

    def _send_chunks(self, values: Tensor, adds: bool) -> None:
        link, before = self._link, self._last_use
        made = summed = links.callers_queue(self.device).run(None)
        size = links.CHUNK_BYTES // values.element_size()
        place = self.memory.as_strided(values.shape, (1,))
        count = values.numel()
        try:
            for start in range(0, max(count, 1), size):
                chunk, host = values[start : start + size], place[start : start + size]
                if adds:
                    summed = link.add_from_host(chunk, made, host, before)
                if start + size >= count:
                    summed = link.kernels.run(lambda: self._measure(values), made, before)
                self._last_use = link.send(chunk, host, summed, before)
            self._is_zero = False
        except BaseException:
            self._last_use = link.outward.run(None, summed, before)
            raise
        finally:
            link.keep_until(values, self._last_use)

    def _measure(self, values: Tensor) -> None:
        list_ops.for_norm([values], 2.0, lambda _: "a gradient").norm(0, 2.0, False, self._norm)
