"""How much memory an optimizer's state takes, and where."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor

from .._runtime import host_memory
from .._tensors import shards


class MemoryReport(TypedDict):
    elements: int  # of the parameters that have state
    bytes: int
    bytes_per_element: float
    by_device: dict[str, int]
    by_key: dict[str, int]
    by_memory: dict[str, int]  # "device", or on the host "pinned", "pageable" or "file"
    staging_bytes: int  # on the host, shared with other optimizers, and no part of `bytes`


def memory_report(state: Mapping[Any, Any], staging_bytes: int) -> MemoryReport:
    elements = 0
    by_device: Counter[str] = Counter()
    by_key: Counter[str] = Counter()
    by_memory: Counter[str] = Counter()
    for param, entry in state.items():
        if not (isinstance(param, Tensor) and entry):
            continue
        elements += shards.local_part(param).numel()
        for key, value in entry.items():
            if isinstance(local := shards.local_part(value), Tensor):
                by_device[str(local.device)] += local.nbytes
                by_key[key] += local.nbytes
                by_memory[host_memory.kind_of(local)] += local.nbytes
    return {
        "elements": elements,
        "bytes": by_key.total(),
        "bytes_per_element": by_key.total() / max(elements, 1),
        "by_device": dict(by_device),
        "by_key": dict(by_key),
        "by_memory": dict(by_memory),
        "staging_bytes": staging_bytes,
    }
