"""How many bytes of state a GPU keeps under `offload="auto"`."""

import logging
import math

import torch

from .._runtime import cores, meminfo
from .._state import gpu_room
from .._state.formats import in_gigabytes

_log = logging.getLogger("fused_optim")

# Shares of all the memory that the process may have on the GPU. The first stays free, for the
# step's own buffers and for other libraries'. Less than the second is not worth moving.
_SPARE, _NEGLIGIBLE = 0.05, 0.02
# What the allocator's gaps add to a pass's activations and gradients. On an H200, a Trainer with
# batches of varying length needed between 11% and 17%, a part of which the spare memory covers.
_GAPS = 0.15
# Where nobody announces the batches, their activations may grow by this share.
_UNANNOUNCED_GROWTH = 0.5
# Of the host's free memory, the most that the ranks on that host take between them.
_HOST_SHARE = 0.8


class Budget:
    """Of one GPU. It is a guess until `measure` has seen what a backward pass needs.

    The *need* is the most that all else has needed at once: weights, gradients and activations.
    `total` is all the state of this GPU's parameters, and `held` is the part that is on the GPU.
    """

    def __init__(self, device: torch.device, total: int, is_bounded_by_host: bool) -> None:
        """State that is made or loaded before any batch has run waits on the host."""
        self._device, self.total, self._is_bounded_by_host = device, total, is_bounded_by_host
        self._capacity, self._need = gpu_room.capacity(device), 0
        self._between_batches: int | None = None  # known once a batch has been announced
        self._logged: int | None = None
        self.is_measured = False
        self.bytes = total if total <= _NEGLIGIBLE * self._capacity else self._beside(math.inf, 0)

    def measure(self, held: int) -> None:
        """Sets the budget after a backward pass."""
        self._capacity = gpu_room.capacity(self._device)
        peak, now = gpu_room.peak_and_now(self._device)
        self._need, self.is_measured = max(self._need, peak - held), True
        if self._between_batches is None:
            more = _UNANNOUNCED_GROWTH * (peak - now)
        else:
            more = _GAPS * (self._need - self._between_batches)
        self.bytes = self._beside(self._need + more, held)
        self._report()

    def announce_batch(self, growth: float, held: int) -> None:
        """May lower the budget, before a batch that is `growth` times the largest so far."""
        peak, now = gpu_room.peak_and_now(self._device)
        if self._between_batches is None:
            self._between_batches = now - held
            if peak + self.total > (1 - _SPARE) * self._capacity:  # perhaps that of an earlier run
                gpu_room.forget_peak(self._device)
        elif growth > 1 or peak - held > self._need + _NEGLIGIBLE * self._capacity:
            self._need, self.is_measured = max(self._need, peak - held), False
            # Attention's memory may grow with the square of a batch's length.
            activations = (self._need - self._between_batches) * max(growth, 1) ** 2
            self._lower_for(self._between_batches + (1 + _GAPS) * activations, held)

    def announce_predictions(self, held: int) -> None:
        """May lower the budget, before an evaluation copies all its predictions so far."""
        if self._between_batches is not None:
            others = gpu_room.peak_and_now(self._device)[1] - held
            self._lower_for(2 * others - self._between_batches, held)

    def _lower_for(self, need: float, held: int) -> None:
        if (lower := self._beside(need, held)) < held:
            self.bytes, self.is_measured = lower, False

    def _beside(self, need: float, held: int) -> float:
        room = max((1 - _SPARE) * self._capacity - need, 0)
        if room >= self.total or not self._is_bounded_by_host:
            return room
        # The GPU may still have room for what the host has not, and says so if it has none.
        on_host = _HOST_SHARE * meminfo.free_bytes() / cores.ranks_on_this_host()
        return max(room, (held or self.total) - on_host)

    def _report(self) -> None:
        kept = int(min(self.bytes, self.total))
        if self._logged is None or abs(kept - self._logged) > _NEGLIGIBLE * self._capacity:
            self._logged = kept
            _log.log(
                logging.INFO if kept == self.total else logging.WARNING,
                "offload='auto' keeps %s of the optimizer's state on %s, and %s in host memory. "
                "Weights, gradients and activations have needed %s of that GPU's %s",
                in_gigabytes(kept),
                self._device,
                *map(in_gigabytes, (self.total - kept, self._need, self._capacity)),
            )
