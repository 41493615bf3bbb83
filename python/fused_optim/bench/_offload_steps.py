"""The tables of step() alone, with state on the host."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import FusedAdamW, FusedLAMB, FusedLion, FusedMuon, FusedSGD, Offload
from . import _expected, _offload_peers, _timing
from ._data import Data, grads_of
from ._rules import AdamWRule
from ._workloads import Shapes, hidden_matrices, llama1b

_GPU, _CPU = torch.device("cuda", 0), torch.device("cpu")
_OPTIONS: dict[str, Any] = {"lr": 0.01, "weight_decay": 0.01}

Expected = Callable[..., Iterator[Tensor]]
Make = Callable[[list[Tensor]], _timing.Call]
_adamw = functools.partial(_expected.adamw, limit=float("inf"))


class _Other(NamedTuple):
    make: Callable[..., torch.optim.Optimizer]
    expected: Expected
    # For each element, the bytes of state that all the stages of a step read, and write.
    read: int
    written: int
    # On the CPU's route: the bytes that come down to the host, and that go up to the GPU.
    travelling: tuple[int, int] = (4, 2)
    select: Callable[[Shapes], Shapes] = list


_OTHERS = {
    "SGD with momentum": _Other(functools.partial(FusedSGD, momentum=0.9), _expected.sgd, 6, 6),
    "Lion": _Other(FusedLion, _expected.lion, 6, 6),
    "AdamW as a rule": _Other(AdamWRule, _adamw, 10, 10),
    "LAMB": _Other(FusedLAMB, _expected.lamb, 20, 10, (6, 2)),
    "Muon": _Other(FusedMuon, _expected.muon, 6, 6, (6, 4), hidden_matrices),
}


class _Timer:
    """Checks each contender's first step, and times its later ones."""

    def __init__(self, shapes: Shapes, expected: Expected, repeats: int) -> None:
        self._data, self._repeats = Data(shapes, torch.bfloat16, _GPU, grad_offset=0), repeats
        self._data.reset()
        self.elements = sum(param.numel() for param in self._data.params)
        with torch.no_grad():
            self._expected = list(expected(self._data.params, **_OPTIONS))

    def time(self, make: Make) -> _timing.Timing:
        self._data.reset()
        params: list[Tensor] = [torch.nn.Parameter(p.detach()) for p in self._data.params]
        step = make(params)
        torch.autograd.backward(params, grads_of(self._data.params))
        step()
        if not (error := _expected.error(params, self._expected)) <= 0.01:
            sys.exit(f"The benchmark stopped: a step is wrong by {error:.1e}")
        return _timing.alone(step, self._repeats, warm_ups=1)


def _ours(cls: Callable[..., torch.optim.Optimizer], **options: Any) -> Make:
    return lambda params: cls(params, master_weights=True, **_OPTIONS, **options).step


def _chosen_route(params: list[Tensor], **options: Any) -> str:
    """The GPU's route is the one that pins its state. Only one parameter gets any."""
    optimizer = FusedAdamW(params, **options)
    params[0].grad = torch.zeros_like(params[0])
    optimizer.step()
    return "gpu" if "pinned" in optimizer.memory_report()["by_memory"] else "cpu"


def routes(repeats: int) -> Iterator[list[str]]:
    yield ["step() alone", '"cpu", ms', '"gpu", ms', '"auto" picks']
    timer = _Timer(llama1b(), _adamw, repeats)
    if _offload_peers.is_installed("deepspeed"):
        serial = timer.time(functools.partial(_offload_peers.in_series, **_OPTIONS))
        yield ["DeepSpeedCPUAdam and copies, in series", str(serial), "", ""]
    for mode in ("state", "gradients"):
        for moments in ("float32", "bfloat16", "int8"):
            offloads = (Offload(mode == "gradients", compute) for compute in ("cpu", "gpu"))
            times = [
                timer.time(_ours(FusedAdamW, state_dtype=moments, offload=o)) for o in offloads
            ]
            blank = Data(llama1b(), torch.bfloat16, _GPU, grad_offset=0).params
            params: list[Tensor] = [torch.nn.Parameter(param.detach()) for param in blank]
            chosen = _chosen_route(params, state_dtype=moments, offload=mode)
            yield [f'"{mode}", {moments} moments', *map(str, times), chosen]


def other_optimizers(repeats: int) -> Iterator[list[str]]:
    """The floor is the time of the faster route's bytes, or that of the step with no offload."""
    yield ['step() with "state"', "ms", "with no offload", "floor", "share of the floor"]
    memory, link = _timing.bandwidth(_CPU, 0.3), functools.partial(_timing.link_seconds, _GPU, 0.1)
    for name, other in _OTHERS.items():
        timer = _Timer(other.select(llama1b()), other.expected, repeats)
        resident, time = (timer.time(_ours(other.make, offload=each)) for each in (None, "state"))
        on_cpu = max((other.read + other.written) / memory, link(*other.travelling))
        on_gpu = link(other.written, other.read)
        floor = max(1e3 * timer.elements * min(on_cpu, on_gpu), resident.ms)
        yield [name, str(time), str(resident), f"{floor:.0f}", f"{floor / time.ms:.0%}"]
