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
