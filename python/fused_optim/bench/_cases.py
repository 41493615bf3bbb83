"""What is timed, and who takes part."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import fused_optim

from . import _expected, _muon_cases, _peers, _reduction_cases
from ._case import OURS, Case, Contender
from ._data import as_dtensors, grads_of
from ._rules import AdamWRule
from ._timing import Call

# An optimizer's class with its options bound; the flag says whether the parameters are on a GPU.
Maker = Callable[[list[Any], bool], torch.optim.Optimizer]

_ADAMW: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
_SGD: dict[str, Any] = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01}
_LAMB: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
# Not 1, which a kernel might skip; and so near that no number of steps makes the gradients vanish.
_NEAR_ONE = 1 + 2**-14
# Shared, as the gradients are, so that whoever clips next always has something to clip.
_SHRINKING_LIMITS = (_NEAR_ONE**-count for count in itertools.count(1))


def _our_adamw(params: list[Any], on_gpu: bool, **options: Any) -> torch.optim.Optimizer:
    cls: type[fused_optim.FusedAdam] = fused_optim.FusedAdamW if on_gpu else fused_optim.CPUAdamW
    return cls(params, **_ADAMW, **options)


_ADAMW_MAKERS: dict[str, Maker] = {
    "torch fused": lambda params, _: torch.optim.AdamW(params, fused=True, **_ADAMW),
    "torch default": lambda params, _: torch.optim.AdamW(params, **_ADAMW),
    "deepspeed": lambda params, on_gpu: _peers.deepspeed_adamw(params, on_gpu, **_ADAMW),
    "apex": lambda params, _: _peers.apex_optimizer("FusedAdam", params, **_ADAMW),
    OURS: _our_adamw,
}

_SGD_MAKERS: dict[str, Maker] = {
    "torch fused": lambda params, _: torch.optim.SGD(params, fused=True, **_SGD),
    "torch foreach": lambda params, _: torch.optim.SGD(params, foreach=True, **_SGD),
    "torch loop": lambda params, _: torch.optim.SGD(params, foreach=False, **_SGD),
    "apex": lambda params, _: _peers.apex_optimizer("FusedSGD", params, **_SGD),
    OURS: lambda params, _: fused_optim.FusedSGD(params, **_SGD),
}


def _steps(
    makers: dict[str, Maker], arrange: Callable[[list[Tensor]], list[Any]] = list
) -> dict[str, Contender]:
    def contender(make: Maker) -> Contender:
        return lambda params: make(arrange(params), params[0].is_cuda).step

    return {name: contender(make) for name, make in makers.items()}


def _with_a_rate_each(params: list[Tensor]) -> list[Any]:
    """The rates all differ, but by too little for the check of the result to notice."""
    return [{"params": [p], "lr": _ADAMW["lr"] * (1 + 1e-10 * at)} for at, p in enumerate(params)]


def _clipper(clip: Callable[..., Tensor], params: list[Tensor], **options: Any) -> Call:
    limits = itertools.chain([1.0], _SHRINKING_LIMITS)
    return lambda: clip(params, next(limits), **options)


def _torch_clip_adamw(params: list[Tensor]) -> Call:
    optimizer = _ADAMW_MAKERS["torch fused"](params, params[0].is_cuda)
    clip = _clipper(torch.nn.utils.clip_grad_norm_, params)
    return lambda: (clip(), optimizer.step())


def _started(scaler_class: type[torch.amp.GradScaler], like: Tensor) -> torch.amp.GradScaler:
    scaler = scaler_class(like.device.type, init_scale=_NEAR_ONE, growth_interval=1 << 30)
    scaler.scale(like.new_ones(()))
    return scaler


def _torch_unscale_clip_adamw(params: list[Tensor]) -> Call:
    optimizer = _ADAMW_MAKERS["torch fused"](params, params[0].is_cuda)
    scaler = _started(torch.amp.GradScaler, params[0])
    clip = _clipper(torch.nn.utils.clip_grad_norm_, params)

    def step() -> None:
        scaler.unscale_(optimizer)
        clip()
        scaler.step(optimizer)
        scaler.update()

    return step


def _our_unscale_clip_adamw(params: list[Tensor]) -> Call:
    optimizer = _our_adamw(params, params[0].is_cuda, max_grad_norm=1.0)
    scaler = _started(fused_optim.GradScaler, params[0])

    def step() -> None:
        scaler.step(optimizer)
        scaler.update()

    return step


def _on_grads(op: Callable[[list[Tensor]], object]) -> Contender:
    def contender(params: list[Tensor]) -> Call:
        grads = grads_of(params)
        return lambda: op(grads)

    return contender


def _apex_norm(params: list[Tensor]) -> Call:
    norm = _peers.apex_op("multi_tensor_l2norm", [grads_of(params)], False)
    return lambda: norm()[0]


def _torch_scale(params: list[Tensor]) -> Call:
    """The op behind GradScaler.unscale_, which like ours reports inf and NaN."""
    grads, flag, factor = grads_of(params), params[0].new_zeros(1), params[0].new_tensor(_NEAR_ONE)
    return lambda: torch._amp_foreach_non_finite_check_and_unscale_(grads, flag, factor)


def _adamw_result(limit: float = math.inf) -> Callable[[list[Tensor]], Iterable[Tensor]]:
    return lambda params: _expected.adamw(params, limit, **_ADAMW)


def _bfloat16_case(
    title: str, traffic: float, peers: dict[str, Contender], **precision: Any
) -> Case:
    def ours(params: list[Tensor]) -> Call:
        return _our_adamw(params, params[0].is_cuda, **precision).step

    # Half of what a step moves a weight by, and above half an ulp of the largest.
    return Case(
        title, traffic, {**peers, OURS: ours}, _adamw_result(), dtype=torch.bfloat16, tolerance=5e-3
    )


def _clipped_8_bit(params: list[Tensor]) -> Call:
    options = {"master_weights": True, "state_dtype": torch.int8, "max_grad_norm": 1.0}
    return _our_adamw(params, True, **options).step


def _with_torchs_norms(params: list[Tensor]) -> Call:
    """The same statistics, as people take them by hand around our step."""
    optimizer = fused_optim.FusedAdamW(params, **_ADAMW, max_grad_norm=1.0)
    grads, before = grads_of(params), [torch.empty_like(param) for param in params]

    @torch.no_grad()
    def step() -> list[Tensor]:
        torch._foreach_copy_(before, params)
        optimizer.step()
        torch._foreach_sub_(before, params)
        return [torch.stack(torch._foreach_norm(each)) for each in (grads, before, params)]

    return step


CASES = {
    "adamw": Case("AdamW", 28, _steps(_ADAMW_MAKERS), _adamw_result()),
    "adamw-compiled": Case(
        "AdamW, beside peers that compile",
        28,
        {
            "torch compiled": lambda params: _peers.compiled_adamw(params, **_ADAMW),
            "heavyball": lambda params: _peers.heavyball_adamw(params, **_ADAMW).step,
            **_steps({OURS: _our_adamw}),
        },
        _adamw_result(),
        variants=("heavyball",),  # it divides by max(root, eps), and not by root + eps
        by_default=False,
    ),
    "bf16-moments": Case(
        "AdamW, fp32 weights, bf16 moments",
        20,
        {
            "torch bf16": lambda p: _peers.torch_adamw_with_bfloat16_moments(p, **_ADAMW).step,
            OURS: lambda p: _our_adamw(p, p[0].is_cuda, state_dtype=torch.bfloat16).step,
        },
        _adamw_result(),
    ),
    "clip-adamw": Case(
        "clip + AdamW",
        32,
        {
            "torch fused": _torch_clip_adamw,
            OURS: lambda params: _our_adamw(params, params[0].is_cuda, max_grad_norm=1.0).step,
        },
        _adamw_result(limit=1.0),
    ),
    "statistics": Case(
        "clip + AdamW + statistics",
        32,
        {
            "torch foreach": _with_torchs_norms,
            "unmeasured": lambda params: (
                fused_optim.FusedAdamW(params, **_ADAMW, max_grad_norm=1.0).step
            ),
            OURS: lambda p: (
                fused_optim.FusedAdamW(p, **_ADAMW, max_grad_norm=1.0, statistics=True).step
            ),
        },
        _adamw_result(limit=1.0),
    ),
    "unscale-clip-adamw": Case(
        "GradScaler + clip + AdamW",
        32,
        {"torch fused": _torch_unscale_clip_adamw, OURS: _our_unscale_clip_adamw},
        _adamw_result(limit=1.0),
    ),
    "sgd": Case(
        "SGD with momentum",
        20,
        _steps(_SGD_MAKERS),
        lambda params: _expected.sgd(params, _SGD["lr"], _SGD["weight_decay"]),
    ),
    "lamb": Case(
        "LAMB with clipping",
        44,
        {
            "torch foreach": lambda params: _peers.torch_lamb(params, **_LAMB),
            "apex": lambda params: _peers.apex_optimizer("FusedLAMB", params, **_LAMB).step,
            OURS: lambda params: fused_optim.FusedLAMB(params, **_LAMB).step,
        },
        lambda params: _expected.lamb(params, **_LAMB),
    ),
    "l2norm": Case(
        "L2 norm",
        4,
        {
            "torch foreach": _on_grads(lambda g: torch.nn.utils.get_total_norm(g, foreach=True)),
            "apex": _apex_norm,
            OURS: _on_grads(fused_optim.ops.l2norm),
        },
        lambda params: [params[0].new_tensor(_expected.norm(grads_of(params)))],
        outcome=lambda _, norm: [norm.reshape(())],
    ),
    "scale": Case(
        "scale",
        8,
        {
            "torch foreach": _torch_scale,
            "apex": lambda p: _peers.apex_op("multi_tensor_scale", [grads_of(p)] * 2, _NEAR_ONE),
            OURS: _on_grads(lambda grads: fused_optim.ops.scale_(grads, _NEAR_ONE)),
        },
        lambda params: (grad * _NEAR_ONE for grad in grads_of(params)),
        outcome=lambda params, _: grads_of(params),
    ),
    "clip": Case(
        "clip_grad_norm_",
        12,
        {
            "torch foreach": lambda p: _clipper(torch.nn.utils.clip_grad_norm_, p, foreach=True),
            "torch loop": lambda p: _clipper(torch.nn.utils.clip_grad_norm_, p, foreach=False),
            OURS: lambda params: _clipper(fused_optim.clip_grad_norm_, params),
        },
        lambda params: _expected.clipped(params, 1.0),
        outcome=lambda params, _: grads_of(params),
    ),
    "bf16": _bfloat16_case(
        "AdamW, all bf16",
        14,
        _steps({"torch fused": _ADAMW_MAKERS["torch fused"]}),
        master_weights=False,
        state_dtype=torch.bfloat16,
    ),
    "master": _bfloat16_case(
        "AdamW, bf16 + master",
        26,
        {"torch fused": lambda params: _peers.torch_adamw_on_copies(params, **_ADAMW)},
        master_weights=True,
    ),
    "master-bf16": _bfloat16_case(
        "AdamW, bf16 + master, bf16 moments",
        18,
        {
            "flashoptim": lambda p: (
                _peers.flashoptim_adamw(p, quantize=False, master_weight_bits=32, **_ADAMW).step
            )
        },
        master_weights=True,
        state_dtype=torch.bfloat16,
    ),
    "master-int8": _bfloat16_case(
        "AdamW, bf16 + master, 8-bit moments",
        14.25,
        {
            "flashoptim": lambda params: _peers.flashoptim_adamw(params, **_ADAMW).step,
            "torchao": lambda params: _peers.torchao_adamw(8, params, **_ADAMW).step,
            "bitsandbytes": lambda params: _peers.bitsandbytes_adamw_8bit(params, **_ADAMW).step,
        },
        master_weights=True,
        state_dtype=torch.int8,
    ),
    "master-int4": _bfloat16_case(
        "AdamW, bf16 + master, 4-bit moments",
        12.25,
        {"torchao": lambda params: _peers.torchao_adamw(4, params, **_ADAMW).step},
        master_weights=True,
        state_dtype="int4",
    ),
    "master-int8-sharded": Case(
        "clip + AdamW, bf16 + master, 8-bit moments, as DTensors on one rank",
        16.25,
        {"unsharded": _clipped_8_bit, OURS: lambda params: _clipped_8_bit(as_dtensors(params))},
        _adamw_result(limit=1.0),
        dtype=torch.bfloat16,
        tolerance=5e-3,
        by_default=False,
    ),
    "rule": Case(
        "AdamW as a @rule",
        28,
        _steps({"built-in": _our_adamw, OURS: lambda params, _: AdamWRule(params, **_ADAMW)}),
        _adamw_result(),
    ),
    **_reduction_cases.CASES,
    **_muon_cases.CASES,
    "adamw-misaligned": Case(
        "AdamW, gradients 4-byte aligned",
        28,
        _steps(_ADAMW_MAKERS),
        _adamw_result(),
        grad_offset=1,
        by_default=False,
    ),
    "adamw-groups": Case(
        "AdamW, a group for each tensor",
        28,
        _steps(_ADAMW_MAKERS, lambda params: [{"params": [param]} for param in params]),
        _adamw_result(),
        by_default=False,
    ),
    "adamw-rates": Case(
        "AdamW, a group and an lr for each tensor",
        28,
        _steps(_ADAMW_MAKERS, _with_a_rate_each),
        _adamw_result(),
        by_default=False,
    ),
}
