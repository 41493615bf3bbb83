"""The cases of Adafactor, of rules with reductions, and of weight averaging."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import FusedAdafactor, FusedAdamW, FusedLAMB, extras
from . import _expected, _peers
from ._case import OURS, Case, Contender
from ._rules import AdafactorRule, LambRule
from ._timing import Call

_ADAMW: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
# A step that bfloat16 can show, and a decay that keeps many such steps from overflowing.
_ADAFACTOR: dict[str, Any] = {"lr": 0.1, "weight_decay": 1.0}
_EPS = (2**-23, 1e-3)  # float32's default; torch would take bfloat16's
_DECAY = 0.999
# A constant gradient would make `d` grow without end.
_PRODIGY: dict[str, Any] = {"d0": 1e-3, "growth_rate": 1.0}


def _stepping(make: Callable[..., torch.optim.Optimizer], **options: Any) -> Contender:
    return lambda params: make(params, **options).step


def _adafactor_case(title: str, contenders: dict[str, Contender], dtype: torch.dtype) -> Case:
    return Case(
        title,
        6 * dtype.itemsize,
        contenders,
        functools.partial(_expected.adafactor, **_ADAFACTOR),
        dtype=dtype,
        tolerance=1e-5 if dtype == torch.float32 else 2e-2,
    )


def _beside_original(path: str, options: dict[str, Any]) -> dict[str, Contender]:
    package, name = path.split(":")
    paths = {package: path, OURS: f"{extras.__name__}:{name}"}
    return {
        key: _stepping(functools.partial(_peers.published, each), **options)
        for key, each in paths.items()
    }


def _torch_adamw_and_lerp(params: list[Tensor]) -> Call:
    """What torch.optim.swa_utils does."""
    optimizer = torch.optim.AdamW(params, fused=True, **_ADAMW)
    weights = [param.detach() for param in params]
    averages = [weight.clone() for weight in weights]
    return lambda: (optimizer.step(), torch._foreach_lerp_(averages, weights, 1 - _DECAY))


_torch_adafactor = _stepping(torch.optim.Adafactor, eps=_EPS, foreach=True, **_ADAFACTOR)
_our_adafactor = functools.partial(_stepping, FusedAdafactor, eps=_EPS, **_ADAFACTOR)
_adamw_result = functools.partial(_expected.adamw, limit=float("inf"), **_ADAMW)

CASES = {
    "adafactor": _adafactor_case(
        "Adafactor, bf16",
        {"torch foreach": _torch_adafactor, OURS: _our_adafactor(master_weights=False)},
        torch.bfloat16,
    ),
    "adafactor-stochastic": _adafactor_case(
        "Adafactor, bf16 with stochastic rounding",
        {"torch foreach": _torch_adafactor, OURS: _our_adafactor(stochastic_rounding=True)},
        torch.bfloat16,
    ),
    "adafactor-rule": _adafactor_case(
        "Adafactor as a @rule",
        {"built-in": _our_adafactor(), OURS: _stepping(AdafactorRule, **_ADAFACTOR)},
        torch.float32,
    ),
    "lamb-rule": Case(
        "LAMB with clipping as a @rule",
        44,
        {
            "built-in": _stepping(FusedLAMB, **_ADAMW),
            OURS: _stepping(LambRule, max_grad_norm=1.0, **_ADAMW),
        },
        functools.partial(_expected.lamb, **_ADAMW),
    ),
    # At the first step every mean agrees with its gradient, and no gradient is unusually large.
    "cautious": Case(
        "CautiousAdamW",
        36,
        {
            "timm": _stepping(_peers.timm_cautious_adamw, **_ADAMW),
            OURS: _stepping(extras.CautiousAdamW, **_ADAMW),
        },
        _adamw_result,
    ),
    "stable": Case(
        "StableAdamW",
        36,
        {
            "optimi": _stepping(_peers.optimi_stable_adamw, eps=1e-8, **_ADAMW),
            OURS: _stepping(extras.StableAdamW, eps=1e-8, **_ADAMW),
        },
        _adamw_result,
    ),
    "prodigy": Case(
        "Prodigy",
        48,
        _beside_original("prodigyopt:Prodigy", _PRODIGY),
        functools.partial(_expected.prodigy, **_PRODIGY),
    ),
    "prodigy-plus": Case(
        "ProdigyPlusScheduleFree",
        28 + 8 / 11,  # the original keeps only its samples, where we keep whole arrays
        # With a coefficient of 0, `d` is estimated but stays as it is.
        _beside_original("prodigyplus:ProdigyPlusScheduleFree", {"d0": 1e-3, "d_coef": 0.0}),
        functools.partial(_expected.prodigy_plus, d0=1e-3),
        # The original treats this one filter otherwise: see docs/published.md.
        select=lambda shapes: [shape for shape in shapes if tuple(shape) != (64, 3, 7, 7)],
    ),
    "schedule-free": Case(
        "AdamWScheduleFree",
        28,
        _beside_original("schedulefree:AdamWScheduleFree", _ADAMW),
        _adamw_result,
    ),
    "came": Case(
        "CAME",
        36,
        _beside_original("came_pytorch:CAME", _ADAMW),
        functools.partial(_expected.came, **_ADAMW),
    ),
    "adamw-ema": Case(
        "AdamW + weight averaging",
        36,
        {
            "torch fused": _torch_adamw_and_lerp,
            OURS: _stepping(FusedAdamW, ema_decay=_DECAY, **_ADAMW),
        },
        _adamw_result,
    ),
}
