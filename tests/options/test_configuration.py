"""Options as configuration files, schedulers and other libraries hand them over."""

import enum
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import rules
from fused_optim import CPUAdam, CPUAdamW, FusedAdamW, FusedLAMB, FusedMuon, HybridAdam
from harness import (
    ADAGRAD,
    ADAMW,
    LAMB,
    LION,
    SGD,
    Trial,
    assert_same,
    clones,
    parameters,
    params_of,
    snapshot,
    step_together,
    through_a_file,
)


def test_a_dtype_does_not_stop_a_state_dict_from_being_moved_to_the_host(kind):
    model = torch.nn.Linear(4, 4)
    optimizer = kind([{"params": [model.weight]}], state_dtype=torch.bfloat16)
    optimizer.add_param_group({"params": [model.bias], "state_dtype": torch.int8})
    optimizer.param_groups[1]["state_dtype"] = torch.float32
    step_together(optimizer)
    saved = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(cpu_offload=True))
    assert [group["state_dtype"] for group in saved["param_groups"]] == ["bfloat16", "float32"]


def test_hydras_containers_and_numpys_numbers_become_plain():
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"betas": [0.5, 0.75], "tags": {"a": [1]}})
    odd = {
        "lr": np.float32(0.25),
        "betas": config.betas,
        "eps": Fraction(1, 8),
        "seed": np.int64(3),
    }
    name = enum.Enum("Name", {"BODY": "body"}, type=str).BODY
    groups = [{"params": parameters(), "tags": config.tags, "name": name}]
    optimizer = FusedAdamW(groups, amsgrad=np.bool_(True), **odd)
    assert type(optimizer.param_groups[0]["betas"]) is type(optimizer.defaults["betas"]) is tuple
    optimizer.param_groups[0]["weight_decay"] = np.cos(0.0) / 2  # as a scheduler writes it
    plain = FusedAdamW(clones(params_of(optimizer)), 0.25, (0.5, 0.75), 0.125, 0.5, True, seed=3)
    step_together(optimizer, plain)
    assert_same(optimizer, plain)
    [group] = through_a_file(optimizer.state_dict())["param_groups"]
    assert group == {**plain.state_dict()["param_groups"][0], "tags": {"a": [1]}, "name": "body"}

    coefficients = omegaconf.OmegaConf.create([3.0, -4.0, 2.0])
    muon = FusedMuon(parameters(shapes=[(2, 2)]), ns_coefficients=coefficients)
    assert through_a_file(muon.state_dict())["param_groups"][0]["ns_coefficients"] == (3, -4, 2)


def test_a_mapping_that_has_every_attribute_as_axolotls_does():
    mapping = type("Attributes", (dict,), {"__getattr__": dict.get})(part="body")
    [group] = FusedAdamW([{"params": parameters(), "tags": mapping}]).state_dict()["param_groups"]
    assert (type(group["tags"]), group["tags"]) == (dict, {"part": "body"})


@pytest.mark.parametrize(
    ("spelling", "key"),
    [
        *((name, "exp_avg_bf16v1") for name in ("bf16", "BF16", "torch.bfloat16", "BFloat16")),
        *((name, "exp_avg") for name in (None, "fp32", "float")),
        ("INT8", "exp_avg_q8v1"),
    ],
)
def test_spellings_of_state_dtype(spelling, key):
    params = parameters(shapes=[(4096,)] * 3)
    optimizer = ADAMW(params[:1], state_dtype=spelling)
    optimizer.add_param_group({"params": params[1:2], "state_dtype": spelling})
    optimizer.add_param_group({"params": params[2:]})
    optimizer.param_groups[2]["state_dtype"] = spelling
    step_together(optimizer)
    assert all(key in optimizer.state[param] for param in params)


@pytest.mark.parametrize("cls", [FusedAdamW, CPUAdam, CPUAdamW, FusedLAMB, rules.AdamW])
def test_an_unknown_keyword_names_the_class(cls):
    with pytest.raises(TypeError, match=rf"^{cls.__name__}\W.*'foo'"):
        cls(parameters(), foo=1)


def test_lamb_maximizes(device):
    Trial(LAMB, parameters(device), maximize=True).run()


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
def test_a_schedule_that_misses_zero_by_a_rounding_error(kind, key):
    optimizer = kind(params := parameters())
    exact = kind(clones(params), **{key: 0.0})
    optimizer.param_groups[0][key] = -2e-17
    optimizer.load_state_dict(optimizer.state_dict())
    step_together(optimizer, exact)
    assert_same(optimizer, exact)
    optimizer.param_groups[0][key] = -1e-8
    with pytest.raises(ValueError, match="at least 0"):
        optimizer.step()


@pytest.mark.parametrize("alias", ["adam_w_mode", "adamw_mode"])
def test_the_decay_mode_is_obeyed_under_any_name_and_at_any_time(alias):
    options = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.5}
    expected = FusedAdamW(params := parameters(), decoupled_weight_decay=False, **options)
    muon = FusedMuon([{"params": clones(params), "use_muon": False, alias: False, **options}])
    edited = FusedAdamW(clones(params), **options)
    edited.param_groups[0][alias] = False
    step_together(expected, muon, edited, steps=2)
    assert_same(muon, expected)
    assert_same(edited, expected)


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (LION, {"adam_w_mode": False}),
        (FusedMuon, {"decoupled_weight_decay": False}),
        (SGD, {"decoupled_weight_decay": True}),
        (ADAGRAD, {"adamw_mode": True}),
        (LAMB, {"amsgrad": True}),
    ],
    ids=str,
)
def test_another_optimizers_option_that_cannot_be_obeyed_raises(make, option):
    with pytest.raises(ValueError, match="can only do"):
        make([{"params": parameters(shapes=[(2, 2)]), **option}])


@pytest.mark.parametrize("cls", [FusedAdamW, HybridAdam])
@pytest.mark.parametrize(
    "option", [{"offload_compute": "nonsense"}, {"offload_compute": "gpu"}, {"gpu_state_bytes": 5}]
)
def test_a_group_cannot_choose_where_its_state_is(cls, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        cls([{"params": parameters(), **option}])
    before = snapshot(optimizer := cls(parameters()))
    optimizer.param_groups[0].update(option)
    with pytest.raises(ValueError, match=next(iter(option))):
        step_together(optimizer)
    assert_same(optimizer, before)


def test_a_group_may_repeat_where_the_constructor_put_its_state(tmp_path):
    options = {"offload_compute": "cpu", "state_dir": str(tmp_path)}
    step_together(optimizer := CPUAdam([{"params": parameters(), **options}], **options))
    assert optimizer.memory_report()["by_memory"]["file"] > 0


def test_a_group_for_each_tensor(kind, device):
    """The groups differ in one option, in several, and in keys that are no options."""
    groups = [
        {"params": parameters(device, shapes=[(3,)]), "lr": 2**-4 + at / 4096, "name": str(at)}
        for at in range(900)
    ]
    for at, group in enumerate(groups):
        group["weight_decay"] = at / 1024 if at < 70 else (0.0, 0.125)[at % 2]
        group["maximize"] = at % 100 == 99
    Trial(kind, groups).run(steps=1)
