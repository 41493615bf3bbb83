"""What a first call must give. From empty state, each optimizer's step has a closed form."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ._data import grads_of


def norm(tensors: list[Tensor]) -> float:
    norms = (torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in tensors)
    return math.hypot(*map(float, norms))


def clipped(params: list[Tensor], limit: float) -> Iterator[Tensor]:
    grads = grads_of(params)
    factor = min(1.0, limit / (norm(grads) + 1e-6))
    return (grad.float() * factor for grad in grads)


def adamw(params: list[Tensor], limit: float, lr: float, weight_decay: float) -> Iterator[Tensor]:
    for param, grad in zip(params, clipped(params, limit), strict=True):
        yield param - lr * (grad / (grad.abs() + 1e-8) + weight_decay * param)


def sgd(params: list[Tensor], lr: float, weight_decay: float) -> Iterator[Tensor]:
    for param, grad in zip(params, grads_of(params), strict=True):
        yield param - lr * (grad + weight_decay * param)


def lion(params: list[Tensor], lr: float, weight_decay: float) -> Iterator[Tensor]:
    for param, grad in zip(params, grads_of(params), strict=True):
        yield param - lr * (grad.float().sign() + weight_decay * param)


def lamb(params: list[Tensor], lr: float, weight_decay: float) -> Iterator[Tensor]:
    for param, grad in zip(params, clipped(params, 1.0), strict=True):
        change = grad / (grad.abs() + 1e-6) + weight_decay * param
        yield param - lr * norm([param]) / norm([change]) * change


def adafactor(params: list[Tensor], lr: float, weight_decay: float) -> Iterator[Tensor]:
    for param, grad in zip(params, clipped(params, math.inf), strict=True):
        variance = squares = grad.square()
        if grad.ndim > 1:
            rows, columns = (squares.mean(dim, keepdim=True) for dim in (-1, -2))
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=2**-23)
        update, root = grad / variance.sqrt().clamp(min=2**-23), math.sqrt(grad.numel())
        rate = lr * max(norm([param]) / root, 1e-3) / max(norm([update]) / root, 1)
        yield param.float() * (1 - lr * weight_decay) - rate * update


def prodigy(params: list[Tensor], d0: float, **_: float) -> Iterator[Tensor]:
    for param, grad in zip(params, grads_of(params), strict=True):
        yield param - d0 * 0.1 * grad / (math.sqrt(0.001) * grad.abs() + 1e-8)


def prodigy_plus(params: list[Tensor], d0: float) -> Iterator[Tensor]:
    for param, grad in zip(params, grads_of(params), strict=True):
        squares = 0.01 * grad.square()
        if grad.ndim > 1 and max(grad.shape) >= 32:
            down, across = sorted(sorted(range(grad.ndim), key=grad.size)[-2:])
            rows, columns = (squares.mean(dim, keepdim=True) for dim in (across, down))
            is_tall = grad.size(down) > grad.size(across)
            squares = rows if is_tall else rows / rows.mean(down, keepdim=True) * columns
        update = grad / (squares.sqrt() + 1e-8)
        yield param - d0 * update / max(norm([update]) / math.sqrt(grad.numel()), 1) ** 0.5


def came(params: list[Tensor], lr: float, weight_decay: float) -> Iterator[Tensor]:
    def factored(values: Tensor) -> Tensor:
        rows, columns = (values.mean(dim, keepdim=True) for dim in (-1, -2))
        return rows / rows.mean(-2, keepdim=True) * columns

    for param, grad in zip(params, grads_of(params), strict=True):
        squares = grad.square() + 1e-30
        update = grad / (factored(squares) if grad.ndim > 1 else squares).sqrt()
        update /= norm([update]) / math.sqrt(grad.numel())  # the first update is always clipped
        doubt = (1e-4 * factored((0.9 * update) ** 2 + 1e-16)).sqrt() if grad.ndim > 1 else 1
        yield param - lr * (0.1 * update / doubt + weight_decay * param)


def _orthogonalized(grad: Tensor, rounds: Sequence[Sequence[float]]) -> Tensor:
    is_tall = grad.shape[0] > grad.shape[1]
    x: Tensor = (grad.T if is_tall else grad) / grad.norm()
    for a, b, c in rounds:
        gram = x @ x.T
        x = a * x + (c * gram @ gram + b * gram) @ x
    return x.T if is_tall else x


def muon(params: list[Tensor], lr: float, weight_decay: float) -> Iterator[Tensor]:
    for param, grad in zip(params, grads_of(params), strict=True):
        gain = math.sqrt(max(1, grad.shape[0] / grad.shape[1]))
        change = gain * _orthogonalized(grad, [(3.4445, -4.775, 2.0315)] * 5)
        yield param - lr * (change + weight_decay * param)


def normuon(
    params: list[Tensor], rounds: Sequence[Sequence[float]], lr: float, weight_decay: float
) -> Iterator[Tensor]:
    """With cautious decay, and the gain "spectral_unclamped"."""
    for param, grad in zip(params, grads_of(params), strict=True):
        x = _orthogonalized(grad, rounds)
        change = x / x.norm(dim=1, keepdim=True) * x.norm() / math.sqrt(grad.shape[1])
        yield param - lr * (change + weight_decay * param * (change * param >= 0))


def error(results: list[Tensor], expected: list[Tensor]) -> float:
    """The largest difference, as a share of the largest value. NaN if there is a NaN."""
    pairs = zip(results, expected, strict=True)
    worst = torch.stack([(want - got.detach()).abs_().max() for got, want in pairs]).max()
    return float(worst / torch.stack([want.max() for want in expected]).max())
