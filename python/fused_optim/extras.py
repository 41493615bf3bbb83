"""Published optimizers, each written with `@rule`. They also take FusedAdam's keywords."""

import math
from typing import Any

import torch
from torch import Tensor

from ._optimizers import published
from ._optimizers.rule import like_adam, rule, sum_over_parameters
from ._optimizers.rule_states import State

__all__ = [
    "CAME",
    "AdEMAMix",
    "AdamWScheduleFree",
    "CautiousAdamW",
    "NovoGrad",
    "Prodigy",
    "StableAdamW",
]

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


@published.following(published.ProdigySpec)
@rule(
    state={
        **_MOMENTS,
        "s": State(),
        "p0": State(init="param"),
        **dict.fromkeys(["d", "d_max", "d_hat"], State(shape="shared", init="d0")),
        **dict.fromkeys(["d_numerator", "d_denom", "k"], State(shape="shared")),
    }
)
def Prodigy(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, s: Tensor, p0: Tensor,
    d: Tensor, d_max: Tensor, d_hat: Tensor, d_numerator: Tensor, d_denom: Tensor, k: Tensor, *,
    lr: float = 1.0, betas: Any = (0.9, 0.999), beta3: float | None = None, eps: float = 1e-8,
    weight_decay: float = 0.0, decouple: bool = True, use_bias_correction: bool = False,
    safeguard_warmup: bool = False, d0: float = 1e-6, d_coef: float = 1.0,
    growth_rate: float = math.inf, fsdp_in_use: bool = False, slice_p: int = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    """AdamW that estimates its own rate, `d` (Mishchenko and Defazio, 2024).

    It is prodigyopt's Prodigy, and loads that class's checkpoints. Each group shows `d`.

    Args:
        lr: a factor of `d`, for a schedule. Leave it at 1.
        betas, eps, weight_decay: as in AdamW.
        beta3: the decay of the sums that estimate `d`. None is the root of betas[1].
        decouple: decay the weights as AdamW does, and not as Adam does.
        use_bias_correction: correct the moments for bias, as Adam does.
        safeguard_warmup: keep a small `lr` during warm-up from inflating the estimate.
        d0: the first value of `d`.
        d_coef: a factor of the estimate. It is the option to tune.
        growth_rate: the most that `d` is multiplied by in one step.
        fsdp_in_use: must be False. The sums span the shards of fully_shard anyway.
        slice_p: must be 1.
    """
    beta3 = math.sqrt(betas[1]) if beta3 is None else beta3
    bias = (1 - betas[1] ** (k + 1)).sqrt() / (1 - betas[0] ** (k + 1))
    rate = d * lr * (bias if use_bias_correction else 1)
    weights = _finite(param)
    grad = grad + (0 if decouple else weight_decay) * weights

    # A group whose rate is zero keeps its state, and has no say in the estimate.
    counts = (rate > 0).to(d.dtype)
    exp_avg = exp_avg + counts * (1 - betas[0]) * (d * grad - exp_avg)
    exp_avg_sq = exp_avg_sq + counts * (1 - betas[1]) * ((d * grad) ** 2 - exp_avg_sq)
    s = s + counts * (d / d0 * (d if safeguard_warmup else rate) * grad - (1 - beta3) * s)
    progress = sum_over_parameters(d / d0 * rate * (grad * (_finite(p0) - weights)).sum())
    denominator = sum_over_parameters(counts * s.abs().sum())

    numerator = beta3 * d_numerator + progress
    estimate = d_coef * numerator / denominator
    peak = d_max.maximum(estimate)
    grown = peak.minimum(torch.where(d == d0, d.maximum(estimate), d) * growth_rate)
    # Until some gradient is not zero, nothing moves.
    moves = denominator != 0
    old = (d, d_max, d_hat, d_numerator, d_denom, k)
    new = (grown, peak, estimate, numerator, denominator, k + 1)
    shared = [torch.where(moves, after, before) for after, before in zip(new, old, strict=True)]

    rate = torch.where(moves, rate, 0.0)
    # Without momentum, prodigyopt multiplies the gradient by the new `d`.
    change = (
        rate
        * (shared[0] / d) ** (betas[0] == 0)
        * (exp_avg / (exp_avg_sq.sqrt() + shared[0] * eps))
    )
    decay = rate * (weight_decay if decouple else 0)
    return param - (change + decay * weights), exp_avg, exp_avg_sq, s, p0, *shared


@published.schedule_free
@rule(
    state={
        "z": State(init="param"),
        "exp_avg_sq": State(nonnegative=True),
        **dict.fromkeys(["k", "weight_sum", "scheduled_lr"], State(shape="group")),
        "lr_max": State(shape="group", init=-1.0),
    }
)
def AdamWScheduleFree(
    param: Tensor, grad: Tensor, z: Tensor, exp_avg_sq: Tensor, k: Tensor, weight_sum: Tensor,
    scheduled_lr: Tensor, lr_max: Tensor, *, lr: float = 0.0025, betas: Any = (0.9, 0.999),
    eps: float = 1e-8, weight_decay: float = 0.0, warmup_steps: int = 0, r: float = 0.0,
    weight_lr_power: float = 2.0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """AdamW that averages its weights in the place of decaying its rate (Defazio et al., 2024).

    It is schedulefree's AdamWScheduleFree, and loads that class's checkpoints. Call `train()`
    before training, and `eval()` before evaluating or saving the model.

    Args:
        lr, eps, weight_decay: as in AdamW.
        betas: how near the weights that are trained lie to the average, and the squares' decay.
        warmup_steps: the steps over which the rate grows from zero.
        r: in the average, each step counts as its number to this power.
        weight_lr_power: and as the largest rate so far to this power.
    """
    k = k + 1
    scheduled_lr = lr * torch.where(k < warmup_steps, k / warmup_steps, 1.0)
    lr_max = lr_max.maximum(scheduled_lr)
    weight = k**r * lr_max**weight_lr_power
    weight_sum = weight_sum + weight
    share = torch.where(weight_sum == 0, 0.0, weight / weight_sum)

    exp_avg_sq = betas[1] * exp_avg_sq + (1 - betas[1]) * grad * grad
    root = exp_avg_sq.sqrt() * (1 - betas[1] ** k) ** -0.5 + eps
    change = grad / root + weight_decay * _finite(param)
    pull = share * (_finite(z) - _finite(param))
    param = param + (pull + scheduled_lr * (betas[0] * (1 - share) - 1) * change)
    return param, z - scheduled_lr * change, exp_avg_sq, k, weight_sum, scheduled_lr, lr_max


def _factored(values: Tensor, row: Tensor, col: Tensor, beta: float) -> tuple[Tensor, ...]:
    """The inverse root of the values' factored running mean, and then the two factors."""
    row = beta * row + (1 - beta) * values.mean(dim=-1, keepdim=True)
    col = beta * col + (1 - beta) * values.mean(dim=-2, keepdim=True)
    return (row / row.mean(dim=-2, keepdim=True)).rsqrt() * col.rsqrt(), row, col


@published.following(published.CameSpec)
@rule(
    state={
        **_MOMENTS,
        **dict.fromkeys(["exp_avg_sq_row", "exp_avg_res_row"], State(shape="rows")),
        **dict.fromkeys(["exp_avg_sq_col", "exp_avg_res_col"], State(shape="columns")),
    }
)
def CAME(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, sq_row: Tensor,
    res_row: Tensor, sq_col: Tensor, res_col: Tensor, *, lr: float, eps: Any = (1e-30, 1e-16),
    clip_threshold: float = 1.0, betas: Any = (0.9, 0.999, 0.9999), weight_decay: float = 0.0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Adafactor with momentum, which moves furthest where its updates agree (Luo et al., 2023).

    It is came-pytorch's CAME, and loads that class's checkpoints.

    Args:
        lr, weight_decay: as in AdamW.
        eps: added to the squared gradient, and to the update's squared distance from its mean.
        clip_threshold: the largest root mean square of an update.
        betas: the decays of the update's mean, of the squared gradient, and of that distance.
    """
    squares = grad * grad + eps[0]
    if param.ndim >= 2:
        scale, sq_row, sq_col = _factored(squares, sq_row, sq_col, betas[1])
    else:
        exp_avg_sq = betas[1] * exp_avg_sq + (1 - betas[1]) * squares
        scale = exp_avg_sq.rsqrt()
    update = grad * scale
    update = update * (1 / (update.square().mean().sqrt() / clip_threshold).clamp(min=1))
    change = exp_avg = betas[0] * exp_avg + (1 - betas[0]) * update
    if param.ndim >= 2:
        distances = (update - exp_avg) ** 2 + eps[1]
        confidence, res_row, res_col = _factored(distances, res_row, res_col, betas[2])
        change = confidence * exp_avg
    param = param - lr * (change + weight_decay * _finite(param))
    return param, exp_avg, exp_avg_sq, sq_row, res_row, sq_col, res_col
