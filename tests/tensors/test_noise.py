"""ops.add_noise_."""

import pytest
import torch

from fused_optim import ops
from harness import NAN, assert_same, random


def noise(device, sizes, dtype=torch.float32, std=1.0, **options):
    tensors = [torch.zeros(size, dtype=dtype, device=device) for size in sizes]
    ops.add_noise_(tensors, std, **options)
    return torch.cat(tensors)


def test_it_is_standard_normal_and_repeats_nowhere(device):
    values = noise(device, [1, 0, 9_000_001, 777, 3_000_000], std=2.0, seed=1).double() / 2
    moments = torch.stack([(values**power).mean() for power in (1, 2, 3, 4)]).cpu()
    torch.testing.assert_close(moments, torch.tensor([0, 1, 0, 3]).double(), atol=0.015, rtol=0)
    pairs = values[: 2 * (len(values) // 2)].float().view(torch.int64)
    for shifted in (pairs, values[1 : 1 + 2 * len(pairs) - 2].float().view(torch.int64)):
        assert len(shifted.unique()) > 0.999 * len(shifted)
    assert abs((values[1:] * values[:-1]).mean()) < 0.002


def test_a_seed_repeats_whatever_came_between(device):
    first = noise(device, [5, 1000], seed=2**64 - 1)
    others = [noise(device, [5, 1000], seed=seed) for seed in (None, None, 0, 2**32)]
    assert_same(noise(device, [5, 1000], seed=2**64 - 1), first)
    assert len({float(values.sum()) for values in [first, *others]}) == 5


def test_without_a_seed_it_follows_torchs(device):
    torch.manual_seed(3)
    first = noise(device, [100])
    torch.manual_seed(3)
    assert_same(noise(device, [100]), first)


def test_a_negative_std_takes_it_back_in_any_dtype_and_layout(device):
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)
    whole = random((20, 30), device)
    tensors = [*(random(1001, device, d) for d in dtypes), whole[::2].T, random(9).requires_grad_()]
    before, gaps = [tensor.detach().clone() for tensor in tensors], whole[1::2].clone()
    ops.add_noise_(tensors, 0.5, seed=4)
    for tensor, original in zip(tensors, before, strict=True):
        assert 0.15 < (tensor.detach() - original).abs().double().mean() < 0.8
    ops.add_noise_(tensors, torch.tensor(-0.5, device=device), seed=4)
    for tensor, original in zip(tensors, before, strict=True):
        assert (tensor.detach() - original).abs().max() <= 4 * torch.finfo(tensor.dtype).eps
    assert_same(whole[1::2], gaps)
    assert tensors[-1]._version == 2


def test_every_dtype_gets_the_same_noise_rounded(backend, dtype):
    assert_same(
        noise(backend, [70, 5000], dtype, seed=5), noise(backend, [70, 5000], seed=5).to(dtype)
    )


@pytest.mark.parametrize(
    ("extra", "std", "seed", "message"),
    [
        (torch.zeros(2, dtype=torch.int32), 1.0, None, r"tensors\[1\]"),
        (None, 1.0, None, "share memory"),
        (torch.zeros(2), NAN, None, "std"),
        (torch.zeros(2), "1", None, "std"),
        (torch.zeros(2), 1.0, -1, "seed"),
    ],
)
def test_bad_input_writes_nothing(extra, std, seed, message):
    values = torch.zeros(3)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.add_noise_([values, values if extra is None else extra], std, seed=seed)
    assert not values.any()


@pytest.mark.cuda
def test_it_follows_the_current_stream():
    expected = noise("cuda", [5000], seed=6)
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.ones(5000, device="cuda")
        torch.cuda._sleep(100_000_000)
        ops.add_noise_(values.zero_(), 1.0, seed=6)
        assert_same(values, expected)
