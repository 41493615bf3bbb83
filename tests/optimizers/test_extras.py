"""Each rule of fused_optim.extras, beside its published implementation in float64."""

import importlib
import pickle
import warnings

import pytest
import torch

from eager import assert_near
from fused_optim import extras
from harness import assert_same, exact, give_grads, parameters, params_of, step_together

pytestmark = pytest.mark.compiler

# Ours, the module and class of theirs, options for both, and options for theirs alone.
PEERS = [
    (extras.CautiousAdamW, "timm.optim.AdamWLegacy", {"eps": 1e-3}, {"caution": True}),
    (extras.StableAdamW, "optimi.StableAdamW", {"eps": 1e-3}, {"foreach": False, "triton": False}),
    (
        extras.AdEMAMix,
        "bitsandbytes.optim.ademamix._ReferenceAdEMAMix",
        {"t_alpha": 3, "t_beta3": 4},
        {},
    ),
    (extras.NovoGrad, "timm.optim.NvNovoGrad", {"grad_averaging": True}, {}),
]


def published(path):
    module, _, name = path.rpartition(".")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip(module.partition(".")[0])
        return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("is_default", [True, False], ids=["defaults", "others"])
@pytest.mark.parametrize(
    ("cls", "path", "others", "own"), PEERS, ids=[p[0].__name__ for p in PEERS]
)
def test_the_published_results(device, cls, path, others, own, is_default):
    options = {"lr": 0.01} if is_default else {"lr": 0.05, "weight_decay": 0.2, **others}
    for param in parameters(device, shapes=[(65, 67), (9000,), ()]):
        # One at a time, because bitsandbytes' schedules compound from one parameter to the next.
        ours = cls([param], **options)
        theirs = published(path)([model := torch.nn.Parameter(exact(param))], **options, **own)
        for scale in (1.0, 0.1, 1.0, 20.0, 1.0):
            give_grads([param], scale)
            model.grad = exact(param.grad)
            ours.step()
            theirs.step()
            assert_near(param, model, 1e-6)


def test_pickles():
    step_together(optimizer := extras.NovoGrad(parameters()))
    step_together(optimizer, twin := pickle.loads(pickle.dumps(optimizer)))
    assert_same(twin, optimizer)
    assert optimizer.state[params_of(optimizer)[0]]["exp_avg_sq"].shape == ()
