"""Choosing whether the CPU or the GPU updates state that is on the host."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import _C
from .._runtime import links
from .._runtime.host_memory import Arena
from .._state.staging import CHUNK_BYTES
from .._state.traffic import Pass


class Rates(NamedTuple):
    """In bytes a second."""

    link: float  # in each direction, while both are busy
    memory: float  # read plus written, by all of this rank's threads
    threads: int


class Traffic(NamedTuple):
    """Of one element."""

    passes: Sequence[Pass]
    gradient_is_on_host: bool
    # The bytes of one element of a buffer. With fewer than four, the CPU's arithmetic is a limit.
    buffer_width: int


# By the width of the buffers, the elements a second that one thread of a Xeon can compute.
_ELEMENTS_A_SECOND = {2: 0.41e9, 1: 0.27e9}
# More than the cache of most hosts, and long enough on the link for a copy's start not to count.
_MEMORY_PROBE_BYTES, _LINK_PROBE_BYTES = 512 << 20, 64 << 20


def usual_rates(threads: int) -> Rates:
    """Those of an H100 on PCIe 5, and of its Xeon host."""
    return Rates(35e9, 6.5e9 * threads, threads)


@functools.cache
def measured_rates(gpu: torch.device, threads: int) -> Rates:
    return Rates(_link_rate(gpu), _memory_rate(threads), threads)


def seconds_for_an_element(traffic: Traffic, rates: Rates) -> dict[_C.Route, float]:
    on_gpu = on_cpu = 0.0
    speed = rates.threads * _ELEMENTS_A_SECOND.get(traffic.buffer_width, float("inf"))
    for each in traffic.passes:
        host_gradient = each.gradient * traffic.gradient_is_on_host
        if not (host_gradient or each.state_read or each.state_written):
            continue  # the GPU runs this pass on either route
        # The busier direction of the link decides.
        on_gpu += max(each.state_read + host_gradient, each.state_written) / rates.link
        down = each.weights_read + each.gradient - host_gradient
        link = max(down, each.weights_written) / rates.link
        # Weights and gradients from the GPU are not counted: their staging ring is small enough to
        # stay in the cache. On Xeons, counting them made this route look slower than it is.
        memory = (each.state_read + each.state_written + host_gradient) / rates.memory
        on_cpu += max(link, memory, 1 / speed)
    return {_C.Route.HOST_STATE_GPU_UPDATE: on_gpu, _C.Route.HOST_STATE_CPU_UPDATE: on_cpu}


def faster_route(traffic: Traffic, rates: Rates) -> _C.Route:
    seconds = seconds_for_an_element(traffic, rates)
    return min(seconds, key=seconds.__getitem__)


def _link_rate(gpu: torch.device) -> float:
    """The GPU may be nearly full, so the bytes pass through one of offload's chunks each way."""
    chunk, link = CHUNK_BYTES[_C.Route.HOST_STATE_GPU_UPDATE], links.Link(gpu)
    on_host = Arena(gpu=gpu.index).zeros(2 * _LINK_PROBE_BYTES, torch.uint8).view(-1, 2, chunk)
    inward, outward = torch.empty_like(on_host[0], device=gpu)
    links.wait_for(links.callers_queue(gpu).run(None))  # for the last user of that memory

    def both_ways() -> None:
        for source, target in on_host:
            arrived = link.inward.run(functools.partial(inward.copy_, source, non_blocking=True))
            sent = link.outward.run(functools.partial(target.copy_, outward, non_blocking=True))
        links.wait_for(sent)
        links.wait_for(arrived)

    return _LINK_PROBE_BYTES / _shortest_time(both_ways)


def _memory_rate(threads: int) -> float:
    values = Arena().zeros(_MEMORY_PROBE_BYTES // 4, torch.float32)
    rewrite = _C.ListOp([values], [values], lambda _: (values, values), threads)
    return 2 * values.nbytes / _shortest_time(lambda: rewrite.scale(0.5, []))


def _shortest_time(call: Callable[[], None]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
