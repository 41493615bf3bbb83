"""Checkpoints in every format of state."""

import pytest
import torch

from fused_optim import FusedAdamW
from harness import (
    ADAMW,
    MODES,
    MOMENTUM,
    NAN,
    ROOT,
    STATEFUL,
    assert_converted,
    assert_same,
    clones,
    give_grads,
    in_mode,
    parameters,
    params_of,
    snapshot,
    step_together,
    through_a_file,
    twin_of,
)

FIXTURES = sorted(ROOT.glob("tests/checkpoints/*.pt"))


def trained(kind, mode, device="cpu"):
    optimizer = in_mode(kind, mode, device)
    step_together(optimizer, steps=3)
    return optimizer


def test_resuming_equals_the_unbroken_run(kind, mode, device):
    unbroken = trained(kind, mode, device)
    resumed = twin_of(unbroken, kind, mode)
    resumed.load_state_dict(through_a_file(unbroken.state_dict(), "cpu"))
    assert_same(resumed, unbroken)
    step_together(unbroken, resumed, steps=3)
    assert_same(resumed, unbroken)


@pytest.mark.parametrize("kind", STATEFUL, ids=str)
def test_any_format_loads_into_any_other(kind, mode, device):
    saver = trained(kind, mode)
    expected = saver.torch_state_dict()["state"]
    loaders = [in_mode(kind, other, device) for other in MODES]
    loaders.append(kind(clones(params_of(saver), device), master_weights=False))
    for loader in loaders:
        step_together(loader)
        keys, groups = [set(entry) for entry in loader.state.values()], dict(loader.param_groups[0])
        loader.load_state_dict(saver.state_dict())
        assert [set(entry) for entry in loader.state.values()] == keys
        for key in ("master_weights", "stochastic_rounding", "state_dtype"):
            assert loader.param_groups[0].get(key) == groups.get(key)
        loaded = loader.torch_state_dict("cpu")["state"]
        assert_converted(loaded, expected, loader.defaults.get("state_dtype"))
        step_together(loader)


def test_a_master_survives_a_change_of_state_dtype():
    saver = trained(ADAMW, "master-int8")
    loader = twin_of(saver, ADAMW, "master")
    loader.load_state_dict(saver.state_dict())
    assert_same(*([o.master_weight(p) for p in params_of(o)] for o in (saver, loader)))


@pytest.mark.parametrize("coded", ["int8", "int4"])
def test_coded_state_loads_into_a_parameter_of_another_layout(device, coded):
    saver = trained(ADAMW, coded, device)
    loader = ADAMW([p.detach().T.contiguous().T for p in params_of(saver)])
    loader.load_state_dict(saver.state_dict())
    assert_same(loader.state_dict()["state"], saver.torch_state_dict()["state"])


@pytest.mark.parametrize(("kind", "cls"), [(ADAMW, torch.optim.AdamW), (MOMENTUM, torch.optim.SGD)])
def test_to_torch_and_back(kind, cls, mode, device):
    ours = trained(kind, mode, device)
    exported, before = through_a_file(ours.torch_state_dict()), snapshot(ours)
    assert {v.dtype for entry in exported["state"].values() for v in entry.values()} == {
        torch.float32
    }
    assert (
        exported["param_groups"][0].keys()
        == cls(parameters()).state_dict()["param_groups"][0].keys()
    )

    theirs = cls([ours.master_weight(param) for param in params_of(ours)])
    theirs.load_state_dict(ours.torch_state_dict())
    wide = kind(clones(params_of(theirs)))
    wide.load_state_dict(ours.state_dict())
    step_together(theirs, wide)
    torch.testing.assert_close(params_of(theirs), params_of(wide))
    assert_same(ours, before)

    ours.load_state_dict(theirs.state_dict())
    loaded, expected = ours.torch_state_dict(device)["state"], theirs.state_dict()["state"]
    assert_converted(loaded, expected, ours.defaults.get("state_dtype"))


def test_a_bfloat16_checkpoint_of_torchs_loads_exactly(device):
    theirs = torch.optim.AdamW(parameters(device, torch.bfloat16))
    step_together(theirs, steps=2)
    ours = FusedAdamW(clones(params_of(theirs)), state_dtype=torch.bfloat16)
    ours.load_state_dict(theirs.state_dict())
    saved, expected = ours.state_dict()["state"][0], theirs.state_dict()["state"][0]
    assert_same(saved["exp_avg_sq_bf16v1"], expected["exp_avg_sq"])


def test_torch_gets_no_buffer_from_a_skipped_first_step():
    optimizer = MOMENTUM(parameters(), skip_nonfinite=True)
    give_grads(params_of(optimizer), NAN)
    optimizer.step()
    assert optimizer.torch_state_dict()["state"] == {0: {}, 1: {}, 2: {}}


def renamed(old, new):
    return lambda entry: entry.update({new: entry.pop(old)})


def changed(key, change):
    return lambda entry: entry.update({key: change(entry[key])})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (renamed("exp_avg_q8v1", "exp_avg_q8v2"), "does not know format q8v2"),
        (renamed("exp_avg_sq_q8v1", "exp_avg_sq_q2v1"), "does not know format q2v1"),
        (renamed("master_low16v1", "master_low16v2"), "does not know format low16v2"),
        (renamed("random_id_philoxv1", "random_id_philoxv2"), "does not know format philoxv2"),
        (lambda entry: entry.pop("exp_avg_q8v1_scales"), "exp_avg_q8v1_scales.* must be a tensor"),
        (lambda entry: entry.update(exp_avg=torch.zeros(65, 67)), "two formats"),
        (changed("exp_avg_q8v1_scales", lambda value: value[1:]), "has 136 elements; expected 137"),
        (changed("exp_avg_q8v1", torch.Tensor.bfloat16), "expected torch.uint8"),
        (changed("master_low16v1", torch.Tensor.bfloat16), "expected torch.int16"),
        (changed("master_low16v1", torch.Tensor.t), r"shape \(67, 65\)"),
    ],
)
def test_a_newer_or_damaged_format_is_refused_by_name(damage, message):
    checkpoint = trained(ADAMW, "master-int8").state_dict()
    damage(checkpoint["state"][0])
    optimizer = trained(ADAMW, "master-int8")
    before = snapshot(optimizer)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(optimizer, before)


def test_every_format_has_a_fixture():
    saved = [torch.load(file, weights_only=True)["optimizer"]["state"][0] for file in FIXTURES]
    in_use = [entry for mode in MODES for entry in trained(ADAMW, mode).state.values()]
    assert set().union(*saved) >= set().union(*in_use)


@pytest.mark.parametrize("file", FIXTURES, ids=lambda file: file.stem)
def test_released_checkpoints_open_whole_and_go_on_as_they_did(file, device):
    saved = torch.load(file, weights_only=True)
    [kind] = [kind for kind in STATEFUL if kind.name == saved["kind"]]
    param = saved["weights"].to(device)
    optimizer = kind([param], **saved["options"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(optimizer.torch_state_dict()["state"], saved["plain state"])
    assert_same(optimizer.master_weight(param), saved["master"])
    param.grad = param.flip(0)
    optimizer.step()
    is_kept = torch.ones_like(saved["weights"], dtype=torch.bool)
    if saved["options"].get("state_dtype") == "int4":
        # The writer did not cut back a first moment beyond Adam's bound, which is 7.7 at step 4.
        [state] = saved["plain state"].values()
        is_kept = state["exp_avg"].abs() <= 7.7 * state["exp_avg_sq"].sqrt()
        assert is_kept.float().mean() > 0.99
    assert_same(param.cpu()[is_kept], saved["next weights"][is_kept])
