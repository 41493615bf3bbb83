"""What one parameter's state must be: checking it, making it, and bringing it into that form."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _tensors

Entry = dict[str, Any]


def buffer_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def new_buffer(param: Tensor) -> Tensor:
    """Zeros in the parameter's layout; sharded as it is."""
    return torch.zeros_like(param.detach(), dtype=buffer_dtype(param))


def new_step(param: Tensor, count: Tensor | float = 0.0) -> Tensor:
    step = torch.empty((), dtype=torch.float32, device=_tensors.local_part(param).device)
    if isinstance(count, Tensor):
        return step.copy_(_tensors.local_part(count).detach().reshape(()))
    return step.fill_(count)


def copy_of_buffer(value: Tensor, param: Tensor) -> Tensor:
    buffer = new_buffer(param)
    _tensors.local_part(buffer).copy_(_tensors.local_part(value).detach())
    return buffer


def is_ready_step(value: object, param: Tensor) -> bool:
    return (
        type(value) is Tensor
        and (value.dtype, value.device) == (torch.float32, _tensors.local_part(param).device)
        and value.numel() == 1
    )


def check_entry(
    entry: object, param: Tensor, buffers: tuple[str, ...], required: tuple[str, ...], what: str
) -> None:
    """Raises unless the entry's step and buffers, once cast and moved, can serve `param`."""
    if not isinstance(entry, Mapping):
        raise TypeError(f"the state of {what} must be a dict, not {type(entry).__name__}")
    present = [key for key in buffers if entry.get(key) is not None]
    for key in present:
        _check_buffer(entry[key], param, f"{key!r} of {what}")
    step = entry.get("step")
    if step is not None:
        _check_step(step, f"'step' of {what}")

    missing = [key for key in required if key not in present]
    if missing and (present or (step is not None and float(step) != 0)):
        raise ValueError(f"the state of {what} has {list(entry)} but lacks {missing}")
    # A mean without its count cannot be corrected for bias.
    if step is None and not missing and any(has_started(entry[key]) for key in required):
        raise ValueError(f"the state of {what} has moments but no 'step'")


def has_started(buffer: Tensor) -> bool:
    return bool(_tensors.local_part(buffer).any())


def _check_buffer(value: Any, param: Tensor, what: str) -> None:
    local, local_param = _tensors.local_part(value), _tensors.local_part(param)
    _tensors.check_readable(local, what)
    _tensors.check_floating(local, what)
    if value.is_complex() != param.is_complex():
        raise TypeError(f"{what} has dtype {value.dtype}, but the parameter has {param.dtype}")
    for given, expected in ((value.shape, param.shape), (local.shape, local_param.shape)):
        if given != expected:
            raise ValueError(
                f"{what} has shape {tuple(given)}, but the parameter has {tuple(expected)}"
            )


def _check_step(value: Any, what: str) -> None:
    if not isinstance(value, numbers.Real):
        value = _tensors.local_part(value)
        _tensors.check_readable(value, what)
        if value.numel() != 1 or value.is_complex():
            raise ValueError(f"{what} must be one real number, not {value!r}")


def check_count(step: Tensor | float, what: str) -> None:
    """Waits for the GPU if the count is there."""
    count = float(_tensors.local_part(step))
    if not (count >= 0 and count.is_integer()):
        raise ValueError(f"'step' of {what} is {count}; expected a whole number from 0")
