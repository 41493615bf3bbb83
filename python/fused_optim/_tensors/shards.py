"""DTensors, and this rank's part of them."""

import sys
from typing import Any

from torch import Tensor

from .._runtime.torch_internals import LOCAL_TENSOR, SPEC


def sharded_type() -> type | None:
    """DTensor, which is slow to import, if it is in use."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, sharded_type() or ())


def spec_of(tensor: Tensor) -> Any:
    """A DTensor's mesh and placements; None for any other tensor."""
    return getattr(tensor, SPEC, None)


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor. Anything else is returned as it is."""
    return getattr(tensor, LOCAL_TENSOR) if is_sharded(tensor) else tensor


def with_local_part(tensor: Tensor, local: Tensor) -> Tensor:
    """`local` in the place of a new tensor, or of its shard."""
    if not is_sharded(tensor):
        return local
    setattr(tensor, LOCAL_TENSOR, local)
    return tensor
