"""Every optimizer, Muon and a rule included, as a function of plain parameters and options."""

import functools

import pytest

import rules
from fused_optim import FusedAdafactor, FusedMuon
from fused_optim.compat import deepspeed
from harness import KINDS


def muon(params, **options):
    params = list(params)
    matrices, others = ([p for p in params if (p.ndim == 2) == wanted] for wanted in (True, False))
    return FusedMuon(
        [{"params": matrices}, {"params": others, "use_muon": False}], lr=0.02, **options
    )


MAKERS = [
    *(pytest.param(kind, id=kind.name) for kind in KINDS),
    pytest.param(muon, id="muon"),
    pytest.param(functools.partial(FusedAdafactor, weight_decay=0.1), id="adafactor"),
    pytest.param(functools.partial(rules.AdamW, lr=0.01), id="rule", marks=pytest.mark.compiler),
    pytest.param(functools.partial(deepspeed.FusedLamb, lr=0.01), id="deepspeed-lamb"),
]
every_optimizer = pytest.mark.parametrize("make", MAKERS)
