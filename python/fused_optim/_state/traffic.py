"""The bytes that a step moves for one parameter."""

from typing import Any, NamedTuple, TypedDict

from torch import Tensor

from .. import _C
from .._options.groups import describe, may_get_gradient
from .._options.tables import Tables
from .._tensors import shards
from . import formats
from .store import StateStore

_DIRECTION_BYTES = 2


class Pass(NamedTuple):
    """One pass over the elements. The state includes the master and the average."""

    gradient: float
    weights_read: float  # with Muon's direction, which is also beside the parameter
    weights_written: float
    state_read: float
    state_written: float


class CostReport(TypedDict):
    passes: int  # over the elements of the parameters that need most
    bytes: int  # read and written, in all those passes
    bytes_per_element: float


def passes_of(param: Tensor, precision: _C.GroupPrecision, what: str) -> list[Pass]:
    format, local = formats.format_for(param, precision, what), shards.local_part(param)
    beside = {
        _C.Role.WEIGHTS: local.nbytes,
        _C.Role.ANY_DIRECTION: local.numel() * _DIRECTION_BYTES,
    }
    arrays: dict[Any, list[_C.StateArray]] = {
        **format.buffers,
        _C.Role.WEIGHTS: [each for each in format.others if each.key in formats.MASTER_KEYS],
        _C.Role.AVERAGE: [each for each in format.others if each.key == formats.AVERAGE],
    }
    state = {
        key: format._replace(buffers={}, others=each).bytes_for(param)
        for key, each in arrays.items()
    }
    return [
        Pass(
            _gradient_bytes(param) * (_C.Role.GRADIENT in reads),
            *(sum(size for key, size in beside.items() if key in each) for each in (reads, writes)),
            *(sum(size for key, size in state.items() if key in each) for each in (reads, writes)),
        )
        for reads, writes in precision.passes_for(formats.ndim_of(param, precision))
    ]


def cost_report(
    store: StateStore, tables: Tables, takes_norm: bool, has_statistics: bool
) -> CostReport:
    most, moved, elements = 0, 0.0, 0
    for at, group in enumerate(tables.groups):
        precision = store.precision_of(group, tables, at)
        for index, param in enumerate(group["params"]):
            if not may_get_gradient(param):
                continue
            passes = passes_of(param, precision, describe(group, at, index))
            if has_statistics and passes:
                passes[-1] = passes[-1]._replace(gradient=_gradient_bytes(param))
            if takes_norm:
                passes.append(Pass(_gradient_bytes(param), 0, 0, 0, 0))
            most, elements = max(most, len(passes)), elements + shards.local_part(param).numel()
            moved += sum(map(sum, passes))
    return {"passes": most, "bytes": int(moved), "bytes_per_element": moved / max(elements, 1)}


def _gradient_bytes(param: Tensor) -> int:
    size: int = shards.local_part(param).numel() * (param.grad_dtype or param.dtype).itemsize
    return size
