"""timm's factory, with our names beside its own."""

import copy

import pytest
import torch

pytest.importorskip("timm")

import timm.optim
import timm.scheduler

import fused_optim.integrations.timm  # noqa: F401
from fused_optim import FusedMuon
from harness import python

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


def small_vit():
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=3, **sizes)


def stepped(name, **options):
    """Given the same gradients, under layer decay and one of timm's schedules."""
    model = small_vit()
    options = {"lr": 0.01, "weight_decay": 0.1, "layer_decay": 0.5, "eps": 1e-6, **options}
    optimizer = timm.optim.create_optimizer_v2(model, name, **options)
    schedule = timm.scheduler.CosineLRScheduler(optimizer, 4)
    for epoch in range(3):
        schedule.step(epoch)
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((name, name) for name in ("adamw", "adagrad", "lamb", "lion", "sgd")),
        pytest.param("cautiousadamw", "cadamw", marks=pytest.mark.compiler),
    ],
)
def test_a_name_gives_the_results_of_timms_own(ours, theirs):
    (model, optimizer), (expected, _) = stepped(f"fused-optim-{ours}"), stepped(theirs)
    assert type(optimizer).__module__.startswith("fused_optim")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", timm.optim.list_optimizers("fused-optim-*"))
def test_every_name_takes_the_scripts_usual_options(name):
    options = {"lr": 0.01, "momentum": 0.9, "eps": 1e-6, "foreach": True, "max_grad_norm": 1.0}
    optimizer = timm.optim.create_optimizer_v2(small_vit(), name, **options)
    assert {group["lr"] for group in copy.deepcopy(optimizer).param_groups} == {0.01}


def test_muon_leaves_vectors_and_tokens_to_adamw():
    model, optimizer = stepped("fused-optim-muon", fallback_list=["head.*"])
    assert type(optimizer) is FusedMuon
    with_muon = {n for n, p in model.named_parameters() if "momentum_buffer" in optimizer.state[p]}
    assert with_muon == {
        n for n, p in model.named_parameters() if p.ndim in (2, 4) and not n.startswith("head")
    }


def test_the_launcher_runs_a_script_that_does_not_know_us(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import sys, timm.optim\nprint(timm.optim.get_optimizer_class(sys.argv[2]).__name__)"
    )
    run = python("-m", "fused_optim.integrations.timm", script, "--opt", "fused-optim-adamw")
    assert run.stdout == "FusedAdamW\n"
