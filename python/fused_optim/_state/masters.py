"""Reading and writing the float32 weights that a parameter and its master hold between them."""

import torch
from torch import Tensor

from .. import _C
from .._runtime.threads import thread_count
from .._tensors import layouts, shards
from . import formats


def read(param: Tensor, master: Tensor | None) -> Tensor:
    """A new tensor with the weights that the next step starts from."""
    local = shards.local_part(param)
    plain = _plain_copy(local, param)
    if master is not None:
        dtype = formats.dtype_of(formats.MASTERS[param.dtype], param)
        stored = layouts.conform(shards.own_part(master, param), plain, dtype)
        _C.decode_weights(plain, layouts.conform(local, plain, param.dtype), stored, thread_count())
    return shards.spread_like(param, plain.to(local.device))


def write(param: Tensor, master: Tensor | None, value: Tensor) -> None:
    """Stores `value` as a step would. Without a master it is rounded to nearest."""
    weights = shards.own_part(value, param).detach()
    if master is not None:
        plain = _plain_copy(weights, param)
        weights, stored = (torch.empty_like(plain, dtype=each.dtype) for each in (param, master))
        _C.encode_weights(plain, weights, stored, thread_count())
        shards.local_part(master).copy_(stored)
    shards.part_to_write(param).data.copy_(weights)
    torch.autograd.graph.increment_version(param)


def _plain_copy(values: Tensor, param: Tensor) -> Tensor:
    local = shards.local_part(param).detach()
    dtype, device = formats.plain_dtype(param), layouts.kernel_device(local)
    return torch.empty_like(local, dtype=dtype, device=device).copy_(values.detach().resolve_neg())
