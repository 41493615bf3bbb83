"""What is particular to 4-bit state. The shared tests take it as one more mode."""

import math

import pytest
import torch

from fused_optim import FusedAdam, FusedLAMB, State, extras, rule
from harness import ADAMW, INF, NAN, assert_same, holding, params_of, random, step_together

SIZE = 8192
# The loaded first moment is within 1.5 times Adam's bound for this step, and a gradient then joins.
SLACK = math.sqrt(1.5**2 + 1 / 2)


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
    # Both betas are 1 in float32, and after so many steps these moments are possible.
    optimizer.param_groups[0]["betas"] = (1 - 2**-26, 1 - 2**-50)
    next(iter(optimizer.state.values()))["step"].fill_(2**20)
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


def longest_step(step, beta1=0.9, beta2=0.999):
    """Of exact Adam at a rate of 1, which takes it after gradients that grow by beta2 / beta1."""
    ages = torch.arange(step, dtype=torch.float64)
    grads = (beta1 / beta2) ** ages
    mean = (1 - beta1) * (beta1**ages * grads).sum() / (1 - beta1**step)
    return mean / ((1 - beta2) * (beta2**ages * grads**2).sum() / (1 - beta2**step)).sqrt()


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.5, 0.25)])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_rows_that_seldom_get_a_gradient_move_little_further_than_adam_can(backend, betas, amsgrad):
    param = torch.zeros(256, 64, device=backend)
    optimizer = FusedAdam([param], lr=1.0, betas=betas, amsgrad=amsgrad, state_dtype="int4")
    for step in range(1, 400):
        is_used = torch.rand(256, 1) < (0.5 if step == 1 else 0.01)
        param.grad, before = random(param.shape, backend) * is_used.to(backend), param.clone()
        optimizer.step()
        assert (param - before).abs().max() < SLACK * longest_step(step, *betas)


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["CautiousAdamW", "StableAdamW", "AdEMAMix", "Prodigy"])
def test_the_rules_with_adams_moments_keep_their_steps_near_float32s(device, name):
    options = {"growth_rate": 1.0, "d0": 1.0} if name == "Prodigy" else {}
    options |= {"betas": (0.9, 0.999)} if name == "StableAdamW" else {}
    longest = []
    for dtype in ("int4", "float32"):
        torch.manual_seed(0)
        param = torch.zeros(256, 64, device=device)
        cls = getattr(extras, name)
        optimizer = cls([param], lr=1.0, weight_decay=0, state_dtype=dtype, **options)
        moves = []
        for _ in range(3):
            param.grad, before = random(param.shape, device), param.clone()
            optimizer.step()
            moves.append((param - before).abs().max())
        longest.append(torch.stack(moves))
    assert (longest[0] < 2 * longest[1]).all()
    assert (longest[0] > longest[1] / 2).all()


@pytest.mark.parametrize(
    ("second", "betas"), [(State(), (0.9, 0.99)), (State(nonnegative=True), 0.9)]
)
def test_a_rule_that_cannot_have_adams_moments_is_refused(second, betas):
    def update(param, grad, mean, square, *, betas=betas):
        return param, mean, square

    with pytest.raises(ValueError, match="must be True, False or 'corrected', not 'yes'"):
        rule({"mean": State(), "square": second}, adam_moments="yes")(update)
    with pytest.raises(ValueError, match="with adam_moments, the first two states"):
        rule({"mean": State(), "square": second}, adam_moments=True)(update)


@pytest.mark.parametrize("averages", [True, False])
def test_lamb_gives_no_weight_an_outsized_share_of_its_step(backend, averages):
    param = random((256, 64), backend)
    options = {"grad_averaging": averages, "weight_decay": 0, "max_grad_norm": None}
    optimizer = FusedLAMB([param], lr=1.0, state_dtype="int4", **options)
    scale = 1 if averages else 10
    for step in range(1, 20):
        param.grad, before = random(param.shape, backend) * (step == 1), param.clone()
        optimizer.step()
        moved = (param - before).abs() / scale
        assert moved.max() < SLACK * longest_step(step)
        assert step > 1 or moved.median() > 0.7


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
        assert (param - before).abs().max() < SLACK * longest_step(step + 1)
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
