"""Views of an optimizer's state for people, and for torch.optim."""

import copy
from collections import Counter
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from . import _formats, _host_memory, _precision, _shards
from ._home import Home
from ._plain_values import plain
from ._state import Builder

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer


class MemoryReport(TypedDict):
    elements: int  # of the parameters that have state
    bytes: int
    bytes_per_element: float
    by_device: dict[str, int]
    by_key: dict[str, int]
    by_memory: dict[str, int]  # "device", or on the host "pinned", "pageable" or "file"
    staging_bytes: int  # on the host, shared with other optimizers, and no part of `bytes`


def memory_report(optimizer: "FusedOptimizer") -> MemoryReport:
    elements = 0
    by_device: Counter[str] = Counter()
    by_key: Counter[str] = Counter()
    by_memory: Counter[str] = Counter()
    for param, entry in optimizer.state.items():
        if not (isinstance(param, Tensor) and entry):
            continue
        elements += _shards.local_part(param).numel()
        for key, value in entry.items():
            if isinstance(local := _shards.local_part(value), Tensor):
                by_device[str(local.device)] += local.nbytes
                by_key[key] += local.nbytes
                by_memory[_host_memory.kind_of(local)] += local.nbytes
    return {
        "elements": elements,
        "bytes": by_key.total(),
        "bytes_per_element": by_key.total() / max(elements, 1),
        "by_device": dict(by_device),
        "by_key": dict(by_key),
        "by_memory": dict(by_memory),
        "staging_bytes": optimizer._placement.staging.host_bytes if optimizer._placement else 0,
    }


def make_plain(optimizer: "FusedOptimizer", saved: dict[str, Any]) -> None:
    """Mends a new state dict, which holds whatever schedulers and trainers last wrote."""
    for group in saved["param_groups"]:
        group.update({key: plain(value) for key, value in group.items() if key != "params"})
    buffers = optimizer._buffers_of_any_group()
    for key, entry in saved["state"].items():
        if isinstance(entry, dict):
            saved["state"][key] = _formats.without_replaced(entry, buffers)


def torch_state_dict(
    optimizer: "FusedOptimizer", device: torch.device | str | None
) -> dict[str, Any]:
    saved = optimizer.state_dict()
    state, groups = dict(saved["state"]), copy.deepcopy(saved["param_groups"])
    for group, live in zip(groups, optimizer.param_groups, strict=True):
        for key in (*_precision.KEYS, "seed"):
            group.pop(key, None)
        for key, param in zip(group["params"], live["params"], strict=True):
            if key in state:
                home = Home(optimizer._home_of(param, live).device)
                state[key] = _plain_entry(optimizer, live, param, state[key], home, device)
    return {**saved, "state": state, "param_groups": groups}


def _plain_entry(
    optimizer: "FusedOptimizer",
    group: dict[str, Any],
    param: Tensor,
    entry: dict[str, Any],
    home: Home,
    device: torch.device | str | None,
) -> dict[str, Any]:
    schema = optimizer._schema.for_group(group)
    ours = _formats.keys_of(schema.buffers)
    exported = copy.deepcopy({key: value for key, value in entry.items() if key not in ours})
    if "step" in entry:
        exported["step"] = torch.tensor(float(entry["step"]), dtype=torch.float32, device="cpu")
    builder = Builder(param, entry, schema, lambda _: False, home)
    for name in _formats.buffers_in(entry, schema.buffers):
        [buffer] = builder.buffer(name, _formats.Encoding.PLAIN).values()
        exported[name] = buffer if device is None else buffer.to(device)
    return optimizer._as_torch_keeps_it(exported)
