"""Whether a parameter's state, once moved and converted, can serve it."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _C, _formats, _shards, _tensors
from ._formats import Encoding


def check_entry(
    entry: object, param: Tensor, schema: _C.Schema, needs_count: bool, what: str
) -> None:
    if not isinstance(entry, Mapping):
        raise TypeError(f"the state of {what} must be a dict, not {type(entry).__name__}")
    if not entry:
        return
    _formats.check_versions(entry, schema.buffers, what)
    for name in schema.buffers:
        _check_buffer(entry, name, param, what)
    for key, dtype in _formats.MASTERS.values():
        if key in entry:
            _check_like(entry[key], param, dtype, f"{key!r} of {what}")
    if _formats.RANDOM_ID in entry:
        _check_flat(entry[_formats.RANDOM_ID], 1, torch.int32, f"{_formats.RANDOM_ID!r} of {what}")
    if entry.get("step") is not None:
        check_step(entry["step"], f"'step' of {what}")
    _check_whole(entry, schema.required_buffers, needs_count, what)


def check_count(step: Tensor | float, what: str) -> None:
    """Waits for the GPU if the count is there."""
    count = float(_shards.local_part(step))
    if not (0 <= count < 2**63 and count.is_integer()):
        raise ValueError(f"'step' of {what} is {count}; expected a whole number from 0")


def has_started(buffer: Tensor) -> bool:
    return bool(_shards.local_part(buffer).any())


def _check_whole(
    entry: Mapping[str, Any], required: tuple[str, ...], needs_count: bool, what: str
) -> None:
    buffers = {name: _formats.stored(entry, name) for name in required}
    present = [buffer for buffer in buffers.values() if buffer is not None]
    missing = [name for name, buffer in buffers.items() if buffer is None]
    step = entry.get("step")
    if missing and (present or (step is not None and float(step) != 0)):
        raise ValueError(f"the state of {what} has {list(entry)} but lacks {missing}")
    # A mean without its count cannot be corrected for bias.
    if needs_count and step is None and any(map(has_started, present)):
        raise ValueError(f"the state of {what} has moments but no 'step'")


def _check_buffer(entry: Mapping[str, Any], name: str, param: Tensor, what: str) -> None:
    encodings = _formats.encodings_in(entry, name)
    if len(encodings) > 1:
        raise ValueError(
            f"the state of {what} has {name!r} in two formats; delete one: {list(entry)}"
        )
    for encoding in encodings:
        key, *others = encoding.keys(name)
        if encoding is not Encoding.PLAIN and param.is_complex():
            raise TypeError(f"{key!r} of {what} is real, but the parameter has {param.dtype}")
        _check_like(entry.get(key), param, encoding.dtype(param), f"{key!r} of {what}")
        for key in others:
            scales = _formats.count_of_scales(param)
            _check_flat(entry.get(key), scales, torch.int16, f"{key!r} of {what}")


def _check_like(value: Any, param: Tensor, dtype: torch.dtype, what: str) -> None:
    local, local_param = _shards.local_part(value), _shards.local_part(param)
    _tensors.check_readable(local, what, anywhere=True)
    _check_dtype(value, dtype, what)
    for given, expected in ((value.shape, param.shape), (local.shape, local_param.shape)):
        if given != expected:
            raise ValueError(
                f"{what} has shape {tuple(given)}, but the parameter has {tuple(expected)}"
            )


def _check_flat(value: Any, size: int, dtype: torch.dtype, what: str) -> None:
    _tensors.check_readable(value, what, anywhere=True)
    _check_dtype(value, dtype, what)
    if value.numel() != size:
        raise ValueError(f"{what} has {value.numel()} elements; expected {size}")


def _check_dtype(value: Tensor, dtype: torch.dtype, what: str) -> None:
    """Floats of another width can be cast. Codes that were cast have lost their meaning."""
    both_real = value.is_floating_point() and dtype.is_floating_point
    if not (value.dtype == dtype or both_real or (value.is_complex() and dtype.is_complex)):
        raise TypeError(f"{what} has dtype {value.dtype}; expected {dtype}")


def check_step(value: Any, what: str) -> None:
    if not isinstance(value, numbers.Real):
        value = _shards.local_part(value)
        _tensors.check_readable(value, what, anywhere=True)
        if value.numel() != 1 or value.is_complex():
            raise ValueError(f"{what} must be one real number, not {value!r}")
