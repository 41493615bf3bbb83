"""Small steps in each family of kernels and each format, compared with the CPU's.

Each public function returns the first difference that it finds, or "". The data is the same on
every machine, and no check draws from torch's generators or calls a step hook.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _C, ops
from ._optimizers.adafactor import FusedAdafactor
from ._optimizers.adagrad import FusedAdagrad
from ._optimizers.adam import FusedAdamW
from ._optimizers.base import FusedOptimizer, update
from ._optimizers.lamb import FusedLAMB
from ._optimizers.lion import FusedLion
from ._optimizers.muon import FusedMuon
from ._optimizers.rule import rule
from ._optimizers.sgd import FusedSGD
from ._runtime import admission
from ._step import statistics
from ._tensors.clip import clip_grad_norm_

_Results = dict[str, Tensor]
_Maker = Callable[..., FusedOptimizer]

_CPU = torch.device("cpu")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Whole tiles and a ragged one, rows that no vector fits, and a vector.
_SHAPES = ((72, 136), (7, 13), (301,))

# A format for each kernel of csrc/formats/variants.h, and some for the kernel that takes the rest.
_MASTER, _STOCHASTIC = {"master_weights": True}, {"stochastic_rounding": True}
_FORMATS: list[tuple[torch.dtype, dict[str, Any]]] = [
    *((dtype, {"master_weights": False}) for dtype in _DTYPES),
    *((torch.float32, {"state_dtype": state}) for state in ("bfloat16", "int8")),
    (torch.bfloat16, {"master_weights": False, "state_dtype": "bfloat16"}),
    *(
        (torch.bfloat16, {**rounding, "state_dtype": state})
        for rounding in (_MASTER, _STOCHASTIC)
        for state in ("float32", "bfloat16", "int8", "int4")
    ),
    *((torch.float16, {**_MASTER, "state_dtype": state}) for state in ("int8", "int4")),
]
_ELEMENTWISE: dict[str, _Maker] = {
    "AdamW": FusedAdamW,
    "AMSGrad": functools.partial(FusedAdamW, amsgrad=True),
    "SGD": FusedSGD,
    "SGD with momentum": functools.partial(FusedSGD, momentum=0.9),
    "Lion with an average": functools.partial(FusedLion, ema_decay=0.9),
    "Adagrad": FusedAdagrad,
}
_WITH_SUMS: dict[str, _Maker] = {
    "LAMB": FusedLAMB,
    "Adafactor": FusedAdafactor,
    # These coefficients make the products exact, so that only Muon's own kernels are compared.
    "Muon": functools.partial(FusedMuon, ns_coefficients=(1.0, 0.0, 0.0), ns_steps=1),
}


class _Case(NamedTuple):
    name: str
    run: Callable[[torch.device], _Results]
    #: Relative to a result's largest value. Only sums and products may differ between devices.
    tolerance: float = 0.0


def built_in_kernels(device: torch.device) -> str:
    for name, run, tolerance in _cases(device):
        if difference := _compare(name, run(device), run(_CPU), tolerance):
            return difference
    return ""


def compiled_rules(device: torch.device) -> str:
    """A rule has another compiler than the built-in kernels, so it has a check of its own."""

    @rule(state=["velocity"])
    def SelfCheck(param: Tensor, grad: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
        return _exact_rule(param, grad, velocity, torch.sqrt)

    weights = _values(_SHAPES[0], 0, torch.float32)
    velocity = torch.zeros_like(weights)
    param = weights.to(device, copy=True)
    optimizer = SelfCheck([param], num_threads=1)
    for step in (1, 2):
        gradient = (_values(param.shape, step, torch.float32) * 8).round()
        param.grad = gradient.to(device)
        update(optimizer)
        weights, velocity = _exact_rule(weights, gradient, velocity, _rounded_root)
    actual = {"weights": param, "velocity": optimizer.state[param]["velocity"]}
    return _compare("a compiled rule", actual, {"weights": weights, "velocity": velocity}, 0.0)


def _exact_rule(
    param: Tensor, grad: Tensor, velocity: Tensor, root: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """With whole numbers for gradients, its sums are exact and each operation rounds once."""
    sums = grad.sum(dim=-1, keepdim=True) + grad.amax(dim=-2, keepdim=True) + grad.sum()
    velocity = velocity * param + grad
    return param - velocity / root(sums.abs() + param * param), velocity


def _rounded_root(values: Tensor) -> Tensor:
    """torch's float32 root need not be correctly rounded."""
    return values.double().sqrt().float()


def _cases(device: torch.device) -> Iterator[_Case]:
    makers = {**_ELEMENTWISE, **_WITH_SUMS}
    if not _C.GPU_IS_PORTABLE and device.type == "cuda" and _lacks_bfloat16_products(device):
        del makers["Muon"]
    for dtype, options in _FORMATS:
        # In any narrower format, rounding hides the order of a float64 sum.
        for_sums = 1e-12 if dtype == torch.float64 else 0.0
        for name, make in makers.items():
            run = functools.partial(_train, make, dtype, options)
            yield _Case(f"{name} on {dtype} with {options}", run, for_sums * (name in _WITH_SUMS))
    for dtype in _DTYPES:
        for_sums = 1e-12 if dtype == torch.float64 else 0.0
        run = functools.partial(_train, FusedAdamW, dtype, {**_MASTER, "max_grad_norm": 1.0})
        yield _Case(f"a step with clipping on {dtype}", run, for_sums)
        run = functools.partial(_train, FusedAdamW, dtype, {"statistics": True})
        yield _Case(f"a step with statistics on {dtype}", run)
        yield _Case(f"norms and scaling of {dtype}", functools.partial(_measure, dtype), for_sums)
        yield _Case(f"noise on {dtype}", functools.partial(_add_noise, dtype))
    yield _Case("converting state", _convert)
    if "Muon" in makers:
        yield _Case("Muon's products", _orthogonalize, 0.1)


def _lacks_bfloat16_products(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) < (8, 0)


@functools.cache
def _values(shape: tuple[int, ...], salt: int, dtype: torch.dtype) -> Tensor:
    """Values of both signs and many sizes, made with exact arithmetic. Do not change them."""
    mixed = (torch.arange(math.prod(shape)) + 7919 * salt + 1) ** 2 * 48271 % 16777213
    return ((mixed - 2**23).double() / (2**23 << mixed % 9)).to(dtype).view(shape)


def _tensors(dtype: torch.dtype, salt: int, device: torch.device) -> list[Tensor]:
    return [_values(shape, salt, dtype).to(device, copy=True) for shape in _SHAPES]


def _take_steps(optimizer: FusedOptimizer, params: list[Tensor]) -> None:
    for step in (1, 2):
        for param in params:
            param.grad = torch.empty_like(param).copy_(_values(param.shape, step, param.dtype))
        update(optimizer)


def _train(
    make: _Maker, dtype: torch.dtype, options: Mapping[str, Any], device: torch.device
) -> _Results:
    params = _tensors(dtype, 0, device)
    groups: list[dict[str, Any]] = [{"params": params[:-1]}, {"params": params[-1:]}]
    if make is _WITH_SUMS["Muon"]:
        groups[1]["use_muon"] = False
    optimizer = make(groups, lr=0.02, weight_decay=0.1, num_threads=1, **options)
    _take_steps(optimizer, params)
    results = _state_of(optimizer, params)
    if optimizer.collects_statistics:
        table = optimizer.statistics()
        results |= {key: table[key] for key in statistics.KEYS}
    return results


def _state_of(optimizer: FusedOptimizer, params: list[Tensor]) -> _Results:
    return {
        f"{key} of shape {tuple(param.shape)}": value
        for param in params
        for key, value in {"weights": param, **optimizer.state.get(param, {})}.items()
    }


def _measure(dtype: torch.dtype, device: torch.device) -> _Results:
    tensors, params = _tensors(dtype, 1, device), _tensors(dtype, 0, device)
    results = {"norm": ops.l2norm(tensors), "norms": ops.l2norm(tensors, per_tensor=True)}
    narrowed = _tensors(torch.bfloat16, 0, device)
    ops.scale_(tensors, 1.7, out=narrowed)
    for param, gradient in zip(params, tensors, strict=True):
        param.grad = gradient
    results["largest value"] = clip_grad_norm_(params, 0.3, math.inf)
    overflow = ops.scale_(torch.full((3,), math.inf, dtype=dtype, device=device), 1.0)
    return {**results, "narrowed": narrowed[0], "clipped": tensors[0], "overflow": overflow}


def _add_noise(dtype: torch.dtype, device: torch.device) -> _Results:
    """Devices draw different numbers, so the results say only whether those were used rightly."""
    start = _values(_SHAPES[0], 0, dtype)
    noisy, noise = (
        start.to(device, copy=True),
        torch.zeros(start.shape, dtype=torch.float32).to(device),
    )
    ops.add_noise_(noise, 1.0, seed=1)
    ops.add_noise_(noisy, 0.5, seed=1)
    expected = (start + 0.5 * noise.cpu()).to(dtype)
    return {"sums": noisy.cpu() == expected, "spread": (noise.cpu().std() - 1).abs() < 0.1}


def _convert(device: torch.device) -> _Results:
    params = _tensors(torch.bfloat16, 0, device)
    wide, narrow = (
        FusedAdamW(params, master_weights=True, state_dtype=state, num_threads=1)
        for state in ("float32", "int8")
    )
    _take_steps(wide, params)
    narrow.load_state_dict(wide.state_dict())
    narrow.set_master_weight(params[0], _values(_SHAPES[0], 3, torch.float32).to(device))
    decoded = narrow.torch_state_dict()["state"][0]
    return {**_state_of(narrow, params), **decoded, "master": narrow.master_weight(params[0])}


def _orthogonalize(device: torch.device) -> _Results:
    """The splits of a transposed matrix go through the kernels that shared matrices do."""
    plain, transposed = torch.zeros((2, 72, 136), dtype=torch.float32, device=device)
    params = [plain, transposed.T]
    groups = [{"params": params[:1]}, {"params": params[1:], "split_sizes": [40, 96]}]
    _take_steps(FusedMuon(groups, num_threads=1), params)
    return {"weights": plain, "split weights": transposed}


def _compare(case: str, actual: _Results, expected: _Results, tolerance: float) -> str:
    for key, right in expected.items():
        ours = actual[key].cpu()
        if torch.equal(ours, right):
            continue
        errors = (ours.double() - right.double()).abs()
        wrong = ~(errors <= tolerance * right.double().abs().max())
        if wrong.any():
            return (
                f"in {case}, {int(wrong.sum())} of {right.numel()} values of {key} differ from the "
                f"CPU's, by up to {float(errors.max()):.3g}"
            )
    return ""


admission.CHECKS.update(built_in_kernels=built_in_kernels, compiled_rules=compiled_rules)
