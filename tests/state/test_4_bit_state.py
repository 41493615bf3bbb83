"""What is particular to 4-bit state. The shared tests take it as one more mode."""

import math

import pytest
import torch

from fused_optim import FusedAdam
from harness import ADAMW, INF, NAN, assert_same, holding, params_of, random, step_together

SIZE = 8192


def decoded_by_the_manual(entry, name, size):
    pairs = entry[f"{name}_q4v1"].cpu().long().flatten()
    codes = torch.stack([pairs & 15, pairs >> 4], 1).flatten()
    scales = entry[f"{name}_q4v1_scales"].cpu().long().flatten().repeat_interleave(32) % 2**16
    assert not codes[size:].any()
    if name == "exp_avg_sq":
        exponents = torch.where(codes == 14, scales >> 8, scales % 256 + codes - 1)
        values = (exponents << 23).int().view(torch.float32)
        return values.masked_fill(codes == 0, 0).masked_fill(codes == 15, NAN)[:size]
    largest = (scales >> 6 << 21).int().view(torch.float32)
    step = (((scales >> 8) - scales % 64 - 2).clamp(min=1) << 23).int().view(torch.float32)
    values = torch.where(codes % 8 == 7, largest, codes % 8 * step)
    return torch.where(codes > 8, -values, values).masked_fill(codes == 8, NAN)[:size]


def moments(optimizer):
    state = optimizer.state_of(params_of(optimizer)[0])
    return state["exp_avg"].cpu(), state["exp_avg_sq"].cpu()


def beside_float32(device, **options):
    return [
        FusedAdam([torch.zeros(SIZE, device=device)], state_dtype=dtype, **options)
        for dtype in ("int4", "float32")
    ]


@pytest.mark.parametrize("extra", [0, 1, 6, 31])
def test_the_manual_decodes_it(backend, extra):
    size = SIZE + extra
    sizes = torch.randint(-60, 60, (SIZE // 32 + 1,)).repeat_interleave(32)[:size].exp2()
    optimizer = holding(random(size) * sizes, backend, "int4")
    for _ in range(2):
        [entry] = optimizer.state.values()
        for name, values in zip(("exp_avg", "exp_avg_sq"), moments(optimizer), strict=True):
            assert_same(values, decoded_by_the_manual(entry, name, size))
        step_together(optimizer)


def test_the_error_depends_on_the_runner_up_and_not_on_the_largest(backend):
    values = random((SIZE // 32, 32)) * torch.randint(-60, 60, (SIZE // 32, 1)).exp2()
    runner_up = values[:, 1:].abs().amax(1, keepdim=True)
    values[:, :1] = runner_up * (1 + 50 * torch.rand(SIZE // 32, 1)).exp2()
    first, second = moments(holding(values, backend, "int4"))
    assert ((first - values).abs()[:, 1:] <= runner_up / 6).all()
    torch.testing.assert_close(first[:, 0], values[:, 0], rtol=1 / 8, atol=0)
    assert (second > values.abs() / 2).all()
    assert (second < 2 * torch.maximum(values.abs(), runner_up * 2**-12)).all()


@pytest.mark.parametrize("value", [1.1, 1.45, 1.55, 1.9])
def test_loading_keeps_the_mean_of_a_second_moment(backend, value):
    _, second = moments(holding(torch.full((SIZE,), value), backend, "int4"))
    assert float(second.mean()) == pytest.approx(value, abs=1 / 64)


def test_the_extremes(backend):
    values = torch.zeros(SIZE // 32, 32)
    values[0, :5] = torch.tensor([NAN, -INF, 2.0**100, 1.0, 1e-40])
    values[1, :3] = torch.tensor([NAN, 2.0, -4.0])
    values[2, :2] = torch.tensor([-(2.0**-126), 2.0**-125])
    values[3, :2] = torch.tensor([2.0**80, 1.0])
    first, second = moments(holding(values, backend, "int4"))
    assert_same(first[0, :5], torch.tensor([NAN, -(2.0**126), 2.0**100, 0, 0]))
    assert_same(second[0, :5], torch.tensor([NAN, INF, 2.0**100, 2.0**88, 0]))
    assert_same(second[1:], values[1:].abs())
    values[3, 1] = 0
    assert_same(first[1:], values[1:])


@pytest.mark.parametrize(
    "block",
    [
        [7.2, -6.5, 6.2, 7.0, 3.3, 0.3, -5.5, 4.4],
        [7.9, 6.1, 3.6, -3.1, 0.2, 1.0, 2.5, 0.7],
        [1.3e5, 0.9, -0.3, 0.1, 0.45, 0.6, -0.2, 0.05],
    ],
)
def test_rounding_is_unbiased(device, block):
    """Some values lie where their own rounding decides the block's grid."""
    draws, block = 1 << 16, torch.tensor(block + [0.0] * 24)
    param = torch.zeros(draws, 32, device=device)
    param.grad = block.repeat(draws, 1).to(device)
    (optimizer := FusedAdam([param], betas=(0.0, 0.0), state_dtype="int4")).step()
    for stored, exact in zip(moments(optimizer), (block, block**2), strict=True):
        error = (stored.double().mean(0) - exact).abs()
        assert (error <= 5 * stored.std(0) / math.sqrt(draws)).all()


def test_values_that_have_not_changed_stay_as_they_are(device):
    optimizer = holding(random(SIZE), device, "int4")
    optimizer.param_groups[0]["betas"] = (1 - 2**-40,) * 2  # which is 1 in float32
    params_of(optimizer)[0].grad = torch.zeros(SIZE, device=device)
    before = moments(optimizer)
    optimizer.step()
    assert_same(moments(optimizer), before)


@pytest.mark.parametrize(("beta", "most"), [(0.9, 1.2), (0.99, 2.5)])
def test_a_mean_of_noise_does_not_grow(device, beta, most):
    optimizers = beside_float32(device, betas=(beta, 0.999))
    step_together(*optimizers, steps=1500)
    (first, second), (exact, exact_second) = map(moments, optimizers)
    assert first.norm() < most * exact.norm()
    assert float((second / exact_second).mean()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e12])
@pytest.mark.parametrize("lasts", [1, 200], ids=["a spike", "for good"])
@pytest.mark.parametrize("count", [1, 2])
def test_one_outlier_leaves_its_neighbours_alone_and_two_keep_steps_bounded(
    device, outlier, lasts, count
):
    optimizers = beside_float32(device, lr=1.0)
    [param], [twin] = map(params_of, optimizers)
    for step in range(200):
        param.grad = twin.grad = 1 + 0.5 * random(SIZE, device)
        param.grad.view(-1, 32)[:, :count] *= outlier if step < lasts else 1
        before = param.clone()
        for optimizer in optimizers:
            optimizer.step()
        # The grids allow a first moment of about 64 times the root of the second.
        assert (param - before).abs().max() < (10 if count == 1 else 64)
    ratios = (param / twin).view(-1, 32)[:, count:]
    assert ratios.mean() < 1.2
    if count == 1:
        assert 0.25 < ratios.min() <= ratios.max() < 3
        assert ratios.mean() > 0.95


def test_both_moments_take_nine_eighths_of_a_byte():
    step_together(optimizer := ADAMW([torch.zeros(256, 256)], state_dtype="INT4"))
    assert optimizer.memory_report()["bytes_per_element"] == pytest.approx(1.125, abs=1e-3)


def test_the_state_of_a_transposed_shape_is_refused():
    step_together(saver := ADAMW([torch.zeros(64, 128)], state_dtype="int4"))
    with pytest.raises(ValueError, match=r"shape \(64, 64\), but a parameter of shape \(128, 64\)"):
        ADAMW([torch.zeros(128, 64)]).load_state_dict(saver.state_dict())
