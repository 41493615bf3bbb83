"""l2norm, scale_ and clip_grad_norm_."""

import pytest
import torch

import reference
from fused_optim import clip_grad_norm_, ops
from harness import INF, ISAS, NAN, assert_same, clones, give_grads, parameters, random
from layouts import LAYOUTS

SIZES = [
    *range(40),
    *(edge + by for edge in (2048, 4096, 8192, 16384) for by in (-1, 0, 1)),
    99_999,
]


def assert_norms(tensors):
    each = [reference.norm([torch.view_as_real(t) if t.is_complex() else t]) for t in tensors]
    expected = torch.tensor(each, dtype=torch.float64)
    for actual, wanted in (
        (ops.l2norm(tensors, per_tensor=True), expected),
        (ops.l2norm(iter(tensors)), expected.norm()),
    ):
        assert (actual.dtype, actual.device) == (torch.float32, tensors[0].device)
        torch.testing.assert_close(actual.cpu().double(), wanted, rtol=6.1e-8, atol=0)


@pytest.mark.parametrize("gap", [16, 3])
def test_norms_of_every_size_read_nothing_beyond(backend, dtype, gap):
    memories = [torch.full((size + 2 * gap,), NAN, dtype=dtype, device=backend) for size in SIZES]
    assert_norms([m[gap:-gap].copy_(random(len(m) - 2 * gap)) for m in memories])


def test_norms_of_many_tensors_of_mixed_dtypes(backend):
    dtypes = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64, torch.complex64]
    assert_norms([random(index % 7, backend, dtypes[index % 8]) for index in range(3000)])


def test_norms_of_every_layout(device):
    tensors = [arrange(random((4, 9, 1, 35), device)) for arrange in LAYOUTS.values()]
    assert_norms([*tensors, random(3, device).expand(5, 3), random((), device)])


@pytest.mark.cuda
def test_norms_across_devices():
    assert_norms([random(100 + index, ["cuda", "cpu"][index % 2]) for index in range(5)])


def test_known_norms(backend):
    def full(count, value, dtype=torch.float32):
        return torch.full((count,), value, dtype=dtype, device=backend)

    assert ops.l2norm([full(128, 1 / 64, torch.bfloat16), full(128, 1 / 64)]) == 0.25
    assert ops.l2norm([full(100, 500.0, torch.float16)]) == 5000
    assert ops.l2norm([full(4, 1e30)]) == torch.tensor(2e30)
    assert ops.l2norm(full(4, 1e-30)) == torch.tensor(2e-30)
    assert ops.l2norm([full(0, 1.0)]) == 0
    assert ops.l2norm([full(3, INF)]) == INF
    assert ops.l2norm([full(3, INF), full(1, NAN)]).isnan()


def test_ops_on_nothing():
    assert_same(ops.l2norm([]), torch.tensor(0.0))
    assert_same(ops.l2norm([], per_tensor=True), torch.empty(0))
    assert_same(ops.scale_([], 2.0), torch.tensor(False))
    assert_same(clip_grad_norm_(parameters(), 1.0), torch.tensor(0.0))
    with pytest.warns(UserWarning, match="empty generator"):
        clip_grad_norm_((param for param in []), 1.0)


def test_norms_repeat_to_the_last_bit_of_a_double(device, monkeypatch):
    params = parameters(device, torch.float64, [(3,)]) + parameters(device, shapes=[(300_001,)])
    give_grads(params)
    threads, norms = torch.get_num_threads(), set()
    try:
        for isa, count in zip(ISAS * 4, (1, 2, 3, 5), strict=False):
            monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", isa)
            torch.set_num_threads(count)
            norms.add(float(clip_grad_norm_(params, INF)))
    finally:
        torch.set_num_threads(threads)
    assert len(norms) == 1


@pytest.mark.parametrize("gap", [16, 3])
def test_scaling_every_size_writes_nothing_beyond(backend, dtype, gap):
    memories = [random(size + 2 * gap, backend, dtype) for size in SIZES]
    expected = [memory.clone() for memory in memories]
    for memory in expected:
        memory[gap:-gap] = memory[gap:-gap].float() * 0.3
    flag = ops.scale_([memory[gap:-gap] for memory in memories], 0.3)
    assert_same(memories, expected)
    assert (flag.dtype, flag.shape, flag.device.type, bool(flag)) == (
        torch.bool,
        (),
        backend,
        False,
    )


def test_scaling_between_every_pair_of_dtypes(backend):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    inputs = [random(3000, backend, dtype) for dtype in dtypes for _ in dtypes]
    outputs = [random(3000, backend, dtype) for _ in dtypes for dtype in dtypes]
    before = [tensor.clone() for tensor in inputs]
    ops.scale_(inputs, torch.tensor([4.0], device=backend), out=outputs)
    assert_same(inputs, before)
    assert_same(outputs, [(4 * x.cpu()).to(y.dtype) for x, y in zip(inputs, outputs, strict=True)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scaling_between_every_pair_of_layouts(device, layout):
    values = random((4, 9, 1, 35), device)
    inputs = [arrange(values) for arrange in LAYOUTS.values()]
    outputs = [LAYOUTS[layout](torch.zeros_like(values)) for _ in inputs]
    ops.scale_(inputs, 2, out=outputs)
    ops.scale_(outputs, 2)
    assert_same(outputs, [4 * values] * len(inputs))


@pytest.mark.parametrize("value", [INF, -INF, NAN])
@pytest.mark.parametrize("index", [0, 8191, 20_002])
def test_scaling_reports_inf_and_nan(backend, dtype, value, index):
    tensors = [torch.ones(size, dtype=dtype, device=backend) for size in (5, 20_003, 5)]
    tensors[1][index] = value
    assert ops.scale_(tensors, 1.0)


def test_scaling_by_one_of_the_values(device):
    values = torch.full((100_000,), 2.0, device=device)
    ops.scale_(values, values[0])
    assert (values == 4).all()


def test_scaling_is_seen_by_autograd(device):
    [param] = parameters(device, shapes=[(3,)])
    loss = param.square().sum()
    ops.scale_([param], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.cuda
def test_scaling_across_devices():
    tensors = [torch.ones(3, device="cuda"), torch.tensor([INF, 1.0])]
    assert ops.scale_(tensors, torch.tensor(2.0, device="cuda"))
    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2], [INF, 2]]


def assert_clips_as_torch_does(params, *arguments, pick=list):
    wide = [p.detach().to("cpu", torch.promote_types(p.dtype, torch.float64)) for p in params]
    for param, twin in zip(params, wide, strict=True):
        twin.grad = param.grad.to(twin, copy=True)
    expected = torch.nn.utils.clip_grad_norm_(pick(wide), *arguments)
    norm = clip_grad_norm_(pick(params), *arguments)
    torch.testing.assert_close(norm.cpu(), expected.to(norm.dtype), equal_nan=True)
    for param, twin in zip(params, wide, strict=True):
        torch.testing.assert_close(param.grad.cpu(), twin.grad.to(param.dtype), equal_nan=True)


@pytest.mark.parametrize("norm_type", [2, 1, 0, 0.5, 3.5, -1, "inf", -INF])
@pytest.mark.parametrize("max_norm", [1e-5, 0.5, 1e9])
@pytest.mark.filterwarnings("ignore:Casting complex values")  # by torch's own 0-norm
def test_clipping_by_any_norm(backend, norm_type, max_norm):
    params = [
        *parameters(backend, shapes=[(20_001,), (17,), ()]),
        *parameters(backend, torch.bfloat16),
        *parameters(backend, torch.complex64),
    ]
    give_grads(params)
    assert_clips_as_torch_does(params, max_norm, norm_type)


@pytest.mark.parametrize("norm_type", [2, 1, INF, -INF])
@pytest.mark.parametrize("value", [INF, NAN])
def test_clipping_non_finite_gradients(backend, norm_type, value):
    params = parameters(backend)
    give_grads(params)
    params[1].grad[700] = value
    assert_clips_as_torch_does(params, 1.0, norm_type)


def test_clipping_can_raise_before_it_writes(device):
    params = parameters(device)
    give_grads(params)
    params[1].grad[0] = INF
    before = clones([param.grad for param in params])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    assert_same([param.grad for param in params], before)


@pytest.mark.parametrize("pick", [lambda p: p[0], iter, lambda p: p + p[:1]])
def test_clipping_one_tensor_an_iterator_or_tied_weights(device, pick):
    params = parameters(device)
    give_grads(params)
    assert_clips_as_torch_does(params, 0.5, pick=pick)


def test_clipping_many_strided_gradients_reads_each_parameter_a_few_times():
    reads = []

    class Watched:
        def __init__(self):
            self.strided = torch.ones(4)[::2]

        @property
        def grad(self):
            reads.append(self)
            return self.strided

    assert clip_grad_norm_([Watched() for _ in range(50)], 1.0) == 10
    assert len(reads) <= 2 * 50


@pytest.mark.cuda
@pytest.mark.parametrize("norm_type", [2, 0, INF])
def test_clipping_across_devices(norm_type):
    params = parameters("cuda") + parameters("cpu")
    give_grads(params)
    assert_clips_as_torch_does(params, 0.5, norm_type)
