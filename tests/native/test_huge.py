"""Sizes at which 32-bit indices and float32 sums go wrong."""

import math

import pytest
import torch

import rules
from fused_optim import CPUAdamW, FusedAdafactor, FusedMuon, clip_grad_norm_, offload_weights, ops
from fused_optim._runtime import meminfo
from harness import ADAGRAD, ADAMW, INF, MOMENTUM, SGD, assert_same

pytestmark = pytest.mark.huge

# Masters would take 8 GB more in each test. They have two tests of their own.
PLAIN = {"master_weights": False}
each_size = pytest.mark.parametrize("size", [2**32 + 5, 2**31 + 5])


def require_memory(device, needed):
    if device == "cuda":
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    else:
        free = meminfo.free_bytes()
    if needed > 0.95 * free - 2e9:
        pytest.skip(f"needs {needed / 1e9:.0f} GB of {device} memory")


def filled(size, value, device):
    return torch.full((size,), value, dtype=torch.bfloat16, device=device)


def assert_all_equal(tensor, value):
    for piece in tensor.split(2**30):
        assert_same(torch.stack(piece.aminmax()), value.expand(2))


@each_size
def test_steps(kind, device, size):
    require_memory(device, size * (4 + 4 * len(kind.buffers)))
    param, small = filled(size, 1.0, device), filled(4, 1.0, device)
    param.grad, small.grad = filled(size, 0.5, device), filled(4, 0.5, device)
    optimizer = kind([param, small], max_grad_norm=INF, **PLAIN)
    optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx(0.5 * math.sqrt(size + 4), rel=1e-7)
    assert small[0] < 1
    assert_all_equal(param, small[0])
    for key in kind.buffers:
        assert_all_equal(optimizer.state[param][key], optimizer.state[small][key][0])


@each_size
@pytest.mark.parametrize("rounding", ["master_weights", "stochastic_rounding"])
def test_steps_with_8_bit_state(device, size, rounding):
    require_memory(device, size * 8.2)
    param = filled(size, 1.0, device)
    param.grad = filled(size, 0.5, device)
    optimizer = ADAMW(
        [param], state_dtype=torch.int8, weight_decay=0.0, lr=0.25, **{rounding: True}
    )
    optimizer.step()
    assert float(param.min()) == pytest.approx(0.75, abs=2**-8)
    assert float(param.max()) == pytest.approx(0.75, abs=2**-8)
    state = optimizer.state[param]
    assert_all_equal(state["exp_avg_q8v1_scales"], state["exp_avg_q8v1_scales"][0])
    assert state["exp_avg_q8v1"].min() > 0


@each_size
def test_steps_with_4_bit_state(device, size):
    """Four bits hold these moments exactly, so the second step shows that they were read back."""
    require_memory(device, size * 5.2)
    param, small = filled(size, 1.0, device), filled(4096, 1.0, device)
    optimizer = ADAMW([param, small], state_dtype="int4", lr=0.25, betas=(0.5, 0.75), **PLAIN)
    param.grad, small.grad = filled(size, 0.5, device), filled(4096, 0.5, device)
    optimizer.step()
    optimizer.step()
    assert float(small[0]) == pytest.approx((31 / 32 - 0.25) * 31 / 32 - 0.25, abs=2**-8)
    assert_all_equal(param, small[0])


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_rows(device):
    rows, width = 2**22 + 1, 1024
    require_memory(device, 8 * rows * width)
    param = filled(rows * width, 1.0, device).view(rows, width)
    ends = torch.tensor([[0, rows - 1]], device=device)
    param.grad = torch.sparse_coo_tensor(ends, param[:2] / 2, param.shape)
    optimizer = ADAGRAD([param], lr=0.25, weight_decay=0.0)
    optimizer.step()
    assert_all_equal(param[ends[0]].view(-1), param.new_tensor(0.75))
    assert_all_equal(param[1:-1].view(-1), param.new_tensor(1.0))
    assert_all_equal(optimizer.state[param]["sum"][-1], torch.tensor(0.25))


@pytest.mark.parametrize("shape", [(2**16 + 1, 2**16 + 1), (3, 2**30 + 1), (2**31 + 5,)], ids=str)
def test_sums_along_rows_and_columns(device, shape):
    size = math.prod(shape)
    require_memory(device, 4 * size + 16 * max(shape))
    param, small = (filled(math.prod(each), 1.0, device).view(each) for each in (shape, (2, 2)))
    param.grad, small.grad = torch.full_like(param, 0.5), torch.full_like(small, 0.5)
    optimizer = FusedAdafactor([param, small], lr=0.25, **PLAIN)
    optimizer.step()
    assert_all_equal(param.view(-1), param.new_tensor(0.75))
    for key in optimizer.state[param].keys() - {"step"}:
        assert_all_equal(optimizer.state[param][key].view(-1), torch.tensor(0.25))


@each_size
def test_averages(device, size):
    require_memory(device, 8 * size)
    param = filled(size, 1.0, device)
    param.grad = filled(size, 0.5, device)
    optimizer = SGD([param], lr=1.0, weight_decay=0.0, ema_decay=0.75, **PLAIN)
    optimizer.step()
    assert_all_equal(optimizer.state[param]["average_fp32v1"], torch.tensor(0.875))


@each_size
def test_ops(device, size):
    require_memory(device, 2 * size)
    values = filled(size, 1.0, device)
    assert not ops.scale_([values], 2.0)
    assert_all_equal(values, values.new_tensor(2.0))
    values[-1] = 2.0**20
    expected = math.sqrt(4 * (size - 1) + 2**40)
    assert float(ops.l2norm([values], per_tensor=True)) == pytest.approx(expected, rel=1e-7)
    param = values.new_empty(()).expand(size)
    param.grad = values
    assert clip_grad_norm_([param], INF, norm_type=INF) == 2**20


def test_noise(device):
    require_memory(device, 2 * (size := 2**32 + 2**20))
    values = filled(size, 0.0, device)
    ops.add_noise_([values], 2.0, seed=1)
    for piece in values.split(2**28):
        assert float(piece.float().std()) == pytest.approx(2.0, rel=0.01)
    assert not torch.equal(values[: 2**20], values[-(2**20) :])


@pytest.mark.cuda
def test_a_rule():
    require_memory("cuda", 8 * (size := 2**32 + 5))
    param = filled(size, 1.0, "cuda")
    param.grad = filled(size, 0.5, "cuda")
    optimizer = rules.Lion([param], lr=0.25, betas=(0.5, 0.75), **PLAIN)
    optimizer.step()
    assert_all_equal(param, param.new_tensor(0.75))
    assert_all_equal(optimizer.state[param]["exp_avg"], torch.tensor(0.125))


@pytest.mark.cuda
def test_decoding_and_encoding():
    require_memory("cuda", 13 * (size := 2**32 + 5))
    param = filled(size, 1.0, "cuda")
    param.grad = filled(size, 0.5, "cuda")
    options = {"lr": 2**-10, "weight_decay": 0.0, "master_weights": True, "state_dtype": "int8"}
    optimizer = MOMENTUM([param], **options)
    optimizer.step()
    assert_all_equal(optimizer.master_weight(param), torch.tensor(1 - 2**-11))
    optimizer.load_state_dict(optimizer.torch_state_dict())
    assert_all_equal(optimizer.torch_state_dict()["state"][0]["momentum_buffer"], torch.tensor(0.5))


@pytest.mark.cuda
@pytest.mark.parametrize("beta2", [None, 0.95])
def test_muon(beta2):
    """The gradient is identity matrices side by side, whose rows are already orthogonal."""
    side, blocks = 1024, 4097
    require_memory("cuda", 13 * side * side * blocks)
    param = filled(side * side * blocks, 0.0, "cuda").view(side, -1)
    param.grad = torch.eye(side).to(param).repeat(1, blocks)
    FusedMuon([param], lr=math.sqrt(blocks), beta2=beta2, **PLAIN).step()
    diagonals = param.view(side, blocks, side).diagonal(dim1=0, dim2=2)
    assert -1.25 < diagonals.min() == diagonals.max() < -0.6  # the iteration's range
    diagonals.zero_()
    assert_all_equal(param.view(-1), param.new_zeros(()))


def test_the_norm_of_a_billion_elements(device):
    require_memory(device, 4e9)
    pattern = torch.randn(10**6, device=device)
    expected = math.sqrt(1000) * float(pattern.double().norm())
    assert float(ops.l2norm([pattern.repeat(1000)])) == pytest.approx(expected, rel=1e-7)


@pytest.mark.cuda
@pytest.mark.parametrize("compute", ["cpu", "gpu"])
def test_offload(compute):
    size, options = 2**32 + 5, {"stochastic_rounding": True, "state_dtype": torch.int8}
    require_memory("cuda", 13 * size)
    require_memory("cpu", 3 * size)
    resident, offloaded = filled(size, 1.0, "cuda"), filled(size, 1.0, "cuda")
    resident.grad = offloaded.grad = torch.empty_like(resident).uniform_()
    ADAMW([resident], **options).step()
    CPUAdamW([offloaded], offload_compute=compute, **ADAMW.options, **options).step()
    assert torch.equal(offloaded, resident)


def test_a_weight_on_the_host(device):
    rows, width = 2**21 + 1, 1024
    require_memory(device, 6 * rows * width)
    require_memory("cpu", (10 if device == "cpu" else 4) * rows * width)
    values = filled(rows * width, 1.0, device).view(rows, width)
    table = offload_weights(torch.nn.Embedding.from_pretrained(values, freeze=False), device)
    del values
    optimizer = SGD(table.parameters(), lr=0.25, weight_decay=0.0, **PLAIN)
    ends = torch.tensor([0, rows - 1], device=device)
    table(ends).sum().backward()
    optimizer.step()
    assert table(ends).unique().tolist() == [0.75]
    assert_all_equal(table.weight.detach()[1:-1].view(-1), table.weight.new_tensor(1.0))
