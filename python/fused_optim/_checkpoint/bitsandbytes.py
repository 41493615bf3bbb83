"""The state of bitsandbytes' Adam, AdamW and Lion, in 32 bits or 8."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._tensors import layouts
from .deferred import Deferred

# Its newer releases put the arrays into a dict under this key.
_WRAPPER = "__bnb_optimizer_quant_state__"
# How many consecutive codes share a scale: in its newer releases, and in its older ones.
_BLOCK_SIZES = (256, 2048)


def convert(
    entry: dict[str, Any], param: Tensor, group: Mapping[str, Any], schema: _C.Schema, what: str
) -> None:
    """Gives a bitsandbytes entry our keys, or raises. 8-bit arrays are decoded when loaded."""
    if _WRAPPER not in entry and ("state1" not in entry or "state1" in schema.buffers):
        return
    entry.update(entry.pop(_WRAPPER, {}))
    names = _buffers_of(entry, group)
    if not names or names != schema.required_buffers(2) or not schema.is_elementwise:
        source = {1: "Lion", 2: "AdamW"}.get(len(names))
        remedy = (
            f"load it into Fused{source}" if source else "only its AdamW and Lion can be loaded"
        )
        raise ValueError(
            f"the state of {what} is from bitsandbytes' {source or 'optimizers'}: {remedy}"
        )
    for number, name in enumerate(names, start=1):
        values, table, scales = (
            entry.pop(f"{k}{number}", None) for k in ("state", "qmap", "absmax")
        )
        values = _in_order(values, param) if torch.is_tensor(values) else values
        is_coded = torch.is_tensor(values) and values.dtype == torch.uint8
        entry[name] = (
            _deferred(values, table, scales, f"{name!r} of {what}") if is_coded else values
        )


def _in_order(values: Tensor, param: Tensor) -> Tensor:
    """The state has the parameter's first strides, but its GPU kernels write it as if row-major.

    Its CPU code follows the strides. A tensor on the CPU may have been moved there by
    `map_location`, so then the parameter's device has to tell which of the two wrote it.
    """
    if values.is_cpu and param.is_cpu:
        return values
    return values.as_strided(
        values.shape, layouts.strides_in_order(values.shape, range(values.ndim))
    )


def _buffers_of(entry: Mapping[str, Any], group: Mapping[str, Any]) -> tuple[str, ...]:
    """All its optimizers save the same keys. They differ in what they put into `betas`."""
    betas = group.get("betas", ())
    if len(betas) != 2 or "unorm_vec" in entry:  # AdEMAMix, LAMB or LARS
        return ()
    if "state2" in entry:
        return "exp_avg", "exp_avg_sq"
    return ("exp_avg",) if betas[1] >= 0.5 and not group.get("eps") else ()


def _deferred(codes: Tensor, table: Any, scales: Any, what: str) -> Deferred:
    has_both = torch.is_tensor(table) and table.shape == (256,) and torch.is_tensor(scales)
    fitting = [n for n in _BLOCK_SIZES if has_both and scales.shape == (-(-codes.numel() // n),)]
    if not fitting:
        raise ValueError(
            f"{what} is bitsandbytes' 8-bit state, but its codes lack a table of 256 "
            "values and a scale for each block"
        )
    decode = functools.partial(_decode, codes, table, scales, fitting[0])
    return Deferred(codes.shape, torch.float32, decode)


def _decode(codes: Tensor, table: Tensor, scales: Tensor, block: int) -> Tensor:
    padded = torch.nn.functional.pad(codes.flatten(), (0, -codes.numel() % block))
    values = table.to(codes.device, torch.float32).index_select(0, padded.int()).view(-1, block)
    return values.mul_(scales.to(values)[:, None]).flatten()[: codes.numel()].view(codes.shape)
