"""init_state() and set_master_weight()."""

import pytest
import torch

from fused_optim import FusedAdagrad, FusedMuon
from fused_optim.compat import apex, deepspeed
from harness import (
    ADAMW,
    INF,
    NAN,
    assert_same,
    clones,
    in_mode,
    parameters,
    params_of,
    random,
    snapshot,
    step_together,
    through_a_file,
    twin_of,
)
from layouts import LAYOUTS


def test_state_made_early_changes_no_step(kind, mode, device):
    early = in_mode(kind, mode, device)
    lazy, resumed, weights = twin_of(early, kind, mode), twin_of(early, kind, mode), snapshot(early)
    early.init_state()
    assert_same(snapshot(early)["weights"], weights["weights"])
    assert [entry["step"] for entry in early.state.values()] == [0, 0]
    resumed.load_state_dict(through_a_file(early.state_dict()))
    for _ in range(2):
        step_together(lazy, early, resumed)
        early.init_state()
        assert_same(early, lazy)
        assert_same(resumed, lazy)


@pytest.mark.parametrize(
    "make",
    [
        FusedMuon,
        apex.FusedAdam,
        apex.FusedLAMB,
        deepspeed.FusedLamb,
        lambda params: FusedAdagrad(params, initial_accumulator_value=0.5),
    ],
)
def test_state_made_early_in_other_classes(make):
    params = parameters(shapes=[(4, 6), (3, 3)])
    early, lazy = make(params), make(clones(params))
    early.init_state()
    step_together(lazy, early, steps=2)
    assert_same(early, lazy)


def test_frozen_parameters_get_no_state():
    trained, frozen, _ = params = parameters()
    frozen.requires_grad_(False)
    (optimizer := ADAMW(params)).init_state()
    assert trained in optimizer.state
    assert frozen not in optimizer.state


def test_a_parameter_that_cannot_be_stepped_leaves_all_without_state():
    optimizer = ADAMW([*parameters(), torch.empty(3, device="meta", requires_grad=True)])
    with pytest.raises(ValueError, match="parameter 3 of group 0 is on the meta device"):
        optimizer.init_state()
    assert not optimizer.state


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("offload", [None, "state"])
def test_a_master_that_was_set_trains_as_float32_weights(offloading, narrow, layout, offload):
    param = LAYOUTS[layout](random((4, 9, 1, 35), offloading, narrow))
    optimizer = ADAMW([param], master_weights=True, offload=offload)
    wide = ADAMW([torch.zeros(param.shape)])
    for _ in range(2):
        value = random(param.shape)
        optimizer.set_master_weight(param, value)
        wide.set_master_weight(params_of(wide)[0], value)
        assert_same(optimizer.master_weight(param), value)
        torch.testing.assert_close(param.cpu(), value.to(narrow))
        step_together(optimizer, wide)
        assert_same(optimizer.master_weight(param), params_of(wide)[0])


def test_values_at_the_edges_are_set_exactly(device):
    halfway = 1 + 2**-8
    value = torch.tensor([0.0, -0.0, INF, -INF, NAN, halfway, -halfway, 1 + 3 * 2**-8, 3e38])
    [param] = parameters(device, torch.bfloat16, [value.shape])
    (optimizer := ADAMW([param], master_weights=True)).set_master_weight(param, value)
    assert_same(optimizer.master_weight(param), value)


def test_without_a_master_the_weights_are_rounded(device):
    [param] = parameters(device, torch.bfloat16, [(9,)])
    optimizer = ADAMW([param], stochastic_rounding=True)
    optimizer.set_master_weight(param, value := random((9,)))
    assert_same(param.detach(), value.bfloat16())
    assert not optimizer.state


def test_setting_a_master_between_forward_and_backward_raises():
    [param] = parameters("cpu", torch.bfloat16, [(9,)])
    loss = param.square().sum()
    ADAMW([param], master_weights=True).set_master_weight(param, torch.ones(9))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.ones(1), r"has shape \(1,\), but the parameter has \(9,\)"),
        (torch.ones(9, dtype=torch.int32), "has dtype torch.int32"),
        ([1.0] * 9, "must be a tensor"),
        (torch.ones(9, device="meta"), "meta device"),
    ],
)
def test_a_bad_value_changes_nothing(value, message):
    optimizer = ADAMW(params := parameters("cpu", torch.bfloat16, [(9,)]), master_weights=True)
    before = snapshot(optimizer)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.set_master_weight(params[0], value)
    with pytest.raises(ValueError, match="does not have"):
        optimizer.set_master_weight(torch.ones(9), torch.ones(9))
    assert_same(optimizer, before)
