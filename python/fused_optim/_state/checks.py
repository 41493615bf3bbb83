"""Whether a parameter's state, once moved and converted, can serve it."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._tensors import layouts, shards
from . import formats, geometry, sides


def check_entry(
    entry: object,
    param: Tensor,
    schema: _C.Schema,
    precision: _C.GroupPrecision,
    needs_count: bool,
    what: str,
) -> None:
    """Raises unless a Builder can make the parameter's state from the entry."""
    if not isinstance(entry, Mapping):
        raise TypeError(f"the state of {what} must be a dict, not {type(entry).__name__}")
    if not entry:
        return
    formats.check_versions(entry, schema.buffers, what)
    for name in schema.buffers:
        if name not in schema.side_spaces:
            _check_buffer(entry, name, param, what)
        elif entry.get(name) is not None:
            _check_side(
                entry[name], schema.side_spaces[name], param, precision, f"{name!r} of {what}"
            )
    for array in (*formats.MASTERS.values(), _C.RANDOM_ID, _C.AVERAGE, _C.AVERAGE_COUNT):
        if array.key in entry:
            _check_array(entry, array, param, what)
    if entry.get("step") is not None:
        check_step(entry["step"], f"'step' of {what}")
    required = schema.required_buffers(formats.ndim_of(param, precision))
    _check_whole(entry, required, needs_count, what)


def check_count(step: Tensor | float, what: str) -> None:
    """Checks a count's value, which waits for the GPU if the count is there."""
    count = float(shards.local_part(step))
    if not (0 <= count < 2**63 and count.is_integer()):
        raise ValueError(f"'step' of {what} is {count}; expected a whole number from 0")


def has_started(buffer: Tensor) -> bool:
    return bool(shards.local_part(buffer).any())


def _check_whole(
    entry: Mapping[str, Any], required: tuple[str, ...], needs_count: bool, what: str
) -> None:
    buffers = {name: formats.stored(entry, name) for name in required}
    present = [buffer for buffer in buffers.values() if buffer is not None]
    missing = [name for name, buffer in buffers.items() if buffer is None]
    step = entry.get("step")
    if missing and (present or (step is not None and float(step) != 0)):
        raise ValueError(f"the state of {what} has {list(entry)} but lacks {missing}")
    # A mean without its count cannot be corrected for bias.
    if needs_count and step is None and any(map(has_started, present)):
        raise ValueError(f"the state of {what} has moments but no 'step'")


def _check_buffer(entry: Mapping[str, Any], name: str, param: Tensor, what: str) -> None:
    encodings = formats.encodings_in(entry, name)
    if len(encodings) > 1:
        raise ValueError(
            f"the state of {what} has {name!r} in two formats; delete one: {list(entry)}"
        )
    if not encodings:
        return
    values = encodings[0][0]
    if values.dtype and param.is_complex():
        raise TypeError(f"{values.key!r} of {what} is real, but the parameter has {param.dtype}")
    for array in encodings[0]:
        _check_array(entry, array, param, what)
        if array.extent == _C.Extent.EACH_BLOCK:
            _check_blocks(entry, array, entry[values.key], param, what)


def _check_side(
    value: Any, space: _C.Space, param: Tensor, precision: _C.GroupPrecision, what: str
) -> None:
    outline = sides.outline(space, param, precision, shards.local_part(param).stride())
    check_like_param(value, outline, what, f"a parameter of shape {tuple(param.shape)} needs")
    check_dtype(value, formats.plain_dtype(param), what)


def check_like_param(value: Any, param: Tensor, what: str, but: str = "the parameter has") -> None:
    """Raises unless `value` has the parameter's shape, and is whole or is spread as that is."""
    layouts.check_readable(shards.local_part(value), what, anywhere=True)
    pairs = [(value, param)]
    if shards.is_sharded(value):
        pairs.append((shards.local_part(value), shards.local_part(param)))
    for given, expected in pairs:
        if given.shape != expected.shape:
            raise ValueError(
                f"{what} has shape {tuple(given.shape)}, but {but} {tuple(expected.shape)}"
            )


def _check_array(entry: Mapping[str, Any], array: _C.StateArray, param: Tensor, of: str) -> None:
    value: Any = entry.get(array.key)
    what = f"{array.key!r} of {of}"
    if array.extent == _C.Extent.EACH_ELEMENT:
        check_like_param(value, param, what)
    else:
        layouts.check_readable(shards.local_part(value), what, anywhere=True)
    check_dtype(value, formats.dtype_of(array, param), what)
    if array.extent == _C.Extent.ONE and value.numel() != 1:
        raise ValueError(f"{what} has {value.numel()} elements; expected 1")


def _check_blocks(
    entry: Mapping[str, Any], array: _C.StateArray, codes: Tensor, param: Tensor, of: str
) -> None:
    given, what = entry[array.key], f"{array.key!r} of {of}"
    coded = geometry.coded_tensor(param, codes)
    if not geometry.has_whole_blocks(coded, array.blocks):
        raise ValueError(f"{what} cannot be in blocks with the parameter's shape and placements")
    shape = geometry.shape_by_blocks(coded, array)
    if given.numel() != math.prod(shape):
        raise ValueError(f"{what} has {given.numel()} elements; expected {math.prod(shape)}")
    if shards.is_sharded(given):
        local, own = shards.local_part(given).shape, geometry.own_shape(coded, shape)
        if (given.shape, local) != (shape, own):
            raise ValueError(
                f"{what} is a DTensor of shape {tuple(given.shape)}, of which this rank has "
                f"{tuple(local)}; expected {shape} and {own}. Give a checkpoint of unsharded "
                "state, whole, to each rank's load_state_dict"
            )
    elif given is codes and given.shape != shape:
        raise ValueError(
            f"{what} has shape {tuple(given.shape)}, but a parameter of shape "
            f"{tuple(param.shape)} needs {shape}"
        )


def check_dtype(value: Tensor, dtype: torch.dtype, what: str) -> None:
    """Floats of another width can be cast. Codes that were cast have lost their meaning.

    But int16 travels between ranks as float32, which holds the same values.
    """
    both_real = value.is_floating_point() and dtype.is_floating_point
    both_complex = value.is_complex() and dtype.is_complex
    is_widened = (value.dtype, dtype) == (torch.float32, torch.int16)
    if not (value.dtype == dtype or both_real or both_complex or is_widened):
        raise TypeError(f"{what} has dtype {value.dtype}; expected {dtype}")


def check_step(value: Any, what: str) -> None:
    """Checks a count's type and size. Unlike check_count, it never waits for the GPU."""
    if not isinstance(value, numbers.Real):
        value = shards.local_part(value)
        layouts.check_readable(value, what, anywhere=True)
        if value.numel() != 1 or value.is_complex():
            raise ValueError(f"{what} must be one real number, not {value!r}")
