"""Arrays of a checkpoint that are checked first, and read only when their turn comes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Deferred(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]


def with_stand_ins(entry: Mapping[str, Any]) -> dict[str, Any]:
    """For checks: each deferred array becomes a tensor of its shape that takes no memory."""
    return {key: _stand_in(v) if isinstance(v, Deferred) else v for key, v in entry.items()}


def resolved(value: Any) -> Any:
    return value.read() if isinstance(value, Deferred) else value


def _stand_in(array: Deferred) -> Tensor:
    return torch.ones((), dtype=array.dtype, device="cpu").expand(array.shape)
