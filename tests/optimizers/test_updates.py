"""The kernels against the float64 reference."""

import pytest
import torch

from harness import (
    ADAFACTOR,
    ADAMW,
    AMSGRAD,
    ELEMENTWISE,
    INF,
    LAMB,
    MOMENTUM,
    MUON,
    NAN,
    SGD,
    UNSCALED_ADAFACTOR,
    WEIGHTS,
    Trial,
    assert_same,
    each_kind,
    every_built_kernel,
    every_kernel,
    exact,
    give_grads,
    parameters,
    random,
    set_grad,
)

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
EDGES = [edge + by for edge in (1024, 2048, 4096, 8192, 16384, 32768) for by in (-1, 0, 1)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ADAMW, {}),
        (ADAMW, {"maximize": True}),
        (ADAMW, {"bias_correction": False}),
        (ADAMW, {"weight_decay": 0.0, "eps": 0.1, "betas": (0.0, 0.0)}),
        (ADAMW, {"lr": torch.tensor(0.03), "betas": (torch.tensor(0.7), torch.tensor([[0.9]]))}),
        (AMSGRAD, {"maximize": True}),
        (AMSGRAD, {"decoupled_weight_decay": True}),
        (SGD, {"maximize": True}),
        (SGD, {"wd_after_momentum": True}),
        (MOMENTUM, {"wd_after_momentum": True}),
        (MOMENTUM, {"nesterov": True, "dampening": 0.0}),
        (LAMB, {"decoupled_weight_decay": False}),
        (LAMB, {"bias_correction": False, "grad_averaging": False}),
        (LAMB, {"weight_decay": 0.0}),
        (LAMB, {"weight_decay": 0.0, "use_nvlamb": True}),
        (LAMB, {"max_grad_norm": 0}),
        (ADAFACTOR, {"lr": 0.75, "d": 1.25, "beta2_decay": -0.5, "maximize": True}),
        (UNSCALED_ADAFACTOR, {"eps": (0.5, 1e-3), "d": 2.0}),
        pytest.param(MUON, {"nesterov": False, "maximize": True}, marks=pytest.mark.cublas),
    ],
    ids=str,
)
def test_options(kind, options, backend):
    groups = [{"params": parameters(backend, dtype), **own} for dtype, own in WEIGHTS.values()]
    Trial(kind, groups, **options).run(steps=5)


@each_kind(stands_for_kernels=True, compiles=False, multiplies=False, is_a_peers=False)
@pytest.mark.parametrize("gap", [16, 3], ids=["aligned", "misaligned"])
def test_every_size_is_updated_and_its_neighbours_are_not(kind, backend, weights, gap):
    (dtype, options), sizes = weights, [*range(50), *EDGES]
    fences = []

    def fenced(values):
        memory = torch.full((len(values) + 2 * gap,), 7.0, dtype=values.dtype, device=backend)
        fences.extend([memory[:gap], memory[-gap:]])
        return memory[gap:-gap].copy_(values)

    trial = Trial(kind, [fenced(random(size, dtype=dtype)) for size in sizes], **options)
    trial.run(steps=1)
    for param in trial.params:
        param.grad = fenced(random(len(param), dtype=dtype))
        entry = trial.optimizer.state[param]
        entry.update({key: fenced(value) for key, value in entry.items() if value.ndim == 1})
    trial.check_step()
    assert (torch.cat([fence.float() for fence in fences]) == 7).all()


@pytest.mark.slow
@each_kind(stands_for_kernels=True, multiplies=False, is_a_peers=False)
def test_more_tensors_than_a_launch_holds_with_empty_ones_everywhere(kind, device):
    """Whatever the tables' sizes, one of the three rounds has an empty tensor at each boundary."""
    for phase in range(3):
        shapes = [(0 if index % 3 == phase else 1 + index % 5,) for index in range(1102)]
        Trial(kind, parameters(device, shapes=shapes), max_grad_norm=1.0).run(steps=1)


@every_kernel
def test_more_distinct_groups_than_a_launch_holds(kind, device):
    params = parameters(device, shapes=[(2, 3)] * 150)
    Trial(kind, [{"params": [p], "lr": 1e-3 * (1 + i // 2)} for i, p in enumerate(params)]).run()


@every_kernel
def test_alike_groups_in_a_row_and_one_that_is_edited(kind, device):
    trial = Trial(kind, [{"params": [param]} for param in parameters(device, shapes=[(2, 3)] * 40)])
    trial.run(steps=1)
    trial.optimizer.param_groups[17]["lr"] = trial.groups[17]["lr"] = 0.5
    trial.run(steps=1)


@every_kernel
def test_empty_groups_and_no_gradients(kind, device):
    groups = [{"params": []}, {"params": parameters(device)}, {"params": []}]
    trial = Trial(kind, groups, max_grad_norm=1.0)
    trial.check_step()
    assert trial.optimizer.grad_norm == 0
    assert not trial.optimizer.step_skipped
    trial.run()


@every_built_kernel
@pytest.mark.parametrize(("order", "options"), [(1, {}), (-1, {"master_weights": False})], ids=str)
def test_every_pair_of_parameter_and_gradient_dtype_in_one_group(kind, backend, order, options):
    pairs = [(own, grad) for own in FLOATS for grad in FLOATS][::order]
    trial = Trial(kind, [random((6, 250), backend, own) for own, _ in pairs], **options)
    for _ in range(2):
        for param, (_, grad_dtype) in zip(trial.params, pairs, strict=True):
            set_grad(param, random((6, 250), backend).to(grad_dtype))
        trial.check_step()


@every_kernel
def test_8_bit_gradients(kind, device):
    trial = Trial(kind, parameters(device))
    for param in trial.params:
        set_grad(param, random(param.shape, device).to(torch.float8_e4m3fn))
    trial.check_step()


@each_kind(stands_for_kernels=True, takes_complex=True, compiles=False)
def test_complex_parameters(kind, backend):
    Trial(kind, parameters(backend, torch.complex64) + parameters(backend, torch.complex128)).run()


@every_built_kernel
def test_float64_parameters(kind, backend):
    Trial(kind, parameters(backend, torch.float64)).run()


@pytest.mark.cuda
@pytest.mark.parametrize("first", ["cpu", "cuda"])
@every_kernel
def test_cpu_and_cuda_parameters_together(kind, first):
    other = "cuda" if first == "cpu" else "cpu"
    params = parameters(first) + parameters(other, torch.bfloat16) + parameters(first)
    Trial(kind, params, max_grad_norm=0.5, lr=torch.tensor(0.03, device=other)).run()


@every_kernel
def test_each_parameter_counts_its_own_steps(kind, device):
    always, sometimes, late = parameters(device)
    trial = Trial(kind, [late, sometimes, always])
    for step in range(6):
        trial.optimizer.zero_grad()
        give_grads([always] + [sometimes] * (step % 2) + [late] * (step >= 4))
        trial.check_step()
    assert [int(trial.optimizer.state[p]["step"]) for p in (always, sometimes, late)] == [6, 3, 2]


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        (ADAMW, {"betas": (0.5, 0.7), "amsgrad": True, "bias_correction": False}),
        (SGD, {"momentum": 0.8, "maximize": True}),
        (LAMB, {"betas": (0.5, 0.7), "weight_decay": 0.0}),
    ],
    ids=str,
)
def test_groups_have_their_own_options(kind, second, device):
    groups = [{"params": parameters(device)}, {"params": parameters(device), **second}]
    Trial(kind, [*groups, {"params": parameters(device), "lr": 0.2}]).run()


def test_momentum_turned_on_later_starts_from_the_gradient(device):
    trial = Trial(SGD, parameters(device), dampening=0.5)
    trial.run()
    assert all(entry.keys() == {"step"} for entry in trial.optimizer.state.values())
    trial.optimizer.param_groups[0]["momentum"] = trial.groups[0]["momentum"] = 0.9
    trial.state.clear()
    trial.run()


@every_built_kernel
def test_float16_with_tiny_gradients(kind, backend):
    trial = Trial(kind, parameters(backend, torch.float16))
    for _ in range(3):
        give_grads(trial.params, scale=1e-6)
        trial.check_step()


@every_built_kernel
def test_zero_learning_rate_keeps_the_very_bits(kind, backend, weights):
    dtype, options = weights
    param = torch.tensor([[0.0, -0.0, 1e-40, 1.5, INF]] * 9, device=backend).to(dtype)
    before = param.clone()
    optimizer = kind([param], lr=0.0, **options)
    for grad in (0.0, 1.0):
        param.grad = torch.full_like(param, grad)
        optimizer.step()
    assert torch.equal(param.view(torch.uint8), before.view(torch.uint8))
    assert optimizer.state_of(param).keys() == set(kind.buffers)


@pytest.mark.parametrize("kind", ELEMENTWISE, ids=str)
def test_nan_stays_nan_and_stays_put(kind, backend, weights):
    dtype, options = weights
    param = random(40, backend, dtype)
    bits = param.view(torch.int32 if dtype == torch.float32 else torch.int16)
    bits[3], bits[35] = -1, torch.iinfo(bits.dtype).max  # rounding these up would leave the NaNs
    param.grad = random(40, backend, dtype)
    param.grad[20] = NAN
    kind([param], **options).step()
    assert param.isnan().nonzero().flatten().tolist() == [3, 20, 35]


@pytest.mark.parametrize("kind", [ADAFACTOR, UNSCALED_ADAFACTOR], ids=str)
def test_a_variance_that_forgets_everything_becomes_a_far_smaller_square(kind, backend):
    trial = Trial(kind, [param := torch.ones(2, device=backend)], beta2_decay=0.0)
    for grad in ([1.0, 1.0], [1e-4, 1.0]):
        param.grad = torch.tensor(grad, device=backend)
        trial.check_step()


def test_lamb_reports_its_trust_ratios(device):
    decayed, zero, undecayed, idle = parameters(device, shapes=[(3000,), (4,), (5,), (6,)])
    zero.data.zero_()
    groups = [{"params": [idle, decayed, zero]}, {"params": [undecayed], "weight_decay": 0.0}]
    optimizer = LAMB(groups, max_grad_norm=None)
    assert optimizer.trust_ratios() == {}
    give_grads([decayed, zero, undecayed])
    weights, grad = exact(decayed), exact(decayed.grad)
    optimizer.step()

    ratios = optimizer.trust_ratios()
    change = grad / (grad.abs() + 1e-6) + 0.125 * weights
    assert ratios.keys() == {decayed, zero, undecayed}
    assert float(ratios[decayed]) == pytest.approx(float(weights.norm() / change.norm()), rel=1e-6)
    assert_same([ratios[zero], ratios[undecayed]], [torch.tensor(1.0)] * 2)


@pytest.mark.cuda
def test_trust_ratios_across_devices():
    params = [torch.full((4,), 1.0 + i, device=d) for i, d in enumerate(["cuda", "cpu"] * 2)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = LAMB(params, weight_decay=0.0, use_nvlamb=True)
    optimizer.step()
    ratios = [float(optimizer.trust_ratios()[param]) for param in params]
    assert ratios == pytest.approx([1, 2, 3, 4], rel=1e-4)
