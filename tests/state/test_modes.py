"""What holds in every precision mode."""

import copy

import pytest
import torch

from fused_optim._step.resolver import Resolver
from harness import (
    ADAMW,
    ELEMENTWISE,
    INF,
    MODES,
    assert_same,
    give_grads,
    in_mode,
    parameters,
    params_of,
    snapshot,
    step_together,
    twin_of,
)

SIZES = [0, 1, 35, *(4096 + by for by in (0, 1, 3, 4, 31, 32, 33, 127, 129, 1025)), 70_001]


def trained(kind, mode, device, **options):
    torch.manual_seed(0)
    optimizer = in_mode(kind, mode, device, [(size,) for size in SIZES], **options)
    for step in range(4):
        for param in params_of(optimizer):
            param.grad = (torch.randn(len(param)) * torch.randn(len(param)).exp() ** step).to(param)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("kind", ELEMENTWISE, ids=str)
def test_every_backend_agrees_with_scalar_code(kind, mode, backend, monkeypatch):
    result = snapshot(trained(kind, mode, backend, num_threads=3))
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", "scalar")
    assert_same(result, trained(kind, mode, "cpu", num_threads=1))


def test_misaligned_arrays_give_the_same_bits_and_keep_their_neighbours(kind, mode, backend):
    fences = []

    def fenced(values):
        memory = values.new_full((values.numel() + 70,), 7)
        fences.extend([memory[:3].float, memory[-67:].float])
        return memory[3:-67].view(values.shape).copy_(values.detach())

    plain = trained(kind, mode, backend)
    moved = copy.deepcopy(plain)
    for param, entry in moved.state.items():
        param.data = fenced(param)
        entry.update({key: fenced(value) for key, value in entry.items()})
    step_together(plain, moved)
    assert_same(moved, plain)
    assert (torch.cat([read().cpu() for read in fences]) == 7).all()


def test_skipped_steps_change_nothing_and_zero_lr_no_weight(kind, mode, device):
    optimizer = in_mode(kind, mode, device, skip_nonfinite=True)
    step_together(optimizer, steps=2)
    params, before = params_of(optimizer), snapshot(optimizer)
    masters = [optimizer.master_weight(param) for param in params]
    give_grads(params, INF)
    optimizer.step()
    assert_same(optimizer, before)
    optimizer.param_groups[0]["lr"] = 0.0
    step_together(optimizer)
    assert_same([optimizer.master_weight(param) for param in params], masters)


def test_state_that_a_trainer_moved(kind, mode, device):
    plain = in_mode(kind, mode, device)
    moved = twin_of(plain, kind, mode)
    step_together(plain, moved)
    for entry in moved.state.values():
        entry.update({k: v.cpu().t().contiguous().t() for k, v in entry.items()})
    step_together(plain, moved)
    assert_same(moved, plain)


def test_later_steps_stay_out_of_python(kind, mode, device, monkeypatch):
    optimizer = in_mode(kind, mode, device)
    transposed = parameters(device, MODES[mode][0], [(65, 67)])[0].detach().T
    optimizer.add_param_group({"params": [transposed, *parameters(device, torch.float64)]})
    for param in params_of(optimizer):
        param.grad = torch.ones_like(param)
    optimizer.step()
    monkeypatch.delattr(Resolver, "__call__")
    optimizer.step()
    assert all(entry["step"] == 2 for entry in optimizer.state.values())


def test_groups_choose_for_themselves_and_may_change_their_minds(device):
    first, second = parameters(device, torch.bfloat16, [(5000,), (5000,)])
    groups = [
        {"params": [first], "state_dtype": "int8"},
        {"params": [second], "master_weights": True},
    ]
    optimizer = ADAMW(groups)
    step_together(optimizer, steps=2)
    assert optimizer.state[second].keys() == {"step", "exp_avg", "exp_avg_sq", "master_low16v1"}
    expected = optimizer.torch_state_dict()["state"][0]["exp_avg"] * 0.9
    optimizer.param_groups[0]["state_dtype"] = torch.float32
    first.grad.zero_()
    optimizer.step()
    assert optimizer.state[first].keys() == {"step", "exp_avg", "exp_avg_sq", "master_low16v1"}
    assert_same(optimizer.state[first]["exp_avg"], expected)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("master", 10), ("master-bf16", 6), ("master-int8", 4.125), ("stochastic-int8", 2.125)],
)
def test_bytes_per_parameter(mode, device, expected):
    optimizer = in_mode(ADAMW, mode, device, [(256, 256)])
    assert optimizer.memory_report()["bytes"] == 0
    step_together(optimizer)
    report = optimizer.memory_report()
    assert report["bytes_per_element"] == pytest.approx(expected, abs=0.001)
    assert report["elements"] == 256 * 256
    assert report["by_device"] == {str(params_of(optimizer)[0].device): report["bytes"]}


@pytest.mark.cuda
def test_not_even_the_first_step_allocates_a_temporary(precision, after_the_self_check):
    optimizer = in_mode(ADAMW, precision, "cuda", [(1 << 22,)])
    give_grads(params_of(optimizer))
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < (1 << 22) / 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"master_weights": True, "stochastic_rounding": True}, "both on"),
        ({"state_dtype": torch.float16}, "Invalid state_dtype: torch.float16"),
        ({"state_dtype": "int2"}, "Invalid state_dtype"),
        ({"state_dtype": 8}, "Invalid state_dtype"),
        ({"seed": -1}, "Invalid seed"),
        ({"seed": 2**64}, "Invalid seed"),
        ({"seed": 1.5}, "Invalid seed"),
        ({"stochastic_rounding": True}, "parameter 0 of group 0 is float16"),
    ],
)
def test_bad_choices_are_refused_at_construction_and_at_a_step(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(parameters(dtype=torch.float16), **options)
    optimizer = kind(parameters(dtype=torch.float16))
    step_together(optimizer)
    before = snapshot(optimizer)
    optimizer.param_groups[0].update(options)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_same(optimizer, before)
