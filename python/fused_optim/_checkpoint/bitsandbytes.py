"""The state of bitsandbytes' optimizers, in 32 bits or 8."""

import functools
from collections.abc import Mapping, Sequence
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
            f"load it into Fused{source}"
            if source
            else "only its AdamW and Lion can be loaded so. Make theirs, and call convert() on it"
        )
        raise ValueError(
            f"the state of {what} is from bitsandbytes' {source or 'optimizers'}: {remedy}"
        )
    rename(entry, param, names, what)


def rename(
    entry: dict[str, Any], param: Tensor, names: Sequence[str | tuple[str, ...]], what: str
) -> None:
    """`names` are ours for its "state1" and "state2". A tuple stands for a stack of arrays."""
    entry.update(entry.pop(_WRAPPER, {}))
    if [key in entry for key in ("state1", "state2")] != [True, len(names) == 2]:
        return
    for number, own in enumerate(names, start=1):
        values, table, scales = (
            entry.pop(f"{k}{number}", None) for k in ("state", "qmap", "absmax")
        )
        if isinstance(own, str):
            entry[own] = _array(values, table, scales, param, f"{own!r} of {what}")
        for at, name in enumerate(() if isinstance(own, str) else own):
            part = None if scales is None else scales[at]
            entry[name] = _array(values[at], table, part, param, f"{name!r} of {what}")


def _array(values: Any, table: Any, scales: Any, param: Tensor, what: str) -> Any:
    if not torch.is_tensor(values):
        return values
    values = _in_order(values, param)
    return _deferred(values, table, scales, what) if values.dtype == torch.uint8 else values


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
