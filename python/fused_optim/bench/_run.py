"""Checking and timing one case on one workload."""

import dataclasses
import gc
import math
import os

import torch
from torch import Tensor

from .._runtime import meminfo
from . import _expected, _timing
from ._case import OURS, Case
from ._data import Data
from ._timing import Call
from ._workloads import WORKLOADS

_COMPILATIONS = 256


class WrongResult(Exception):
    pass


@dataclasses.dataclass
class Row:
    case: str
    workload: str
    roof_ms: float
    times: dict[str, _timing.Timing] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def as_record(self) -> dict[str, object]:
        record = dataclasses.asdict(self)
        times = record.pop("times")
        record["ms"] = {name: time.ms for name, time in times.items()}
        record["spread"] = {name: time.spread for name, time in times.items()}
        return record


@dataclasses.dataclass
class Runner:
    device: torch.device
    seconds: float
    bandwidth: float
    contenders: set[str]

    def run(self, case: Case, workload: str) -> Row:
        shapes = case.select(WORKLOADS[workload]())
        elements = sum(map(math.prod, shapes))
        row = Row(case.title, workload, 1e3 * elements * case.bytes_per_element / self.bandwidth)
        if not shapes:
            return row
        names = [name for name in case.contenders if name in self.contenders]
        # Weights, gradients and expected results; everyone's moments; a slow peer's temporaries.
        if elements * (12 + 8 * len(names) + 8) > self._free_bytes():
            row.notes.append(f"{case.title} on {workload} needs more memory, or fewer --peers")
            return row

        # Peers compile for each shape. Past torch's limit they would fail, or run uncompiled.
        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = _COMPILATIONS
        data = Data(shapes, case.dtype, self.device, case.grad_offset)
        data.reset()
        with torch.no_grad():
            expected = list(case.expected(data.params))
        calls = {name: call for name in names if (call := _start(row, name, case, data, expected))}
        times = _timing.in_turns(list(calls.values()), self.device, self.seconds)
        row.times = dict(zip(calls, times, strict=True))
        return row

    def _free_bytes(self) -> int:
        gc.collect()
        if self.device.type == "cuda":
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            return torch.cuda.mem_get_info()[0] + cached
        return meminfo.free_bytes()


def _start(row: Row, name: str, case: Case, data: Data, expected: list[Tensor]) -> Call | None:
    """Sets a contender up and checks its first call. What goes wrong for a peer becomes a note."""
    data.reset()
    try:
        call = case.contenders[name](data.params)
        returned = call()
    except Exception as error:
        if name == OURS:
            raise
        row.notes.append(f"{name} did not run: {str(error).partition(os.linesep)[0][:120]}")
        return None
    wrong_by = _expected.error(case.outcome(data.params, returned), expected)
    if not (wrong_by <= case.tolerance or name in case.variants):
        complaint = f"{name} is wrong by {wrong_by:.1e} in {row.case} on {row.workload}"
        if name == OURS:
            raise WrongResult(complaint)
        row.notes.append(complaint)
    return call
