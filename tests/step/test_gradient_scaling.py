"""Clipping, skipping and unscaling inside the step."""

import copy

import pytest
import torch

import reference
from fused_optim import GradScaler
from harness import (
    ADAMW,
    INF,
    NAN,
    Trial,
    assert_same,
    clones,
    each_kind,
    every_built_kernel,
    every_class,
    every_kernel,
    give_grads,
    parameters,
    params_of,
    snapshot,
    step_together,
)

SCALE = 1024.0
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The scaler's class, and the optimizer's fuse_grad_scaler.
SCALERS = {
    "torch's": (torch.amp.GradScaler, False),
    "torch's, fused": (torch.amp.GradScaler, True),
    "ours": (GradScaler, None),
}


@every_built_kernel
@pytest.mark.parametrize(
    ("dtype", "max_norm"),
    [*((dtype, 0.5) for dtype in DTYPES), (torch.float32, 1e4), (torch.bfloat16, INF)],
    ids=str,
)
def test_clipping_spans_the_groups(kind, backend, dtype, max_norm):
    groups = [{"params": parameters(backend, dtype)}, {"params": parameters(backend), "lr": 0.01}]
    trial = Trial(kind, groups, max_grad_norm=max_norm)
    trial.run()
    norm = trial.optimizer.grad_norm
    assert (norm.dtype, norm.shape, norm.device.type) == (torch.float32, (), backend)
    assert float(norm) == pytest.approx(reference.norm(p.grad for p in trial.params), rel=1e-7)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 200.0), (torch.float32, 1e30)])
@every_built_kernel
def test_clipping_gradients_whose_squares_overflow(kind, backend, dtype, scale):
    trial = Trial(kind, parameters(backend, dtype), max_grad_norm=1.0, skip_nonfinite=True)
    give_grads(trial.params, scale)
    trial.check_step()
    assert 25 * scale < trial.optimizer.grad_norm < INF


@pytest.mark.parametrize("off", [None, 0])
@every_class
def test_no_norm_is_taken_unless_needed(kind, device, off):
    trial = Trial(kind, parameters(device), max_grad_norm=off)
    trial.run()
    assert trial.optimizer.grad_norm is None
    assert not trial.optimizer.step_skipped


@every_kernel
def test_a_norm_that_was_read_keeps_its_value(kind, device):
    optimizer = kind(parameters(device), max_grad_norm=INF)
    step_together(optimizer)
    norm, value = optimizer.grad_norm, float(optimizer.grad_norm)
    step_together(optimizer)
    assert float(norm) == value != float(optimizer.grad_norm)


def poison(params, value):
    params[1].grad[-1] = value


@every_built_kernel
@pytest.mark.parametrize("value", [INF, -INF, NAN])
def test_a_skipped_step_changes_nothing_even_if_it_is_the_first(kind, backend, value):
    params = [param for dtype in DTYPES for param in parameters(backend, dtype)]
    trial = Trial(kind, params, skip_nonfinite=True)
    vectors = [param for param in trial.params if param.ndim == 1]
    for first, poisoned in zip((True, False, False), vectors, strict=True):
        before = snapshot(trial.optimizer)
        give_grads(trial.params)
        poisoned.grad[-1] = value
        trial.optimizer.step()
        assert trial.optimizer.step_skipped
        assert not trial.optimizer.grad_norm.isfinite()
        if first:
            assert_same(trial.params, before["weights"])
        else:
            assert_same(trial.optimizer, before)
        trial.run(steps=2)
        assert not trial.optimizer.step_skipped


@every_class
def test_a_checkpoint_after_a_skipped_first_step_still_has_that_step_ahead(kind, device):
    saver = kind(parameters(device), skip_nonfinite=True)
    give_grads(params_of(saver), NAN)
    saver.step()
    loader, fresh = (kind(clones(params_of(saver))) for _ in range(2))
    loader.load_state_dict(saver.state_dict())
    step_together(loader, fresh, steps=2)
    assert_same(loader, fresh)


@pytest.mark.cuda
@pytest.mark.parametrize("order", [1, -1])
@every_kernel
def test_overflow_on_one_device_skips_all(kind, order):
    params = (parameters("cpu") + parameters("cuda"))[::order]
    optimizer = kind(params, skip_nonfinite=True)
    step_together(optimizer)
    before = snapshot(optimizer)
    poison(params, INF)
    optimizer.step()
    assert_same(optimizer, before)


def started(cls, device, **options):
    scaler = cls(device, init_scale=SCALE, **options)
    scaler.scale(torch.ones((), device=device))
    return scaler


@pytest.mark.parametrize("name", SCALERS)
@pytest.mark.parametrize(("unscale_first", "max_norm"), [(False, None), (False, 0.5), (True, 0.5)])
@every_class
def test_gradients_are_unscaled_exactly_once(kind, device, name, unscale_first, max_norm):
    cls, fuse = SCALERS[name]
    trial = Trial(kind, parameters(device), fuse_grad_scaler=fuse, max_grad_norm=max_norm)
    scaler = started(cls, device, growth_interval=2)
    twin = copy.deepcopy(trial.optimizer)
    scales = []
    for overflows in (True, False, False, True, False):
        give_grads(trial.params)
        for param, other in zip(trial.params, params_of(twin), strict=True):
            other.grad = param.grad.clone()
            param.grad *= scaler.get_scale()
        if overflows:
            poison(trial.params, INF)
        else:
            twin.step()
        if unscale_first:
            scaler.unscale_(trial.optimizer)
        scaler.step(trial.optimizer)
        scaler.update()
        scales.append(scaler.get_scale() / SCALE)
        assert_same(trial.params, params_of(twin))
    assert_same(trial.optimizer, twin)
    assert scales == [0.5, 0.5, 1, 0.5, 0.5]


@pytest.mark.parametrize("cls", [torch.amp.GradScaler, GradScaler])
@each_kind(stands_for_kernels=True, is_a_peers=False)
def test_float16_parameters_take_the_scale_unasked(kind, device, cls):
    trial = Trial(kind, parameters(device, torch.float16), max_grad_norm=0.5)
    scaler = started(cls, device)
    give_grads(trial.params, SCALE)
    trial.check_step(lambda: scaler.step(trial.optimizer), loss_scale=SCALE)
    norm = reference.norm(param.grad for param in trial.params) / SCALE
    assert float(trial.optimizer.grad_norm) == pytest.approx(norm, rel=1e-7)


@every_class
def test_other_parameters_do_not_since_lightning_would_refuse_to_clip(kind):
    assert not kind(parameters(dtype=torch.bfloat16))._step_supports_amp_scaling
    assert kind(parameters(dtype=torch.float16))._step_supports_amp_scaling != kind.is_a_peers


@pytest.mark.parametrize("found_inf", [1, torch.tensor(2.0), torch.tensor([True])])
@every_class
def test_an_overflow_flag_without_a_scale(kind, device, found_inf):
    optimizer = kind(parameters(device))
    step_together(optimizer)
    before = snapshot(optimizer)
    optimizer.found_inf = found_inf
    optimizer.step()
    assert optimizer.step_skipped
    assert_same(optimizer, before)


@pytest.mark.parametrize("name", ["torch's, fused", "ours"])
@every_class
def test_a_refused_step_leaves_no_scale_behind(kind, name):
    cls, fuse = SCALERS[name]
    trial = Trial(kind, parameters(), fuse_grad_scaler=fuse)
    scaler = started(cls, "cpu")
    trial.check_step(lambda: scaler.step(trial.optimizer))  # no gradients at all
    scaler._per_optimizer_states.clear()
    give_grads(trial.params, SCALE)
    trial.set_option("lr", -1.0)
    with pytest.raises(ValueError, match="learning rate"):
        scaler.step(trial.optimizer)
    trial.set_option("lr", trial.options["lr"])
    trial.check_step(lambda: scaler.step(trial.optimizer), loss_scale=SCALE)


@every_kernel
def test_our_scaler_serves_other_optimizers_beside_ours(kind, device):
    ours, theirs = kind(parameters(device)), torch.optim.SGD(parameters(device), lr=1.0)
    scaler = started(GradScaler, device)
    give_grads(params_of(ours), NAN)
    give_grads(params_of(theirs), SCALE)
    expected = [param.detach() - param.grad / SCALE for param in params_of(theirs)]
    scaler.step(ours)
    scaler.step(theirs)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(ours)
    scaler.update()
    assert_same(params_of(theirs), expected)
    assert scaler.get_scale() == SCALE / 2


def test_our_scaler_has_torchs_state_dict(device):
    ours, theirs = GradScaler(device), started(torch.amp.GradScaler, device, growth_interval=7)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict() == theirs.state_dict()


@every_class
def test_a_disabled_scaler_just_steps(kind):
    trial = Trial(kind, parameters())
    give_grads(trial.params)
    trial.check_step(lambda: GradScaler("cpu", enabled=False).step(trial.optimizer))


@pytest.mark.parametrize("is_fused", [False, True])
def test_step_skipped_follows_torchs_scaler_only_when_that_is_fused(is_fused, device):
    """Otherwise the scaler does not call step(), and the flag stays that of the last call."""
    optimizer = ADAMW(params := parameters(device), fuse_grad_scaler=is_fused)
    scaler = torch.amp.GradScaler(device)
    scaler.scale(params[0].sum() * INF).backward()
    scaler.step(optimizer)
    assert bool(optimizer.step_skipped) == is_fused
