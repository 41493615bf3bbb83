"""Each class is an ordinary torch.optim.Optimizer."""

import copy
import gc
import importlib
import pickle
import pkgutil
import weakref

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import fused_optim
from fused_optim import FusedAdam, FusedLAMB, FusedSGD, compat, extras
from harness import (
    ADAMW,
    TABLE,
    Trial,
    assert_same,
    clones,
    every_class,
    give_grads,
    parameters,
    params_of,
    snapshot,
    step_together,
)

GLOBAL_HOOKS = {"pre": register_optimizer_step_pre_hook, "post": register_optimizer_step_post_hook}


def test_every_public_class_has_a_row_in_the_table():
    peers = [each.name for each in pkgutil.iter_modules(compat.__path__) if each.name[0] != "_"]
    modules = [
        fused_optim,
        extras,
        *(importlib.import_module(f".{n}", compat.__name__) for n in peers),
    ]
    public = {getattr(module, name) for module in modules for name in module.__all__}
    classes = {c for c in public if isinstance(c, type) and issubclass(c, torch.optim.Optimizer)}
    assert {kind.cls for kind in TABLE if kind.is_shipped} == classes
    assert len({kind.name for kind in TABLE}) == len(TABLE)


@every_class
def test_the_default_steps_follow_the_reference(kind, device):
    """That includes whether bfloat16 weights have a master, or are rounded at random."""
    Trial(kind, parameters(device) + parameters(device, torch.bfloat16)).run()


@every_class
def test_a_closure_runs_with_gradients_on_and_its_loss_is_returned(kind, device):
    [param] = parameters(device, shapes=[(3, 4)])
    optimizer, start = kind([param]), param.detach().square().sum()

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == start
    assert param.square().sum() < start
    assert optimizer.step() is None


@every_class
def test_hooks_fire_once(kind):
    FusedAdam(parameters())
    optimizer, calls = kind(parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(("before", len(optimizer.state))))
    optimizer.register_step_post_hook(lambda *_: calls.append(("after", len(optimizer.state))))
    step_together(optimizer)
    assert calls == [("before", 0), ("after", 3)]


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_any_one_hook_fires_until_it_is_removed(when, is_global):
    optimizer, calls = FusedAdam(parameters()), []
    own = getattr(optimizer, f"register_step_{when}_hook")
    register = GLOBAL_HOOKS[when] if is_global else own
    with register(lambda stepped, *_: calls.append(stepped)):
        step_together(optimizer)
    step_together(optimizer)
    assert calls == [optimizer]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_sees_a_step():
    optimizer = FusedAdam(parameters())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step_together(optimizer)
    assert "Optimizer.step#FusedAdam.step" in [event.name for event in profile.events()]


@pytest.mark.parametrize("set_to_none", [True, False])
@every_class
def test_zero_grad(kind, device, set_to_none):
    trial = Trial(kind, parameters(device))
    trial.run(steps=1)
    trial.optimizer.zero_grad(set_to_none=set_to_none)
    assert all(p.grad is None if set_to_none else not p.grad.any() for p in trial.params)
    trial.check_step()


@every_class
def test_frozen_parameters_of_any_dtype_get_no_state(kind, device):
    frozen = torch.ones(3, dtype=torch.uint8, device=device)
    live = parameters(device)
    optimizer = kind([frozen, *live])
    give_grads(live)
    optimizer.step()
    assert optimizer.state.keys() == set(live)


@every_class
def test_add_param_group(kind, device):
    trial = Trial(kind, parameters(device))
    trial.run()
    trial.add_group(parameters(device), lr=0.2)
    trial.run()
    with pytest.raises(ValueError, match="more than one parameter group"):
        trial.optimizer.add_param_group({"params": trial.params[:1]})
    assert len(trial.optimizer.param_groups) == len(trial.groups)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
@every_class
def test_a_copy_steps_identically_and_independently(kind, device, duplicate):
    original = kind(parameters(device), max_grad_norm=0.1)
    step_together(original)
    twin = duplicate(original)
    step_together(original, twin, steps=2)
    assert_same(twin, original)
    before = snapshot(original)
    step_together(twin)
    assert_same(original, before)


@every_class
def test_a_step_between_forward_and_backward_is_noticed(kind, device):
    params = parameters(device)
    loss = params[0].square().sum()
    step_together(kind(params))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_class
def test_memory_goes_with_the_object(kind, device):
    optimizer = kind(parameters(device))
    step_together(optimizer, steps=2)
    grad = weakref.ref(params_of(optimizer)[0].grad)
    step = weakref.ref(optimizer.state[params_of(optimizer)[0]]["step"])
    gc.disable()
    try:
        optimizer.zero_grad(set_to_none=True)
        assert grad() is None
        optimizer.state.clear()
        assert step() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
@every_class
def test_steps_under_torchs_modes(kind, device, mode):
    trial = Trial(kind, parameters(device), max_grad_norm=1.0)
    give_grads(trial.params)

    def step():
        with mode():
            trial.optimizer.step()

    trial.check_step(step)
    trial.run()


def assert_lr_is_read_afresh(kind, device, lr):
    own = {"lr": lr} if kind.multiplies and kind.compiles else {}  # for its AdamW group
    trial = Trial(kind, [{"params": parameters(device), **own}], lr=lr)
    trial.run(steps=1)
    lr.fill_(0.25)
    trial.run(steps=1)
    trial.set_option("lr", lr / 8)
    trial.run(steps=1)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("lr_dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lr_on_host", [True, False])
def test_a_tensor_lr_of_any_form(device, shape, lr_dtype, lr_on_host):
    lr = torch.full(shape, 0.125, dtype=lr_dtype, device="cpu" if lr_on_host else device)
    assert_lr_is_read_afresh(ADAMW, device, lr)


@every_class
@pytest.mark.parametrize("lr_on_host", [True, False])
def test_a_tensor_lr_is_read_afresh(kind, device, lr_on_host):
    lr = torch.tensor(0.125, device="cpu" if lr_on_host else device)
    assert_lr_is_read_afresh(kind, device, lr)


def test_options_that_torch_lacks_are_in_groups_only_when_set():
    for cls, key, value in (
        (FusedAdam, "bias_correction", False),
        (FusedSGD, "wd_after_momentum", True),
        (FusedLAMB, "use_nvlamb", True),
    ):
        assert {key, "max_grad_norm"}.isdisjoint(cls(parameters(), max_grad_norm=2).param_groups[0])
        assert cls(parameters(), **{key: value}).param_groups[0][key] is value


@pytest.mark.parametrize("cls", [FusedAdam, FusedLAMB])
@pytest.mark.parametrize("alias", ["adamw_mode", "adam_w_mode"])
def test_other_spellings(cls, alias):
    by_keyword = cls(parameters(), betas=[0.5, 0.6], **{alias: False})
    by_group = cls([{"params": parameters(), "betas": [0.5, 0.6], alias: False}])
    for [group] in (by_keyword.param_groups, by_group.param_groups):
        assert (group["betas"], group["decoupled_weight_decay"]) == ((0.5, 0.6), False)
    with pytest.raises(ValueError, match="contradict"):
        cls(parameters(), decoupled_weight_decay=False, **{alias: True})


@every_class
def test_torchs_flags_change_nothing(kind):
    params = parameters()
    optimizers = kind(params), kind(clones(params), fused=True, foreach=True, capturable=True)
    step_together(*optimizers)
    assert_same(*optimizers)


@every_class
def test_a_setting_found_in_all_groups_is_adopted(kind):
    params = parameters()
    by_keyword = kind(params, max_grad_norm=0.1)
    by_group = kind([{"params": [param], "max_grad_norm": 0.1} for param in clones(params)])
    later = kind(clones(params))
    for group in later.param_groups:
        group["max_grad_norm"] = 0.1
    step_together(by_keyword, by_group, later, steps=2)
    assert_same(by_group, by_keyword)
    assert_same(later, by_keyword)


@every_class
def test_groups_that_disagree_on_a_setting_are_refused(kind):
    first, second, third = parameters(shapes=[(2, 3)] * 3)
    with pytest.raises(ValueError, match="max_grad_norm applies to the whole optimizer"):
        kind([{"params": [first], "max_grad_norm": 0.1}, {"params": [second]}])
    with pytest.raises(ValueError, match="skip_nonfinite applies to the whole optimizer"):
        kind([first]).add_param_group({"params": [third], "skip_nonfinite": True})
