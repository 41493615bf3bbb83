"""Wall-clock timing, so that work on the host counts."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Call = Callable[[], object]

_BATCH_SECONDS = 0.025
_MIN_ROUNDS = 3


class Timing(NamedTuple):
    ms: float  # the median
    spread: float  # half the distance between the quartiles, as a share of the median

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        samples = torch.tensor(seconds, dtype=torch.float64)
        low, median, high = samples.quantile(samples.new_tensor([0.25, 0.5, 0.75])).tolist()
        return cls(1e3 * median, (high - low) / 2 / median)

    def __str__(self) -> str:
        figure = f"{self.ms:.0f}" if self.ms >= 99.95 else f"{self.ms:#.3g}"
        return f"{figure} ±{self.spread:.0%}"


def in_turns(calls: list[Call], device: torch.device, budget: float) -> list[Timing]:
    """The time of one call in batches of back-to-back calls, each synchronised before and after.

    The contenders take turns, so that a machine whose speed drifts treats them alike.
    """
    sizes = []
    for call in calls:
        once = _time_batch(call, 1, device)
        # On a GPU the first call's host work overlaps nothing, so it must be one of many.
        at_least = 10 if device.type == "cuda" and once < _BATCH_SECONDS else 1
        sizes.append(max(at_least, int(_BATCH_SECONDS / once)))

    deadline = time.perf_counter() + budget * len(calls)
    rounds: list[list[float]] = []
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append([_time_batch(*batch, device) for batch in zip(calls, sizes, strict=True)])
    return [Timing.of(times) for times in zip(*rounds, strict=True)]


def alone(call: Call, repeats: int, warm_ups: int) -> Timing:
    """For a call that is long enough to be timed alone."""
    gpu = torch.device("cuda")
    times = [_time_batch(call, 1, gpu) for _ in range(warm_ups + repeats)]
    return Timing.of(times[warm_ups:])


def bandwidth(device: torch.device, budget: float) -> float:
    """Bytes per second of a copy on a GPU, and on a CPU of `a += b`, whose stores miss no cache."""
    on_gpu = device.type == "cuda"
    b = torch.rand(1 << 20, device=device).repeat(1024 if on_gpu else 256)
    a = b.clone()
    arrays, move = (2, a.copy_) if on_gpu else (3, a.add_)
    return 1e3 * arrays * a.nbytes / in_turns([lambda: move(b)], device, budget)[0].ms


def link_seconds(gpu: torch.device, budget: float, down: int, up: int) -> float:
    """The time for `down` bytes to reach the host while `up` reach the GPU, in long copies."""
    scale = (1 << 28) // max(down, up)
    on_host = torch.ones(2, 1 << 28, dtype=torch.uint8, pin_memory=True)
    on_gpu, side = on_host.to(gpu), torch.cuda.Stream(gpu)

    def both_ways() -> None:
        on_gpu[0, : up * scale].copy_(on_host[0, : up * scale], non_blocking=True)
        with torch.cuda.stream(side):
            on_host[1, : down * scale].copy_(on_gpu[1, : down * scale], non_blocking=True)
        torch.cuda.synchronize(gpu)

    return in_turns([both_ways], gpu, budget)[0].ms / 1e3 / scale


def _time_batch(call: Call, size: int, device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(size):
        call()
    _synchronize(device)
    return (time.perf_counter() - start) / size


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
