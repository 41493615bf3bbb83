"""Prodigy, the schedule-free optimizers and CAME, beside their own packages in real training."""

import copy
import importlib
import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from fused_optim import convert, extras, offload_weights
from fused_optim.distributed import load_optimizer
from harness import (
    MODES,
    assert_same,
    clones,
    parameters,
    params_of,
    snapshot,
    step_together,
    through_a_file,
)

pytestmark = pytest.mark.compiler

PLUS = "ProdigyPlusScheduleFree"
PACKAGES = {
    PLUS: "prodigyplus",
    "Prodigy": "prodigyopt",
    "AdamWScheduleFree": "schedulefree",
    "CAME": "came_pytorch",
}
USUAL = {PLUS: {}, "Prodigy": {}, "AdamWScheduleFree": {"lr": 0.01}, "CAME": {"lr": 1e-3}}
# Another value for each argument.
OTHERS = {
    PLUS: [
        *({"lr": 0.5}, {"betas": (0.8, 0.9)}, {"beta3": 0.9}, {"eps": 1e-3}, {"d0": 1e-4}),
        *({"weight_decay": 0.1}, {"weight_decay": 0.01, "weight_decay_by_lr": False}),
        *({"d_coef": 0.9}, {"d_limiter": False}, {"prodigy_steps": 40}, {"schedulefree_c": 20}),
        *({"split_groups": False}, {"factored": False}, {"use_bias_correction": True}),
        *({"use_stableadamw": False}, {"stochastic_rounding": False}),
    ],
    "Prodigy": [
        *(
            {"lr": 0.5},
            {"betas": (0.8, 0.9)},
            {"betas": (0.0, 0.99)},
            {"beta3": 0.9},
            {"eps": 1e-3},
        ),
        *({"weight_decay": 0.1}, {"weight_decay": 0.1, "decouple": False}, {"d0": 1e-4}),
        *({"use_bias_correction": True}, {"safeguard_warmup": True}, {"d_coef": 0.5}),
        {"growth_rate": 1.05},
    ],
    "AdamWScheduleFree": [
        *({"lr": 0.003}, {"betas": (0.8, 0.9)}, {"eps": 1e-3}, {"weight_decay": 0.1}),
        *({"warmup_steps": 30}, {"r": 0.5}, {"weight_lr_power": 1.0}, {"foreach": False}),
    ],
    "CAME": [
        *({"lr": 3e-4}, {"eps": (1e-6, 1e-4)}, {"clip_threshold": 0.5}, {"weight_decay": 0.1}),
        {"betas": (0.8, 0.9, 0.99)},
    ],
}
_USES = ("speed", "cautious", "grams", "adopt", "orthograd", "focus")
REFUSED = {
    "Prodigy": [{"slice_p": 11}, {"fsdp_in_use": True}],
    PLUS: [
        *({"factored_fp32": False}, {"use_schedulefree": False}, {"split_groups_mean": True}),
        *({"fused_back_pass": True}, *({f"use_{name}": True} for name in _USES)),
    ],
}
every_name = pytest.mark.parametrize("name", PACKAGES)


def theirs(name):
    pytest.importorskip(PACKAGES[name])
    return getattr(importlib.import_module(PACKAGES[name]), name)


class Run:
    """A small network that learns a function, at a rate that rises from zero and then falls."""

    def __init__(self, cls, device="cpu", dtype=None, prepare=lambda model: None, **options):
        # prodigy-plus-schedule-free does not support float64, and says so.
        dtype = dtype or (torch.float32 if cls.__name__ == PLUS else torch.float64)
        self.errors = (1e-7, 1e-6)  # of the weights, and relative to the state in the groups
        if cls.__name__ == PLUS:
            # Its estimate has sums in bfloat16. Where a gradient's last bit tips a rounding, `d`
            # moves by up to 1%, in the original too. Only the CPU has the same bits in each run.
            self.errors = (1e-5, 1e-4) if device == "cpu" else (2e-2, 2e-2)
        torch.manual_seed(0)
        layers = (
            nn.Conv1d(2, 8, 3),
            nn.Flatten(),
            nn.Tanh(),
            nn.Linear(48, 96),
            nn.Tanh(),
            nn.Linear(96, 2),
        )
        self.model = nn.Sequential(*layers).to(device, dtype)
        nn.init.zeros_(self.model[-1].weight)  # as in LoRA, so that other gradients start at zero
        prepare(self.model)
        params, self.steps, self.losses = list(self.model.parameters()), 0, []
        groups = [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.0}]
        self.optimizer = cls(groups, **USUAL[cls.__name__] | options)
        self.rate = self.optimizer.defaults["lr"]

    def train(self, steps):
        getattr(self.optimizer, "train", lambda: None)()
        for _ in range(steps):
            self.steps += 1
            for group in self.optimizer.param_groups:
                group["lr"] = self.rate * min((self.steps - 1) / 5, 1 - self.steps / 500)
            x = torch.randn(32, 2, 8, generator=torch.Generator().manual_seed(self.steps))
            x = x.to(self.model[0].weight)
            self.model.zero_grad()
            (loss := (self.model(x) - x[:, 0, :2].sin()).square().mean()).backward()
            self.optimizer.step()
            self.losses.append(loss.item())
        getattr(self.optimizer, "eval", lambda: None)()
        return self

    def assert_near(self, other):
        torch.testing.assert_close(
            self.model.state_dict(), other.model.state_dict(), rtol=0, atol=self.errors[0]
        )
        for ours, group in zip(
            self.optimizer.param_groups, other.optimizer.param_groups, strict=True
        ):
            for key in group.keys() & {
                "d",
                "d_max",
                "d_hat",
                "k",
                "weight_sum",
                "scheduled_lr",
                "effective_lr",
                "d_prev",
            }:
                assert float(ours[key]) == pytest.approx(float(group[key]), rel=self.errors[1])


@every_name
def test_hundreds_of_steps_with_the_defaults(device, name):
    ours = Run(getattr(extras, name), device).train(300)
    ours.assert_near(Run(theirs(name), device).train(300))
    assert ours.losses[-1] < 0.1 * ours.losses[0]


@pytest.mark.parametrize(("name", "options"), [(n, o) for n in OTHERS for o in OTHERS[n]], ids=str)
def test_each_argument(name, options):
    steps = 15 if "d_limiter" in options else 60  # without the limit, a rounding soon tips
    ours, original = (Run(cls, **options) for cls in (getattr(extras, name), theirs(name)))
    ours.train(steps).assert_near(original.train(steps))


@every_name
def test_every_argument_is_followed_or_refused(name):
    ours, given = (
        inspect.signature(cls).parameters for cls in (getattr(extras, name), theirs(name))
    )
    tried = {key for options in OTHERS[name] + REFUSED.get(name, []) for key in options}
    assert tried == given.keys() - {"params"}
    shared = [key for key in given if key not in ("foreach", "stochastic_rounding")]
    usual = {key: given[key].default for key in shared if (name, key) != ("CAME", "lr")}
    assert {key: ours[key].default for key in usual} == usual
    assert list(ours)[: len(shared)] == shared
    for options in REFUSED.get(name, []):
        with pytest.raises(ValueError, match=f"cannot follow {min(options)}"):
            Run(getattr(extras, name), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Prodigy", {"d0": 0}),
        ("Prodigy", {"eps": 0}),
        ("CAME", {"clip_threshold": 0}),
        ("AdamWScheduleFree", {"betas": (0, 0.9)}),
    ],
)
def test_a_value_that_would_be_divided_by(name, options):
    with pytest.raises(ValueError, match="must be above 0"):
        Run(getattr(extras, name), **options)


@pytest.mark.parametrize("options", [{}, {"betas": (0.0, 0.99)}], ids=["usual", "no-mean"])
@pytest.mark.parametrize("way", ["load", "convert"])
@every_name
def test_going_on_from_the_package(name, way, options):
    options = options if name == "Prodigy" else {}
    unbroken, ours = (Run(theirs(name), **options).train(30) for _ in range(2))
    if way == "load":
        saved = through_a_file(ours.optimizer.state_dict())
        groups = [{"params": group["params"]} for group in ours.optimizer.param_groups]
        ours.optimizer = getattr(extras, name)(groups, **USUAL[name])
        ours.optimizer.load_state_dict(saved)
    else:  # the old object forwards to the new one
        assert type(convert(ours.optimizer)) is getattr(extras, name)
    ours.train(30).assert_near(unbroken.train(30))


@pytest.mark.parametrize("mode", ["master-bf16", "stochastic-int8", "offloaded-to-cpu"])
@every_name
def test_each_precision_learns_as_well(offloading, name, mode):
    cls, (dtype, options) = getattr(extras, name), MODES[mode]
    narrow = Run(cls, offloading, dtype, max_grad_norm=1.0, **options).train(200)
    wide = Run(cls, offloading, torch.float32, max_grad_norm=1.0).train(200)
    assert sum(narrow.losses[-50:]) < 1.25 * sum(wide.losses[-50:])


@every_name
def test_weights_on_the_host(name):
    cls = getattr(extras, name)
    hosted = Run(cls, dtype=torch.float32, prepare=lambda model: offload_weights(model, "cpu"))
    hosted.train(20).assert_near(Run(cls, dtype=torch.float32).train(20))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("way", ["from the start", "from a checkpoint"])
def test_prodigy_plus_factors_the_two_largest_dimensions(offloading, layout, way):
    shapes = [
        (40, 8, 3, 3),
        (8, 40, 3, 3),
        (32, 32, 1, 1),
        (40, 4, 1, 1),
        (2, 3, 33, 5),
        (2, 3, 5, 33),
    ]
    shapes += [(31, 31), (5, 6, 3, 3), (64, 1), (1, 64), (3, 40, 50), (50, 3, 1)]
    params = parameters(offloading, shapes=shapes)
    original, own = theirs(PLUS)(params, d0=1e-3), clones(params)
    if way == "from a checkpoint":
        step_together(original, steps=3)
        own = clones(params)
    for param in (each for each in own if each.ndim == 4):
        param.data = param.data.contiguous(memory_format=layout)
    ours = extras.ProdigyPlusScheduleFree(own, d0=1e-3, offload={"gpu_state_bytes": 30000})
    ours.load_state_dict(through_a_file(original.state_dict()))
    step_together(original, ours, steps=4)
    torch.testing.assert_close(own, params)
    for key in ("d", "d_numerator", "d_denom"):
        expected = pytest.approx(original.param_groups[0][key], rel=1e-3)
        assert float(ours.param_groups[0][key]) == expected


def test_a_new_group_joins_a_shared_estimate(device):
    run = Run(extras.ProdigyPlusScheduleFree, device, split_groups=False).train(30)
    run.optimizer.add_param_group({"params": parameters(device)})
    first, *others = (float(group["d"]) for group in run.train(2).optimizer.param_groups)
    assert others == [first, first]
    assert first > 1e-5


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({}, "random_id_philoxv1"),
        ({"stochastic_rounding": True}, "random_id_philoxv1"),
        ({"stochastic_rounding": False}, "master_low16v1"),
        ({"master_weights": True}, "master_low16v1"),
    ],
)
@pytest.mark.parametrize("is_converted", [False, True])
def test_how_prodigy_plus_rounds_bfloat16(options, key, is_converted):
    params = parameters(dtype=torch.bfloat16)
    if is_converted:
        optimizer = convert(theirs(PLUS)(params), **options)
    else:
        optimizer = extras.ProdigyPlusScheduleFree(params, **options)
    step_together(optimizer)
    assert optimizer.state[params[0]].keys() & {"random_id_philoxv1", "master_low16v1"} == {key}


@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_is_refused_cannot_be_set_later(name):
    run = Run(getattr(extras, name))
    run.optimizer.param_groups[1].update(REFUSED[name][0])
    with pytest.raises(ValueError, match=r"cannot follow .* in group 1"):
        run.train(1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@every_name
def test_going_on_from_a_distributed_checkpoint_of_the_package(name, tmp_path):
    unbroken, ours = (Run(theirs(name)).train(30) for _ in range(2))
    dcp.save(
        {"optimizer": get_optimizer_state_dict(ours.model, ours.optimizer)}, checkpoint_id=tmp_path
    )
    groups = [{"params": group["params"]} for group in ours.optimizer.param_groups]
    ours.optimizer = getattr(extras, name)(groups, **USUAL[name])
    load_optimizer(ours.model, ours.optimizer, tmp_path)
    ours.train(30).assert_near(unbroken.train(30))


def test_groups_that_share_an_estimate_must_agree_on_it():
    run = Run(extras.ProdigyPlusScheduleFree, split_groups=False)
    run.optimizer.param_groups[1]["d_coef"] = 2.0
    with pytest.raises(ValueError, match="differ in `d_coef`"):
        run.train(1)


def schedule_free(params, **options):
    return extras.AdamWScheduleFree(params, lr=0.05, **options)


def prodigy_plus(params, **options):
    return extras.ProdigyPlusScheduleFree(params, d0=0.05, **options)


each_with_modes = pytest.mark.parametrize("make", [schedule_free, prodigy_plus])


def trained(device, mode, make=schedule_free):
    dtype, options = MODES[mode]
    optimizer = make(parameters(device, dtype, [(65, 67), (5, 7)]), **options)
    optimizer.train()
    step_together(optimizer, steps=4)
    return optimizer


each_mode = pytest.mark.parametrize(
    "mode", ["int8", "master-int4", "master-bf16", "stochastic-int8", "offloaded-to-cpu"]
)


@each_mode
@each_with_modes
def test_evaluating_leaves_no_trace(offloading, mode, make):
    before = snapshot(optimizer := trained(offloading, mode, make))
    masters = [optimizer.master_weight(param) for param in params_of(optimizer)]
    for _ in range(2):
        optimizer.eval()
    for param, y in zip(params_of(optimizer), masters, strict=True):
        x = y.lerp(optimizer.state_of(param)["z"].to(y), 1 - 1 / 0.9)
        torch.testing.assert_close(param.detach(), x.to(param.dtype))
    with pytest.raises(RuntimeError, match="evaluation mode"):
        optimizer.step()
    for _ in range(2):
        optimizer.train()
    assert_same(optimizer, before)


@each_mode
@pytest.mark.parametrize("saved_in", ["train", "eval"])
@each_with_modes
def test_a_checkpoint_of_either_mode_resumes_exactly(offloading, mode, saved_in, make):
    getattr(unbroken := trained(offloading, mode, make), saved_in)()
    resumed = make(clones(params_of(unbroken)), **MODES[mode][1])
    resumed.load_state_dict(through_a_file(unbroken.state_dict(), "cpu"))
    for optimizer in (twin := copy.deepcopy(unbroken)), unbroken, resumed:
        optimizer.train()
    step_together(unbroken, resumed, twin, steps=2)
    assert_same(resumed, unbroken)
    assert_same(twin, unbroken)


def test_weights_that_are_set_in_evaluation_mode_count():
    (optimizer := trained("cpu", "int8")).eval()
    param = params_of(optimizer)[0]
    param.data[0] = 3.0
    optimizer.train()
    optimizer.eval()
    torch.testing.assert_close(param.data[0], torch.full((67,), 3.0))


def test_it_starts_in_evaluation_mode_and_state_that_is_only_made_changes_nothing():
    optimizer = schedule_free(params := parameters())
    before = clones(params)
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"), optimizer.step_in_backward():
        pass
    optimizer.init_state()
    optimizer.train()
    optimizer.eval()
    assert_same(params, before)


def test_a_schedule_free_step_in_backward():
    early = copy.deepcopy(plain := trained("cpu", "int8"))
    for _ in range(2):
        for optimizer in plain, early:
            optimizer.zero_grad()
        sum(param.square().sum() for param in params_of(plain)).backward()
        plain.step()
        with early.step_in_backward():
            sum(param.square().sum() for param in params_of(early)).backward()
    assert_same(early, plain)


def test_a_first_d_that_is_given_to_convert():
    ours = Run(theirs("Prodigy"))
    convert(ours.optimizer, d0=1e-3)
    ours.train(10).assert_near(Run(theirs("Prodigy"), d0=1e-3).train(10))
