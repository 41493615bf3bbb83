import contextlib
import copy
import functools
import inspect
import itertools
import signal
import sys

import pytest
import torch

from fused_optim import CPUAdamW, FusedAdam, FusedAdamW, FusedMuon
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
    saved = [each.state_dict() for each in (resumed, unbroken)]
    notes = [[group.pop("foreach") for group in each["param_groups"]] for each in saved]
    assert_same(*saved)
    assert notes[0] == notes[1]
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
        is_cautious = "cautious_weight_decay" in checkpoint["param_groups"][0]
        message = "cannot follow" if is_cautious else "cannot load it"
        assert_refused(trained(kind, parameters()), checkpoint, "lacks" if is_like else message)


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


@pytest.mark.parametrize("steps", [0, 2])
def test_radams_checkpoint_is_refused(kind, steps):
    step_together(theirs := torch.optim.RAdam(parameters()), steps=steps)
    assert_refused(trained(kind, parameters()), theirs.state_dict(), "cannot load it")


def test_state_or_a_peers_keys_can_give_another_optimizer_away():
    bare = trained(ADAMW, parameters(), state_dtype="bfloat16").state_dict()
    bare["param_groups"] = [{"params": [0, 1, 2], "lr": 0.1, "betas": (0.9, 0.999)}]
    assert_refused(trained(LION, parameters()), bare, "exp_avg_sq.* another optimizer")
    bare["param_groups"][0].update(bias_correction=True, step=3)
    assert_refused(trained(LAMB, parameters()), bare, "a peer's FusedAdam")


@pytest.mark.parametrize(
    ("make", "option"),
    [
        *((kind, {"maximize": True}) for kind in [*KINDS, FusedMuon]),
        (ADAMW, {"bias_correction": False}),
        (MOMENTUM, {"wd_after_momentum": True}),
        (LAMB, {"decoupled_weight_decay": False}),
        (functools.partial(LAMB, weight_decay=0), {"use_nvlamb": True}),
        (functools.partial(ADAMW, state_dtype="bfloat16"), {"seed": 5}),
    ],
)
@pytest.mark.parametrize("is_on_in_the_checkpoint", [False, True])
def test_the_checkpoint_decides_an_option_that_is_saved_only_when_on(
    make, option, is_on_in_the_checkpoint
):
    saved_with, built_with = (option, {}) if is_on_in_the_checkpoint else ({}, option)
    unbroken = trained(make, parameters(shapes=[(4, 60)]), **saved_with)
    resumed = make(clones(params_of(unbroken)), **built_with)
    resumed.load_state_dict(unbroken.state_dict())
    step_together(unbroken, resumed)
    assert_same(resumed, unbroken)


def test_a_peers_checkpoint_leaves_to_the_constructor_what_it_never_holds():
    saved = trained(LAMB, parameters()).state_dict()
    saved["param_groups"][0].update(max_grad_norm=1.0, bias_correction=True)
    (optimizer := LAMB(parameters(), use_nvlamb=True)).load_state_dict(saved)
    assert optimizer.param_groups[0]["use_nvlamb"]


@pytest.mark.parametrize("value", [7, "warm-up"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(functools.partial(torch.optim.SGD, momentum=0.5), MOMENTUM), (torch.optim.AdamW, ADAMW)],
)
def test_a_users_own_key_named_step_is_kept_and_is_no_count(theirs, ours, value):
    saved = trained(theirs, [{"params": parameters(), "step": value}]).state_dict()
    (optimizer := ours(parameters())).load_state_dict(saved)
    assert optimizer.param_groups[0]["step"] == value
    assert all(entry["step"] in (1, 3) for entry in optimizer.state.values())


@pytest.mark.parametrize("is_a_signal", [False, True])
def test_an_interrupt_anywhere_in_a_load_leaves_whole_state_or_an_error(is_a_signal, ctrl_c):
    source = trained(ADAMW, parameters(shapes=[(2,)] * 2))

    def interrupted_at(call):
        optimizer, calls = ADAMW(clones(params_of(source))), itertools.count()
        step_together(optimizer)
        allowed = [snapshot(optimizer)["state"], snapshot(source)["state"]]

        def trace(frame, *_):
            # Python swallows what a generator raises while it is being closed.
            is_a_function = not frame.f_code.co_flags & inspect.CO_GENERATOR
            if "optim" in frame.f_globals["__name__"] and is_a_function and next(calls) == call:
                ctrl_c() if is_a_signal else signal.default_int_handler(signal.SIGINT, frame)

        saved, before = source.state_dict(), sys.gettrace()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            optimizer.load_state_dict(saved)
        sys.settrace(before)
        if str(snapshot(optimizer)["state"]) not in map(str, allowed):
            assert not is_a_signal
            with pytest.raises(RuntimeError, match="load_state_dict was stopped midway"):
                optimizer.step()
        return next(calls) > call

    stops = itertools.takewhile(interrupted_at, itertools.count(0, 3))
    assert len(list(stops)) > 30
