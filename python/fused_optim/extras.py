"""Four published optimizers, each written with `@rule`. They also take FusedAdam's keywords."""

import math
from typing import Any

import torch
from torch import Tensor

from ._optimizers.rule import State, like_adam, rule

__all__ = ["AdEMAMix", "CautiousAdamW", "NovoGrad", "StableAdamW"]

_MOMENTS = {"exp_avg": State(), "exp_avg_sq": State(nonnegative=True)}


def _finite(param: Tensor) -> Tensor:
    """The weights to decay. An infinite weight, as in a mask, stays as it is."""
    return torch.where(param.isinf(), 0.0, param)


@like_adam
@rule(state=_MOMENTS)
def CautiousAdamW(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *, step: int,
    lr: float = 1e-3, betas: Any = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 1e-2,
) -> tuple[Tensor, ...]:  # fmt: skip
    """AdamW that moves only where the gradient agrees with its mean (Liang et al., 2024).

    It is timm's AdamWLegacy with caution=True.

    Args:
        lr, betas, eps, weight_decay: as in AdamW.
    """
    exp_avg = betas[0] * exp_avg + (1 - betas[0]) * grad
    exp_avg_sq = betas[1] * exp_avg_sq + (1 - betas[1]) * grad * grad
    agrees = (exp_avg * grad > 0).to(grad.dtype)
    rate = lr / (1 - betas[0] ** step) / agrees.mean().clamp(min=1e-3)
    root = exp_avg_sq.sqrt() * (1 - betas[1] ** step) ** -0.5 + eps
    return (
        param - (rate * agrees * (exp_avg / root) + lr * weight_decay * _finite(param)),
        exp_avg,
        exp_avg_sq,
    )


@like_adam
@rule(state=_MOMENTS)
def StableAdamW(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *, step: int,
    lr: float = 1e-3, betas: Any = (0.9, 0.99), eps: float = 1e-6, weight_decay: float = 1e-2,
) -> tuple[Tensor, ...]:  # fmt: skip
    """AdamW that slows a tensor down while its gradient is unusually large (Wortsman et al., 2023).

    It is optimi's StableAdamW, and like that keeps moments that are already corrected for bias.

    Args:
        lr, betas, eps, weight_decay: as in AdamW.
    """
    shares = [(1 - beta) / (1 - beta**step) for beta in betas]
    exp_avg = (1 - shares[0]) * exp_avg + shares[0] * grad
    exp_avg_sq = (1 - shares[1]) * exp_avg_sq + shares[1] * grad * grad
    surprise = (grad * grad / exp_avg_sq.clamp(min=eps**2)).mean().sqrt()
    change = exp_avg / (exp_avg_sq.sqrt() + eps) + weight_decay * _finite(param)
    return param - lr / surprise.clamp(min=1) * change, exp_avg, exp_avg_sq


@like_adam
@rule(state={**_MOMENTS, "exp_avg_slow": State(exact=True)})
def AdEMAMix(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, exp_avg_slow: Tensor, *,
    step: int, lr: float = 1e-3, betas: Any = (0.9, 0.999, 0.9999), alpha: float = 5.0,
    t_alpha: int = 1, t_beta3: int = 1, eps: float = 1e-8, weight_decay: float = 1e-2,
) -> tuple[Tensor, ...]:  # fmt: skip
    """AdamW with a second, slow mean of the gradients (Pagliardini, Ablin and Grangier, 2024).

    It is the AdEMAMix of bitsandbytes, which transformers uses. The slow mean stays float32.

    Args:
        betas: the decays of the fast mean, of the squares, and of the slow mean.
        alpha: the weight of the slow mean.
        t_alpha: the steps over which that weight grows from zero.
        t_beta3: the steps over which the slow mean's half-life grows from that of the fast mean.
        lr, eps, weight_decay: as in AdamW.
    """
    slow_beta = betas[2]
    if step < t_beta3:
        grown = step / t_beta3
        slow_beta = math.exp(1 / ((1 - grown) / math.log(betas[0]) + grown / math.log(betas[2])))
    exp_avg = betas[0] * exp_avg + (1 - betas[0]) * grad
    exp_avg_sq = betas[1] * exp_avg_sq + (1 - betas[1]) * grad * grad
    exp_avg_slow = exp_avg_slow + (1 - slow_beta) * (grad - exp_avg_slow)
    weight = alpha * step / t_alpha if step < t_alpha else alpha
    mean = exp_avg * (1 / (1 - betas[0] ** step)) + weight * exp_avg_slow
    root = exp_avg_sq.sqrt() * (1 - betas[1] ** step) ** -0.5 + eps
    return (
        param - lr * (mean / root + weight_decay * _finite(param)),
        exp_avg,
        exp_avg_sq,
        exp_avg_slow,
    )


@like_adam
@rule(state={"exp_avg": State(), "exp_avg_sq": State(shape="scalar")})
def NovoGrad(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *, lr: float = 1e-3,
    betas: Any = (0.95, 0.98), eps: float = 1e-8, weight_decay: float = 0.0,
    grad_averaging: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Momentum over gradients divided by their tensor's usual norm (Ginsburg et al., 2019).

    It is timm's NvNovoGrad.

    Args:
        lr: the learning rate.
        betas: the decays of the momentum and of the squared norm.
        eps: added to the norm.
        weight_decay: added to the gradient once that has been divided.
        grad_averaging: multiply each new term of the momentum by 1 - betas[0].
    """
    square = grad.norm() ** 2
    exp_avg_sq = torch.where(exp_avg_sq == 0, square, exp_avg_sq.lerp(square, 1 - betas[1]))
    term = grad * (1 / (exp_avg_sq.sqrt() + eps)) + weight_decay * _finite(param)
    exp_avg = betas[0] * exp_avg + (1 - betas[0] if grad_averaging else 1) * term
    return param - lr * exp_avg, exp_avg, exp_avg_sq
