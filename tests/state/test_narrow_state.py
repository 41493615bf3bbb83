"""bfloat16 and 8-bit moments, and what 4-bit ones share with them."""

import copy
import re

import pytest
import torch

from fused_optim import FusedAdam
from harness import (
    ADAGRAD,
    ADAMW,
    AMSGRAD,
    INF,
    LION,
    NAN,
    STATEFUL,
    assert_same,
    clones,
    holding,
    parameters,
    params_of,
    random,
    step_together,
)
from layouts import LAYOUTS

SIZE = 8192
each_dtype = pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8], ids=str)
with_4_bits = pytest.mark.parametrize(
    "state_dtype", [torch.bfloat16, torch.int8, torch.int4], ids=str
)


def plain(optimizer, name):
    return optimizer.torch_state_dict()["state"][0][name]


def decoded_by_the_manual(entry, name, signed):
    codes = entry[f"{name}_q8v1"].cpu().long()
    scales = entry[f"{name}_q8v1_scales"].cpu().long().repeat_interleave(32)[: len(codes)] % 2**16
    top = 127 if signed else 255
    magnitude = codes & top
    bits = (scales >> 3 << 18) + ((magnitude - 1) << (16 + scales % 8))
    values = bits.int().view(torch.float32).masked_fill(magnitude == 0, 0)
    values = values.masked_fill(magnitude == top, NAN)
    return torch.where(codes > top, -values, values)


@pytest.mark.parametrize(
    ("octaves", "signed_bits", "unsigned_bits"),
    [(0.5, 7, 7), (3, 5, 6), (7, 4, 5), (14, 3, 4), (29, 2, 3), (59, 1, 2)],
)
def test_precision_depends_only_on_a_blocks_spread(backend, octaves, signed_bits, unsigned_bits):
    floors = torch.randint(-120, 60, (SIZE // 32 + 1,)).repeat_interleave(32)[: SIZE + 5]
    values = torch.exp2(floors + octaves * torch.rand(SIZE + 5)) * random(SIZE + 5).sign()
    values[::7] = 0
    optimizer = holding(values, backend, torch.int8)
    [entry] = optimizer.state.values()
    for name, signed, bits in (
        ("exp_avg", True, signed_bits),
        ("exp_avg_sq", False, unsigned_bits),
    ):
        decoded = decoded_by_the_manual(entry, name, signed)
        assert_same(plain(optimizer, name), decoded)
        expected = values if signed else values.abs()
        torch.testing.assert_close(decoded, expected, rtol=2.0 ** -(bits + 1), atol=0)


def test_the_extremes_in_one_block(backend):
    values = torch.zeros(SIZE)
    values[:6] = torch.tensor([NAN, -INF, 2.0**100, 1.0, 2.0**-126, 1e-40])
    values[32:35] = torch.tensor([NAN, 1.5, -3.0])
    optimizer = holding(values, backend, torch.int8)
    first, second = plain(optimizer, "exp_avg"), plain(optimizer, "exp_avg_sq")
    assert_same(first[:6], torch.tensor([NAN, -(2.0**127), 2.0**100, 0, 0, 0]))
    assert_same(second[:6], torch.tensor([NAN, INF, 2.0**100, 1, 0, 0]))
    assert_same(first[32:], values[32:])
    values[1:3] = torch.tensor([2.0**127, 2.0**-125])
    assert_same(plain(holding(values, backend, torch.int8), "exp_avg_sq")[1:5], values[1:5])


@with_4_bits
@pytest.mark.parametrize("saved_dtype", [torch.float32, torch.int8, torch.int4], ids=str)
def test_lazily_negated_state_loads_with_its_sign(device, saved_dtype, state_dtype):
    step_together(saver := ADAMW([torch.zeros(SIZE, device=device)], state_dtype=saved_dtype))
    entry = saver.state_dict()["state"][0]
    negated = {k: LAYOUTS["negated"](v) if torch.is_tensor(v) else v for k, v in entry.items()}
    loaded = []
    for given in (negated, entry):
        optimizer = ADAMW(clones(params_of(saver)), state_dtype=state_dtype)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: given}})
        loaded.append(optimizer)
    for name in ("exp_avg", "exp_avg_sq"):
        assert_same(*(plain(optimizer, name) for optimizer in loaded))


@each_dtype
@pytest.mark.parametrize("kind", STATEFUL, ids=str)
def test_training_tracks_float32_state(kind, backend, state_dtype):
    params = parameters(backend, shapes=[(SIZE + 9,)])
    start = params[0].detach().clone()
    ours, wide = kind(params, lr=1e-3, state_dtype=state_dtype), kind(clones(params), lr=1e-3)
    step_together(ours, wide, steps=30)
    moved, expected = params[0] - start, params_of(wide)[0] - start
    bound = 0.1 if state_dtype == torch.int8 else 0.01
    if kind is LION and state_dtype == torch.bfloat16:
        # An error of 2^-9 in the mean flips fewer than 2^-9 of the signs, each by 2.
        bound = 2 * 2**-4.5
    assert (moved - expected).norm() / expected.norm() < bound
    along = (moved * expected).sum() / expected.square().sum()
    assert float(along.detach()) == pytest.approx(1, abs=0.005)


@each_dtype
@pytest.mark.parametrize("later", [0.0, 0.1])
def test_the_second_moment_decays_as_float32s_does(device, state_dtype, later):
    grad = random(SIZE, device).abs() + 0.5
    optimizers = [
        FusedAdam([torch.zeros_like(grad)], state_dtype=d) for d in (state_dtype, "float32")
    ]
    for optimizer in optimizers:
        for scale, steps in ((1.0, 300), (later, 2000)):
            params_of(optimizer)[0].grad = scale * grad
            for _ in range(steps):
                optimizer.step()
    ours, expected = (plain(optimizer, "exp_avg_sq") for optimizer in optimizers)
    assert (expected / grad**2).max() < 0.05  # from 0.26
    assert float((ours / expected).mean()) == pytest.approx(1, abs=0.01)
    assert (ours / expected).std() < 0.25
    first, expected = (plain(optimizer, "exp_avg") for optimizer in optimizers)
    assert float(first.sum()) == pytest.approx(float(expected.sum()), rel=0.01, abs=1e-30)


@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e12])
@pytest.mark.parametrize("lasts", [1, 200], ids=["a spike", "for good"])
@pytest.mark.parametrize(("scale", "eps"), [(1.0, 1e-8), (1e-12, 1e-18)])
def test_an_outlier_neither_explodes_nor_freezes_its_neighbours(device, outlier, lasts, scale, eps):
    ours, wide = (
        FusedAdam([torch.zeros(SIZE, device=device)], lr=1.0, eps=eps, state_dtype=dtype)
        for dtype in (torch.int8, torch.float32)
    )
    neighbours = torch.arange(SIZE) % 32 != 5
    [param], [twin] = params_of(ours), params_of(wide)
    for step in range(200):
        param.grad = twin.grad = scale * (1 + 0.5 * random(SIZE, device))
        param.grad[5::32] *= outlier if step < lasts else 1
        before = param.clone()
        ours.step()
        wide.step()
        assert (param - before).abs().max() < 10
    ratios = (param / twin).cpu()[neighbours]
    assert 0.5 < ratios.min() <= ratios.max() < 2
    assert float(ratios.mean()) == pytest.approx(1, abs=0.05)


@with_4_bits
def test_elements_that_never_had_a_gradient_stay_put_with_a_tiny_eps(backend, state_dtype):
    param = torch.zeros(SIZE, device=backend)
    optimizer = FusedAdam([param], eps=1e-18, state_dtype=state_dtype)
    for step in range(20):
        param.grad = random(SIZE, backend) * (step < 3)
        param.grad[::2] = 0
        optimizer.step()
    assert not param[::2].any()
    assert 0 < param[1::2].abs().min() <= param.abs().max() < 0.02


def test_which_tensors_get_8_bit_state(device):
    large = torch.zeros(64, 64, device=device)
    expected = {
        large: "exp_avg_q8v1",
        large.repeat(1, 2)[:, ::2]: "exp_avg_q8v1",
        large.clone().T: "exp_avg_bf16v1",
        large[1:].clone(): "exp_avg",
        large.double(): "exp_avg",
        large.to(torch.complex64): "exp_avg",
    }
    optimizer = FusedAdam(expected, state_dtype="torch.int8")
    step_together(optimizer, steps=2)
    assert [key in optimizer.state[param] for param, key in expected.items()] == [True] * 6
    assert optimizer.param_groups[0]["state_dtype"] is torch.int8


@with_4_bits
@pytest.mark.parametrize("kind", [ADAMW, AMSGRAD, ADAGRAD], ids=str)
@pytest.mark.parametrize("spike", [1e19, 5e20, 1e25, 1e37])
def test_a_gradient_whose_square_overflows_moves_no_weight_far(kind, spike, backend, state_dtype):
    param = torch.zeros(SIZE, device=backend)
    optimizer = kind([param], lr=1e-3, weight_decay=0.0, state_dtype=state_dtype)
    for step in range(40):
        param.grad = torch.full_like(param, 1e-3)
        param.grad[7] = spike if step == 3 else 1e-3
        before = param.clone()
        optimizer.step()
        assert (param - before).abs().max() < 1e-2
        if step == 4:
            optimizer.load_state_dict(optimizer.torch_state_dict())


@with_4_bits
@pytest.mark.parametrize("kind", STATEFUL, ids=str)
@pytest.mark.parametrize("is_saved_at_once", [False, True])
def test_a_plain_buffer_that_a_trainer_writes_replaces_the_encoded_one(
    kind, is_saved_at_once, device, state_dtype
):
    edited = kind(parameters(device, shapes=[(SIZE,)]), state_dtype=state_dtype)
    step_together(edited, steps=3)
    [param], zeroed, name = params_of(edited), copy.deepcopy(edited), kind.buffers[0]
    edited.state[param][name] = torch.zeros_like(param)
    [entry] = zeroed.state.values()
    for key in (key for key in entry if re.match(rf"{name}_(bf16|q[48])v1", key)):
        entry[key].zero_()
    if is_saved_at_once:
        edited.load_state_dict(edited.state_dict())
    step_together(edited, zeroed)
    assert_same(edited, zeroed)


@pytest.mark.cuda
def test_exporting_8_bit_state_holds_each_buffer_once():
    param = torch.zeros(1 << 22, device="cuda")
    param.grad = torch.ones_like(param)
    (optimizer := ADAMW([param], state_dtype="int8")).step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.torch_state_dict()
    assert torch.cuda.max_memory_allocated() - before < 2.1 * param.nbytes
