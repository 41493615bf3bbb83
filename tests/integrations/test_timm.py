"""timm's factory, with our names beside its own."""

import copy

import pytest
import torch

pytest.importorskip("timm")

import timm.optim
import timm.scheduler

import fused_optim.integrations.timm  # noqa: F401
from fused_optim import FusedMuon
from harness import python, step_together, through_a_file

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


def test_adafactor_follows_eps_and_refuses_betas():
    def after_a_step(name):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(32, 24))
        weight.grad = 0.1 * torch.randn(32, 24)
        timm.optim.create_optimizer_v2([weight], name, lr=0.01, eps=0.01).step()
        return weight

    torch.testing.assert_close(after_a_step("fused-optim-adafactor"), after_a_step("adafactor"))
    with pytest.raises(ValueError, match="Leave out --opt-betas"):
        stepped("fused-optim-adafactor", betas=(0.9, 0.99))


def test_muon_leaves_vectors_and_tokens_to_adamw():
    model, optimizer = stepped("fused-optim-muon", fallback_list=["head.*"])
    assert type(optimizer) is FusedMuon
    with_muon = {n for n, p in model.named_parameters() if "momentum_buffer" in optimizer.state[p]}
    assert with_muon == {
        n for n, p in model.named_parameters() if p.ndim in (2, 4) and not n.startswith("head")
    }


def shaped():
    """In timm's two groups, each with parameters for Muon and for AdamW."""
    torch.manual_seed(0)
    shapes = [(16, 24), (32, 1, 7, 7), (1, 9, 16), (16, 8, 3), (3, 16), (4, 600), (24, 4, 2, 2)]
    decayed, others = (
        [torch.nn.Parameter(torch.randn(s)) for s in each] for each in (shapes, [(16,), (12, 8)])
    )
    return [{"params": others, "weight_decay": 0.0}, {"params": decayed}]


def in_order(groups):
    return [param for group in groups for param in group["params"]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ns_coefficients": "original", "adjust_lr_fn": "original", "eps": 0.1},
        {"ns_coefficients": "polar_express", "ns_steps": 9, "betas": (0.5, 0.6)},
        {"ns_coefficients": "polar_express_safer", "ns_steps": 6},
        {"safety_factor": 1.5, "ns_steps": 2},
    ],
    ids=str,
)
def test_muon_goes_on_from_a_checkpoint_of_timms_own(options):
    theirs = timm.optim.create_optimizer_v2(shaped(), "muon", lr=0.01, weight_decay=0.1, **options)
    step_together(theirs, steps=2)
    expected = in_order(theirs.param_groups)
    params, start = in_order(groups := shaped()), copy.deepcopy(expected)
    ours = timm.optim.create_optimizer_v2(groups, "fused-optim-muon")
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for param, model in zip(params, expected, strict=True):
        param.data.copy_(model)
        param.grad = model.grad = torch.randn_like(model)
    ours.step()
    theirs.step()
    for param, model, origin in zip(params, expected, start, strict=True):
        if theirs.state[model]["use_muon"]:  # both multiply in 16 bits
            assert (param - model).norm() <= 0.05 * (model - origin).norm()
        else:
            torch.testing.assert_close(param, model, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{"fallback_lr_scale": 0.01}, {"nesterov": True}, {"algo": "adamuon"}], ids=str
)
def test_muon_refuses_a_checkpoint_that_it_cannot_follow(options):
    step_together(theirs := timm.optim.create_optimizer_v2(shaped(), "muon", **options))
    ours = timm.optim.create_optimizer_v2(shaped(), "fused-optim-muon")
    with pytest.raises(ValueError, match=f"cannot follow {next(iter(options))}="):
        ours.load_state_dict(theirs.state_dict())


def test_muon_makes_the_groups_of_release_0_2_0_on_request():
    groups = shaped()
    groups[0]["use_fallback"] = True
    optimizer = timm.optim.create_optimizer_v2(groups, "fused-optim-muon", legacy_groups=True)
    assert [
        (group.get("use_fallback", False), [param.ndim for param in group["params"]])
        for group in optimizer.param_groups
    ] == [(True, [2]), (True, [1]), (False, [2, 4, 2, 2, 4]), (True, [3, 3])]


def test_the_launcher_runs_a_script_that_does_not_know_us(tmp_path):
    (tmp_path / "sibling.py").touch()
    (script := tmp_path / "train.py").write_text(
        "import sibling, sys, timm.optim\n"
        "print(timm.optim.get_optimizer_class(sys.argv[2]).__name__)"
    )
    run = python("-m", "fused_optim.integrations.timm", script, "--opt", "fused-optim-adamw")
    assert run.stdout == "FusedAdamW\n"
