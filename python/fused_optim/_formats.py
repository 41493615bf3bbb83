"""The formats of state, and their keys. docs/checkpoints.md specifies them.

csrc/planner/state_arrays.cpp recognises state that is ready, by the same rules and keys.
"""

import enum
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _C, _shards
from ._precision import Precision

RANDOM_ID = "random_id_philoxv1"
# By the parameter's dtype: the key of its master, and that tensor's dtype.
MASTERS = {
    torch.bfloat16: ("master_low16v1", torch.int16),
    torch.float16: ("master_fp32v1", torch.float32),
}


class Encoding(enum.Enum):
    """How a buffer is stored. The values are what its keys add to the buffer's name."""

    PLAIN = ("",)
    BFLOAT16 = ("_bf16v1",)
    BLOCKS = ("_q8v1", "_q8v1_scales")

    def keys(self, name: str) -> list[str]:
        return [name + suffix for suffix in self.value]

    def dtype(self, param: Tensor) -> torch.dtype:
        """Of the tensor that has the parameter's shape."""
        narrow = {Encoding.BFLOAT16: torch.bfloat16, Encoding.BLOCKS: torch.uint8}
        return narrow.get(self) or torch.promote_types(param.dtype, torch.float32)


class Format(NamedTuple):
    encoding: Encoding
    has_master: bool
    stochastic: bool

    def is_random(self, buffers: int) -> bool:
        return self.stochastic or (buffers > 0 and self.encoding is not Encoding.PLAIN)


PLAIN = Format(Encoding.PLAIN, has_master=False, stochastic=False)


def format_for(param: Tensor, precision: Precision, what: str) -> Format:
    if param.is_complex() or param.dtype == torch.float64:
        return PLAIN
    if precision.stochastic and param.dtype == torch.float16:
        raise ValueError(
            f"{what} is float16, but stochastic_rounding is for bfloat16: use master_weights=True"
        )
    if precision.state_dtype == torch.int8 and _shards.is_sharded(param):
        raise NotImplementedError(
            f"{what} is a DTensor, and state_dtype=torch.int8 cannot be resharded: "
            "use torch.bfloat16"
        )
    narrow = param.dtype in MASTERS
    return Format(
        _encoding_for(param, precision.state_dtype),
        has_master=narrow and bool(precision.master),
        stochastic=narrow and precision.stochastic,
    )


def _encoding_for(param: Tensor, state_dtype: torch.dtype) -> Encoding:
    if state_dtype == torch.bfloat16:
        return Encoding.BFLOAT16
    if state_dtype != torch.int8 or param.numel() < _C.MIN_QUANTIZED_SIZE:
        return Encoding.PLAIN
    # Blocks follow memory, and only row-major order survives every way of saving a tensor.
    row_major = param.is_contiguous() or torch.empty_like(param, device="meta").is_contiguous()
    return Encoding.BLOCKS if row_major else Encoding.BFLOAT16


def count_of_scales(param: Tensor) -> int:
    return -(-param.numel() // _C.SCALE_BLOCK)


def entry_bytes(param: Tensor, format: Format, buffers: int) -> int:
    """Of all that this process holds as the parameter's state."""
    elements: int = _shards.local_part(param).numel()
    buffer = elements * format.encoding.dtype(param).itemsize
    if format.encoding is Encoding.BLOCKS:
        buffer += count_of_scales(param) * torch.int16.itemsize
    master = elements * MASTERS[param.dtype][1].itemsize if format.has_master else 0
    counters = 2 if format.is_random(buffers) else 1
    return buffers * buffer + master + counters * torch.float32.itemsize


def bytes_per_element(param: Tensor, precision: Precision, buffers: int) -> float:
    """Of the state of a large, row-major parameter of this one's dtype."""
    large = torch.empty(1 << 20, dtype=param.dtype, device="meta")
    return entry_bytes(large, format_for(large, precision, "a parameter"), buffers) / large.numel()


def encodings_in(entry: Mapping[str, Any], name: str) -> list[Encoding]:
    """One at most, once `without_replaced` has seen the entry."""
    return [e for e in Encoding if any(entry.get(key) is not None for key in e.keys(name))]


def without_replaced(entry: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Leaves out each encoded buffer that a trainer has replaced, by writing its plain key."""
    replaced = {
        key
        for name in names
        if entry.get(name) is not None
        for encoding in (Encoding.BFLOAT16, Encoding.BLOCKS)
        for key in encoding.keys(name)
    }
    if replaced.isdisjoint(entry):
        return entry
    return {key: value for key, value in entry.items() if key not in replaced}


def stored(entry: Mapping[str, Any], name: str) -> Tensor | None:
    """The buffer's tensor of the parameter's shape, however it is encoded."""
    encodings = encodings_in(entry, name)
    return entry[encodings[0].keys(name)[0]] if encodings else None


def buffers_in(entry: Mapping[str, Any], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if encodings_in(entry, name))


def keys_of(names: tuple[str, ...]) -> set[str]:
    """Every key that state with these buffers may use."""
    buffers = (key for name in names for encoding in Encoding for key in encoding.keys(name))
    return {"step", RANDOM_ID, *(key for key, _ in MASTERS.values()), *buffers}


def check_names(names: tuple[str, ...]) -> None:
    """Whether buffers may be called so."""
    for index, name in enumerate(names):
        if name in keys_of(names[:index] + names[index + 1 :]) or re.search(
            r"_[a-z0-9]+v\d+$", name
        ):
            raise ValueError(f"a state cannot be named {name!r}: that key has another use")


def check_versions(entry: Mapping[str, Any], names: tuple[str, ...], what: str) -> None:
    for key in entry.keys() - keys_of(names):
        stems = "|".join([*map(re.escape, names), "master", "random_id"])
        if match := re.fullmatch(rf"(?:{stems})_([a-z0-9]+v\d+)(?:_\w+)?", str(key)):
            raise ValueError(
                f"the state of {what} has {key!r}, but this release does not know format "
                f"{match[1]}: upgrade fused-optim"
            )
