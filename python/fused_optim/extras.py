"""Published optimizers, each written with `@rule`. They also take FusedAdam's keywords."""

import math
from typing import Any

import torch
from torch import Tensor

from ._optimizers import published
from ._optimizers.orthogonalize import orthogonalize
from ._optimizers.rule import like_adam, like_muon, rule, sum_over_parameters
from ._optimizers.rule_states import State

__all__ = [
    "CAME",
    "AdEMAMix",
    "AdaMuon",
    "AdamWScheduleFree",
    "CautiousAdamW",
    "Hyperball",
    "NovoGrad",
    "Prodigy",
    "ProdigyPlusScheduleFree",
    "StableAdamW",
]

_MOMENTS = {"exp_avg": State(), "exp_avg_sq": State(nonnegative=True)}


def _finite(param: Tensor) -> Tensor:
    """The weights to decay. An infinite weight, as in a mask, stays as it is."""
    return torch.where(param.isinf(), 0.0, param)


@like_adam
@rule(state=_MOMENTS, adam_moments=True)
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
@rule(state=_MOMENTS, adam_moments="corrected")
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
@rule(state={**_MOMENTS, "exp_avg_slow": State(exact=True)}, adam_moments=True)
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


def _orthogonal_momentum(
    grad: Tensor, buffer: Tensor, momentum: float, nesterov: bool, ns_steps: int, coefficients: Any
) -> tuple[Tensor, Tensor]:
    """Muon's update without its gain, and the new buffer."""
    buffer = buffer.lerp(grad, 1 - momentum)
    direction = grad.lerp(buffer, momentum) if nesterov else buffer
    return orthogonalize(direction, ns_steps, coefficients), buffer


@like_muon(gain="match_rms_adamw")
@rule(state={"momentum_buffer": State(), "exp_avg_sq": State(nonnegative=True)})
def AdaMuon(
    param: Tensor, grad: Tensor, momentum_buffer: Tensor, exp_avg_sq: Tensor, *,
    lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95, nesterov: bool = True,
    beta2: float = 0.95, eps: float = 1e-8, ns_coefficients: Any = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Muon whose update is divided by the root of its own mean square (Si et al., 2025).

    It is timm's Muon with algo="adamuon", but with FusedMuon's groups and defaults. The update has
    a root mean square of 0.2, so the AdamW groups share its rate.

    Args:
        beta2: the decay of the mean of the update's squares.
        eps: added to the root of that mean.
        ns_steps: the number of the iteration's rounds.
    """
    update, momentum_buffer = _orthogonal_momentum(
        grad, momentum_buffer, momentum, nesterov, ns_steps, ns_coefficients
    )
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * update * update
    update = update / (exp_avg_sq.sqrt() + eps)
    rate = lr * 0.2 * math.sqrt(param.numel()) / (update.norm() + eps)
    return param - (rate * update + lr * weight_decay * _finite(param)), momentum_buffer, exp_avg_sq


@like_muon()
@rule(state={"momentum_buffer": State(), "radius": State(shape="scalar")})
def Hyperball(
    param: Tensor, grad: Tensor, momentum_buffer: Tensor, radius: Tensor, *, step: int,
    lr: float = 1e-2, weight_decay: float = 0.0, momentum: float = 0.95, nesterov: bool = True,
    ns_coefficients: Any = (3.4445, -4.775, 2.0315), ns_steps: int = 5,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Muon that keeps each matrix at its initial norm, in the place of decay (Wen et al., 2025).

    It is NVIDIA's MuonHyperball, with each matrix's own norm as the radius. It takes FusedMuon's
    groups. A matrix that starts as zero has no sphere to stay on, so it gets Muon's plain update.

    Args:
        lr: the length of a step, as a share of the radius.
        weight_decay: that of the AdamW groups. The matrices have none.
        ns_steps: the number of the iteration's rounds.
    """
    update, momentum_buffer = _orthogonal_momentum(
        grad, momentum_buffer, momentum, nesterov, ns_steps, ns_coefficients
    )
    if step == 1:
        radius = param.norm()
    length = torch.where(radius > 0, radius / update.norm().clamp(min=1e-15), 1.0)
    moved = param - lr * length * update
    # At a rate of 0, rescaling would only round the weights anew.
    scale = torch.where((radius > 0) & (lr != 0), radius / moved.norm().clamp(min=1e-15), 1.0)
    return moved * scale, momentum_buffer, radius


@published.following(published.ProdigySpec)
@rule(
    state={
        **_MOMENTS,
        "s": State(),
        "p0": State(init="param"),
        **dict.fromkeys(["d", "d_max", "d_hat"], State(shape="shared", init="d0")),
        **dict.fromkeys(["d_numerator", "d_denom", "k"], State(shape="shared")),
    },
    adam_moments=True,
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


@published.schedule_free(published.ScheduleFreeSpec)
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


def _as_bfloat16(values: Tensor) -> Tensor:
    return values.bfloat16().type_as(values)


@published.schedule_free(published.ProdigyPlusSpec)
@rule(
    state={
        "z": State(init="param"),
        "exp_avg_sq": State(nonnegative=True),
        "exp_avg_sq_row": State(shape="rows"),
        "exp_avg_sq_col": State(shape="columns"),
        **dict.fromkeys(["s", "p0"], State(bfloat16=True)),
        **dict.fromkeys(["d", "d_prev"], State(shape="group", init="d0")),
        **dict.fromkeys(["d_numerator", "d_denom", "weight_sum"], State(shape="group")),
        "effective_lr": State(shape="group", init="lr"),
        "k": State(shape="group", init=1.0),
    }
)
def ProdigyPlusScheduleFree(
    param: Tensor, grad: Tensor, z: Tensor, exp_avg_sq: Tensor, row: Tensor, col: Tensor,
    s: Tensor, p0: Tensor, d: Tensor, d_prev: Tensor, d_numerator: Tensor, d_denom: Tensor,
    weight_sum: Tensor, effective_lr: Tensor, k: Tensor, *, step: int, lr: float = 1.0,
    betas: Any = (0.9, 0.99), beta3: float | None = None, weight_decay: float = 0.0,
    weight_decay_by_lr: bool = True, d0: float = 1e-6, d_coef: float = 1.0,
    d_limiter: bool = True, prodigy_steps: int = 0, schedulefree_c: float = 0, eps: float = 1e-8,
    split_groups: bool = True, split_groups_mean: bool = False, factored: bool = True,
    factored_fp32: bool = True, use_bias_correction: bool = False, use_stableadamw: bool = True,
    use_schedulefree: bool = True, use_speed: bool = False, fused_back_pass: bool = False,
    use_cautious: bool = False, use_grams: bool = False, use_adopt: bool = False,
    use_orthograd: bool = False, use_focus: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Schedule-free AdamW with factored squares, which estimates a rate `d` for each group.

    It is prodigy-plus-schedule-free's class, and loads that class's checkpoints. Call `eval()`
    before evaluating or saving the model, and `train()` afterwards.

    Args:
        lr: a factor of `d`. Leave it at 1. Each group shows `d` and `effective_lr`.
        betas: how near the weights that are trained lie to the average, and the squares' decay.
        eps, weight_decay: as in AdamW.
        beta3, d0, d_coef: as in Prodigy.
        weight_decay_by_lr: multiply the decay by the rate.
        d_limiter: let the estimate exceed `d` by at most the fourth root of 2.
        prodigy_steps: if not 0, the step from which `d` stays as it is.
        schedulefree_c: if not 0, recent steps count this times 1 - betas[0] as much in the average.
        split_groups: estimate `d` from the group's own parameters, and not from all.
        factored: keep a matrix's squares as means of rows and columns, if it has 32 of either.
        use_bias_correction: warm the rate up, and correct the squares for bias, as RAdam does.
        use_stableadamw: slow a tensor down while its update is unusually large.
        stochastic_rounding: round bfloat16 parameters without bias. This is on unless
            `master_weights` is given. With False, they get masters.
        factored_fp32, use_schedulefree: must be True.
        split_groups_mean, fused_back_pass, use_speed, use_focus: must be False.
        use_cautious, use_grams, use_adopt, use_orthograd: must be False.
    """

    def choose(flag: Any, taken: Any, other: Any) -> Tensor:
        """With `if`, each flag would double the paths to trace."""
        return torch.where(torch.ones_like(k) * flag != 0, taken, other)

    # The corrections of RAdam, which holds the rate at zero for the first steps.
    longest, bias = 2 / (1 - betas[1]) - 1, 1 - betas[1] ** k
    length = longest - 2 * k * (1 - bias) / bias
    ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
    rate = d * lr * choose(use_bias_correction, torch.where(length > 4, ratio.sqrt(), 0.0), 1.0)
    share = (1 - betas[1]) / choose(use_bias_correction, bias, 1.0)

    if param.ndim >= 2:
        row = (1 - share) * row + share * d * d * grad.square().mean(dim=-1, keepdim=True)
        col = (1 - share) * col + share * d * d * grad.square().mean(dim=-2, keepdim=True)
        # Where there are more rows than columns, the original divides each column by itself.
        is_tall = param.size(-2) > param.size(-1)
        of_row = row / choose(is_tall, 1.0, row.mean(dim=-2, keepdim=True) + 1e-30)
        root = of_row.sqrt() * (col / choose(is_tall, col + 1e-30, 1.0)).sqrt()
    else:
        exp_avg_sq = (1 - share) * exp_avg_sq + share * d * d * grad.square()
        root = exp_avg_sq.sqrt()
    update = d * grad / (root + d * eps)
    slowing = choose(use_stableadamw, update.square().mean().sqrt().clamp(min=1).rsqrt(), 1.0)
    decay = weight_decay * choose(weight_decay_by_lr, rate, 1.0)
    change = rate * slowing * update + decay * _finite(param)

    total = weight_sum + rate * rate
    pull = torch.where(total == 0, 0.0, rate * rate / total)
    pull = choose(schedulefree_c, (pull * (1 - betas[0]) * schedulefree_c).clamp(max=1), pull)
    stride = 1 - betas[0] * (1 - pull)
    param = param + (pull * (_finite(z) - _finite(param)) - stride * change)

    # The estimate goes by a sample of the weights. For all the others, p0 is infinite.
    beta3 = math.sqrt(betas[1]) if beta3 is None else beta3
    p0 = torch.where(p0.isfinite() & (step == 1), _as_bfloat16(z), p0)
    sample = torch.where(p0.isfinite(), grad, 0.0) * (d * d / math.sqrt(d0))
    s = _as_bfloat16(_as_bfloat16(beta3 * s) + sample)
    terms = (sample * _finite(p0 - _finite(z))).sum(), _as_bfloat16(s.abs().sum())
    count, *own = (sum_over_parameters(x, in_group=True) for x in (torch.ones_like(k), *terms))
    progress, denominator = (
        choose(split_groups, of_group, sum_over_parameters(x))
        for of_group, x in zip(own, terms, strict=True)
    )
    numerator = beta3 * d_numerator + torch.where((d > d0) | (progress > 0), progress, 0.0)
    estimate = (numerator / denominator).minimum(choose(d_limiter, d * 2**0.25, math.inf))
    grown = torch.where(denominator > 0, d.maximum(d_coef * estimate), d)
    adapts = (k < prodigy_steps) | (prodigy_steps == 0)
    old, new = (d, d_prev, d_numerator, d_denom), (grown, d, numerator, denominator)
    estimates = [torch.where(adapts, after, before) for after, before in zip(new, old, strict=True)]
    weight_sum = torch.where(count > 0, total, weight_sum)
    shown = torch.where(count > 0, lr * stride, effective_lr)
    return param, z - change, exp_avg_sq, row, col, s, p0, *estimates, weight_sum, shown, k + 1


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
