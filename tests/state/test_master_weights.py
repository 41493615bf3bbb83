import pytest
import torch

from fused_optim import CPUAdam, FusedAdam
from harness import (
    INF,
    LAMB,
    NAN,
    SGD,
    assert_same,
    clones,
    give_grads,
    parameters,
    params_of,
    random,
    set_grad,
    step_together,
)
from layouts import LAYOUTS


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def narrow(request):
    return request.param


def masters(optimizer):
    return [optimizer.master_weight(param) for param in params_of(optimizer)]


def widened(params):
    return [param.detach().float() for param in params]


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_the_master_follows_a_float32_parameter_bit_for_bit(kind, backend, narrow, state_dtype):
    params = parameters(backend, narrow, [(20_003,), (5, 7), (0,), ()])
    options = {"lr": 1e-4, "state_dtype": state_dtype, "max_grad_norm": 1.0}
    ours, wide = kind(params, master_weights=True, **options), kind(widened(params), **options)
    step_together(ours, wide, steps=10)
    assert_same(masters(ours), params_of(wide))
    assert not torch.equal(masters(ours)[0], params[0].float())
    for param, master in zip(params, masters(ours), strict=True):
        assert_same((master - param.float()).abs(), (master - master.to(narrow).float()).abs())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_with_float32_gradients(kind, device, narrow, layout):
    param = LAYOUTS[layout](random((4, 9, 1, 35), device, narrow))
    [wide] = widened([LAYOUTS[layout](param.clone())])
    ours, plain = kind([param], master_weights=True), kind([wide])
    for _ in range(3):
        give_grads([wide])
        set_grad(param, wide.grad)
        ours.step()
        plain.step()
    assert_same(ours.master_weight(param), wide)


def test_bfloat16_ties_round_away_from_zero_and_nan_stays_nan(backend):
    param = torch.tensor([1.0, -1.0, 1.0, 1.0], dtype=torch.bfloat16, device=backend)
    grad = torch.tensor([-(2**-8), 2**-8, 0, -(2**-9)], device=backend)
    grad.view(torch.int32)[2] = -1  # a NaN that rounding would carry over into zero
    set_grad(param, grad)
    optimizer = SGD([param], lr=1.0, weight_decay=0.0, master_weights=True)
    optimizer.step()
    assert_same(param.float(), torch.tensor([1 + 2**-7, -1 - 2**-7, NAN, 1]))
    assert_same(masters(optimizer), [torch.tensor([1 + 2**-8, -1 - 2**-8, NAN, 1 + 2**-9])])
    assert optimizer.state[param]["master_low16v1"].dtype == torch.int16


OVERWRITES = {
    "copy": lambda param: param.data.copy_(100 * random(param.shape)),
    "zero": lambda param: param.data.zero_(),
    "negative zero": lambda param: param.data.fill_(-0.0),
    "clamp": lambda param: param.data.clamp_(-0.25, 0.25),
    "largest": lambda param: param.data.fill_(torch.finfo(param.dtype).max),
    "infinity": lambda param: param.data.fill_(-INF),
    "replace": lambda param: setattr(param, "data", torch.ones_like(param)),
}


@pytest.mark.parametrize("name", OVERWRITES)
def test_overwritten_weights_are_what_the_next_step_starts_from(backend, narrow, name):
    [param] = parameters(backend, narrow, [(5000,)])
    optimizer = SGD([param], weight_decay=0.0, master_weights=True)
    step_together(optimizer, steps=3)
    OVERWRITES[name](param)
    written = param.detach().clone()
    half_an_ulp = torch.finfo(narrow).eps / 2
    torch.testing.assert_close(masters(optimizer)[0], written.float(), rtol=half_an_ulp, atol=3e-8)

    param.grad.zero_()
    optimizer.step()
    torch.testing.assert_close(param, written, rtol=2 * half_an_ulp, atol=0)
    assert (param != written).float().mean() < 0.01  # only a stale tie may round the other way


@pytest.mark.parametrize("model_first", [True, False])
def test_model_and_optimizer_load_in_either_order(kind, device, narrow, model_first):
    models = [torch.nn.Linear(30, 30).to(device, narrow) for _ in range(2)]
    unbroken, resumed = (kind(model.parameters(), master_weights=True) for model in models)
    step_together(unbroken, resumed, steps=2)
    loads = [
        lambda: models[1].load_state_dict(models[0].state_dict()),
        lambda: resumed.load_state_dict(unbroken.state_dict()),
    ]
    for load in loads if model_first else loads[::-1]:
        load()
    step_together(unbroken, resumed, steps=2)
    assert_same(resumed, unbroken)


def test_master_weight_without_a_master(device, dtype):
    params = parameters(device, dtype)
    optimizer = LAMB(params, master_weights=dtype == torch.float32)
    for _ in ("before a step", "after one"):
        assert_same(masters(optimizer), widened(params))
        assert masters(optimizer)[0].data_ptr() != params[0].data_ptr()
        step_together(optimizer)
    assert optimizer.state[params[0]].keys() == {"step", *LAMB.buffers}
    with pytest.raises(ValueError, match="does not have"):
        optimizer.master_weight(random(3))


def test_cpu_adam_keeps_masters_unless_it_rounds_stochastically(narrow):
    params = parameters(dtype=narrow)
    cpu, fused = CPUAdam(params), FusedAdam(clones(params), master_weights=True)
    step_together(cpu, fused, steps=3)
    assert_same(cpu, fused)
    for options in ({"master_weights": False}, {"stochastic_rounding": True}):
        optimizer = CPUAdam(parameters(dtype=torch.bfloat16), **options)
        step_together(optimizer)
        assert not any("master" in key for key in optimizer.memory_report()["by_key"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_group_that_turns_its_masters_off_has_none(kind, dtype, device):
    optimizer = kind(params := parameters(device, dtype), master_weights=True)
    step_together(optimizer, steps=2)
    optimizer.param_groups[0]["master_weights"] = False
    assert_same([optimizer.master_weight(p) for p in params], [p.detach().float() for p in params])
    step_together(optimizer)
    assert not any("master" in key for key in optimizer.memory_report()["by_key"])
