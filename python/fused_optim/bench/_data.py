"""Parameters and gradients that every contender starts from."""

import math

import torch
from torch import Tensor

from ._workloads import Shapes

_POOL = 1 << 23


class Data:
    """Random values, because hardware moves zeros faster. `reset` brings the same ones back."""

    def __init__(
        self, shapes: Shapes, dtype: torch.dtype, device: torch.device, grad_offset: int
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)
        self._pool = torch.randn(_POOL, generator=generator, device=device).mul_(0.02).to(dtype)
        self.params: list[Tensor] = []
        for shape in shapes:
            param = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
            memory = torch.empty(grad_offset + math.prod(shape), dtype=dtype, device=device)
            param.grad = memory[grad_offset:].view(shape)
            self.params.append(param)

    def reset(self) -> None:
        start = 0
        for tensor in (*self.params, *grads_of(self.params)):
            for piece in tensor.detach().view(-1).split(_POOL // 2):
                piece.copy_(self._pool[start : start + len(piece)])
                start = (start + 100_003) % (_POOL // 2)


def grads_of(params: list[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def as_dtensors(params: list[Tensor]) -> list[Tensor]:
    """The same memory, and that of the gradients, as FSDP2 would hold it on a single rank."""
    from torch._C._distributed_c10d import HashStore
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(store=HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(params[0].device.type, (1,))
    shards: list[Tensor] = []
    for param, grad in zip(params, grads_of(params), strict=True):
        shards.append(torch.nn.Parameter(DTensor.from_local(param.detach(), mesh, [Shard(0)])))
        shards[-1].grad = DTensor.from_local(grad, mesh, [Shard(0)])
    return shards
