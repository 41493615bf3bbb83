"""DTensors, and this rank's part of them."""

import sys
from typing import Any

from torch import Tensor


def sharded_type() -> type | None:
    """DTensor, which is slow to import, if it is in use."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, sharded_type() or ())


def spec_of(tensor: Tensor) -> Any:
    """A DTensor's mesh and placements; None for any other tensor."""
    return getattr(tensor, "_spec", None)


def local_part(tensor: Any) -> Any:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def with_local_part(tensor: Any, local: Tensor) -> Tensor:
    """`local` in the place of a new tensor, or of its shard."""
    if is_sharded(tensor):
        tensor._local_tensor, local = local, tensor
    return local
