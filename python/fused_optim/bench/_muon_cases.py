"""The cases of Muon and NorMuon. Matrix products set their times, so they run only on request."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _C, FusedMuon
from . import _expected, _peers
from ._case import OURS, Case, Contender
from ._rules import POLAR_EXPRESS, NorMuonRule
from ._timing import Call
from ._workloads import hidden_matrices

_MUON: dict[str, Any] = {"lr": 0.5, "weight_decay": 0.01}
# dion's iteration and gain, which it does not let its caller change.
_DIONS: dict[str, Any] = {"ns_coefficients": POLAR_EXPRESS, "adjust_lr_fn": "spectral_unclamped"}
# Those steeper polynomials magnify the rounding more than Muon's usual one does.
_OF_POLAR_EXPRESS = 0.1


def _case(
    title: str,
    contenders: dict[str, Contender],
    expected: Callable[[list[Tensor]], Iterable[Tensor]],
    variants: tuple[str, ...] = (),
    tolerance: float = 0.05,
) -> Case:
    # A step moves the weights by about their size, along a direction made in bfloat16.
    return Case(
        title,
        28,
        contenders,
        expected,
        tolerance=tolerance,
        variants=variants,
        by_default=False,
        select=hidden_matrices,
    )


def _muon_case(title: str, beside_torch: dict[str, Contender]) -> Case:
    contenders = {"torch": lambda params: torch.optim.Muon(params, **_MUON).step, **beside_torch}
    return _case(title, contenders, lambda params: _expected.muon(params, **_MUON))


def _muon_on_cublas(params: list[Tensor]) -> Call:
    """As on a GPU that is no Hopper."""
    optimizer = FusedMuon(params, **_MUON)

    def step() -> None:
        _C.use_symmetric_kernel(_C.SymmetricKernelUse.NEVER)
        try:
            optimizer.step()
        finally:
            _C.use_symmetric_kernel(_C.SymmetricKernelUse.WHERE_IT_GAINS)

    return step


def _normuon(params: list[Tensor]) -> Call:
    return FusedMuon(params, **_MUON, **_DIONS, beta2=0.95, cautious_weight_decay=True).step


def _normuon_result(params: list[Tensor]) -> Iterator[Tensor]:
    return _expected.normuon(params, POLAR_EXPRESS, **_MUON)


def _dion(**options: bool) -> Contender:
    def start(params: list[Tensor]) -> Call:
        own = {"nesterov": True, "cautious_wd": True, **_MUON, **options}
        return _peers.published("dion:NorMuon", params, **own).step

    return start


def _nanochat(params: list[Tensor]) -> Call:
    """It stacks the matrices of each shape. Its gain is never below 1, and scales its decay too."""
    groups = []
    for shape, alike in itertools.groupby(sorted(params, key=Tensor.size), Tensor.size):
        gain = math.sqrt(shape[0] / shape[1])
        rates = {"lr": _MUON["lr"] * min(gain, 1), "weight_decay": _MUON["weight_decay"] / gain}
        own = {"kind": "muon", "momentum": 0.95, "ns_steps": 5, "beta2": 0.95}
        groups.append({"params": list(alike), **rates, **own})
    return _peers.published("nanochat.optim:MuonAdamW", groups).step


CASES = {
    "muon": _muon_case(
        "Muon",
        {
            "gram_newton_schulz": lambda params: _peers.gram_muon(params, **_MUON).step,
            OURS: lambda params: FusedMuon(params, **_MUON).step,
        },
    ),
    "muon-cublas": _muon_case("Muon without our symmetric kernel", {OURS: _muon_on_cublas}),
    "normuon": _case(
        "NorMuon with cautious decay",
        {
            "dion": _dion(),
            "dion triton": _dion(use_triton=True),
            "dion gram": _dion(use_triton=True, use_gram_newton_schulz=True),
            "nanochat": _nanochat,
            OURS: _normuon,
        },
        _normuon_result,
        variants=("dion gram", "nanochat"),  # other coefficients, and further steps
        tolerance=_OF_POLAR_EXPRESS,
    ),
    "normuon-rule": _case(
        "NorMuon with cautious decay, as a @rule",
        {"built-in": _normuon, OURS: lambda params: NorMuonRule(params, **_MUON).step},
        _normuon_result,
        tolerance=_OF_POLAR_EXPRESS,
    ),
}
