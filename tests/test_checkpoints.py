import copy

import pytest
import torch

from fused_optim import CPUAdamW, FusedAdam, FusedAdamW
from harness import (
    ADAMW,
    KINDS,
    LAMB,
    LION,
    MOMENTUM,
    NAN,
    STATEFUL,
    assert_same,
    clones,
    parameters,
    params_of,
    snapshot,
    step_together,
    through_a_file,
)


def trained(kind, params, **options):
    optimizer = kind(params, **options)
    step_together(optimizer, steps=3)
    return optimizer


@pytest.mark.parametrize("map_location", [None, "cpu"])
def test_resuming_equals_the_unbroken_run(kind, device, dtype, map_location):
    unbroken = trained(kind, parameters(device, dtype), lr=torch.tensor(0.03, device=device))
    resumed = kind(clones(params_of(unbroken)), lr=torch.tensor(1.0, device=device))
    resumed.load_state_dict(through_a_file(unbroken.state_dict(), map_location))
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert resumed.param_groups[0]["lr"].device.type == device
    step_together(unbroken, resumed, steps=3)
    assert_same(resumed, unbroken)


def test_a_checkpoint_moves_between_classes_and_devices(device):
    unbroken = trained(FusedAdamW, parameters(device))
    resumed = CPUAdamW(clones(params_of(unbroken), "cpu"))
    resumed.load_state_dict(unbroken.state_dict())
    step_together(unbroken, resumed, steps=3)
    assert_same(resumed, unbroken)


def test_the_callers_dict_is_neither_aliased_nor_changed(kind, device):
    checkpoint = trained(kind, parameters(device)).state_dict()
    before = copy.deepcopy(checkpoint)
    optimizer = kind(parameters(device))
    optimizer.load_state_dict(checkpoint)
    step_together(optimizer)
    optimizer.param_groups[0]["lr"] = 5.0
    assert_same(checkpoint["state"], before["state"])
    assert checkpoint["param_groups"] == before["param_groups"]


@pytest.mark.cuda
@pytest.mark.parametrize("source", ["the host", "itself"])
def test_loading_holds_no_second_copy_on_the_gpu(source):
    optimizer = trained(ADAMW, parameters("cuda", shapes=[(1 << 18,)] * 16))
    checkpoint = optimizer.state_dict()
    if source == "the host":
        checkpoint = through_a_file(checkpoint, "cpu")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.load_state_dict(checkpoint)
    one_parameters_state = 2 * 4 * 2**18
    assert torch.cuda.max_memory_allocated() - before < 1.1 * one_parameters_state


@pytest.mark.parametrize("step", [3, torch.tensor([3]), torch.tensor(3.0, dtype=torch.float64)])
def test_any_form_of_step_count_even_one_shared_by_all(step, device):
    unbroken = trained(ADAMW, parameters(device))
    checkpoint = copy.deepcopy(unbroken.state_dict())
    for entry in checkpoint["state"].values():
        entry["step"] = step
    resumed = ADAMW(clones(params_of(unbroken)))
    resumed.load_state_dict(checkpoint)
    step_together(unbroken, resumed)
    assert_same(resumed, unbroken)


def test_a_buffer_that_torch_started_is_not_started_again(device):
    unbroken = trained(MOMENTUM, parameters(device))
    checkpoint = copy.deepcopy(unbroken.state_dict())
    for entry in checkpoint["state"].values():
        entry["step"].zero_()
    resumed = MOMENTUM(clones(params_of(unbroken)))
    resumed.load_state_dict(checkpoint)
    step_together(unbroken, resumed)
    assert_same(params_of(resumed), params_of(unbroken))


def test_unknown_keys_are_kept_as_they_are(kind, device):
    saver = trained(kind, [{"params": parameters(device, torch.bfloat16), "name": "body"}])
    extra = {"codes": torch.tensor([1001], dtype=torch.int16), "tag": "text"}
    saver.state[params_of(saver)[0]].update(extra)
    loader = kind(clones(params_of(saver)))
    loader.load_state_dict(through_a_file(saver.state_dict()))
    step_together(loader)
    saved = loader.state_dict()
    assert saved["param_groups"][0]["name"] == "body"
    assert saved["state"][0]["tag"] == "text"
    assert_same(saved["state"][0]["codes"], extra["codes"])


def test_what_the_checkpoint_decides_and_what_the_constructor_does():
    checkpoint = trained(torch.optim.Adam, parameters(), lr=0.5).state_dict()
    checkpoint["param_groups"][0].update(max_grad_norm=9.0, betas=[0.5, 0.6])
    del checkpoint["param_groups"][0]["eps"]
    for cls, decoupled in ((FusedAdam, False), (FusedAdamW, True), (CPUAdamW, True)):
        optimizer = cls(parameters(), eps=0.25)
        optimizer.load_state_dict(checkpoint)
        step_together(optimizer)
        group = optimizer.param_groups[0]
        assert (group["lr"], group["betas"], group["eps"]) == (0.5, (0.5, 0.6), 0.25)
        assert group["decoupled_weight_decay"] is decoupled
        assert optimizer.grad_norm is None


def test_load_hooks_see_the_real_state(kind):
    saver, loader, seen = trained(kind, parameters()), kind(parameters()), []
    loader.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    loader.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    loader.load_state_dict(saver.state_dict())
    assert seen == [3, 3]


def assert_refused(optimizer, checkpoint, message):
    before, groups = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(optimizer, before)
    assert optimizer.state_dict()["param_groups"] == groups
    step_together(optimizer)


def test_a_checkpoint_of_another_optimizer_is_refused(kind):
    names = ["Adadelta", "Adafactor", "Adagrad", "ASGD", "NAdam", "RMSprop", "Rprop"]
    others = [getattr(torch.optim, name) for name in names if name.lower() != kind.name]
    others += [other for other in KINDS if other.rule is not kind.rule]
    for other in others:
        checkpoint = trained(other, parameters()).state_dict()
        # Lion's groups have no key that Adam's lack, so there it is the state that gives it away.
        is_like = other is LION and "exp_avg_sq" in kind.buffers
        assert_refused(
            trained(kind, parameters()), checkpoint, "lacks" if is_like else "cannot load it"
        )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("step", 2**70, "whole number"), ("theirs", torch.ones(2, device="meta"), "meta device")],
)
def test_what_would_fail_only_while_copying_is_refused_before(kind, key, value, message):
    checkpoint = copy.deepcopy(trained(kind, parameters()).state_dict())
    checkpoint["state"][2][key] = value
    assert_refused(trained(kind, parameters()), checkpoint, message)


@pytest.mark.parametrize("kind", [ADAMW, LAMB], ids=str)
def test_state_without_its_moments_or_its_count_is_refused(kind):
    adamax = trained(torch.optim.Adamax, parameters()).state_dict()
    assert_refused(trained(kind, parameters()), adamax, "lacks.*exp_avg_sq")
    checkpoint = trained(kind, parameters()).state_dict()
    del checkpoint["state"][2]["step"]
    assert_refused(trained(kind, parameters()), checkpoint, "parameter 2 .* no 'step'")


@pytest.mark.parametrize("kind", STATEFUL, ids=str)
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 7), (1100,)], "has 2 parameters, not 3"),
        ([(5, 7), (1100,), (2,)], r"parameter 2 of group 0 .* shape \(2,\)"),
        ([(7, 5), (1100,), ()], r"parameter 0 of group 0 .* shape \(7, 5\)"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(kind, device, shapes, message):
    checkpoint = trained(kind, parameters(shapes=shapes)).state_dict()
    assert_refused(trained(kind, parameters(device)), checkpoint, message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.pop("state"), "'state' dict"),
        (lambda saved: saved["param_groups"].append({}), "number of parameter groups"),
        (lambda saved: saved["param_groups"][0].update(lr=NAN), "Invalid learning rate"),
        (lambda saved: saved["state"].update({2: [1]}), "must be a dict"),
        (lambda saved: saved["state"][2].update(step=-1), "whole number"),
        (lambda saved: saved["state"][2].update(step="3"), "must be a tensor"),
        (lambda saved: saved["state"][2].update(step=torch.ones(2)), "one real number"),
        (lambda saved: saved["state"][2].update(exp_avg=torch.tensor(1)), "torch.int64"),
        (lambda saved: saved["state"][2].update(exp_avg=torch.ones((), device="meta")), "meta"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message):
    checkpoint = trained(ADAMW, parameters()).state_dict()
    damage(checkpoint)
    assert_refused(trained(ADAMW, parameters()), checkpoint, message)
