"""The peers' low-level ops."""

import pytest
import torch

from fused_optim import FusedAdam, FusedLAMB, FusedSGD
from fused_optim.compat import colossalai
from fused_optim.compat.apex import amp_C, multi_tensor_applier
from harness import INF, assert_same, clones, parameters, params_of, step_together


@pytest.fixture
def flag(device):
    return torch.zeros(1, dtype=torch.int32, device=device)


def lists_like(optimizer, buffers):
    """Parameters and zeroed buffers."""
    params = clones(params_of(optimizer))
    return [params, *([torch.zeros_like(param) for param in params] for _ in range(buffers))]


def grads_of(optimizer):
    return [param.grad for param in params_of(optimizer)]


def assert_lists_match(lists, optimizer, *names, compare=assert_same):
    buffers = [[optimizer.state[p][name] for p in params_of(optimizer)] for name in names]
    compare(lists, [params_of(optimizer), *buffers])


@pytest.mark.parametrize("per_tensor", [False, True])
def test_l2norm(flag, per_tensor):
    tensors = [
        torch.full((4,), v, device=flag.device, dtype=d)
        for v, d in ((1.5, torch.half), (2.0, torch.float))
    ]
    total, each = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [tensors], per_tensor)
    assert (total.tolist(), each.tolist(), flag.item()) == ([5], [3, 4] * per_tensor, 0)
    tensors[0][1] = INF
    multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [tensors], per_tensor)
    total, _ = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [[]], per_tensor)
    assert (total.tolist(), total.device, flag.item()) == ([0], flag.device, 1)


def test_scale_clips_in_place_and_casts(flag):
    tensors = [torch.ones(3, device=flag.device)]
    narrow = [torch.empty(3, dtype=torch.bfloat16, device=flag.device)]
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [tensors, tensors], 0.5)
    assert flag.item() == 0
    tensors[0][0] = INF
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [tensors, narrow], 1.0)
    assert (narrow[0].tolist(), flag.item()) == ([INF, 0.5, 0.5], 1)


@pytest.mark.parametrize("mode", [0, 1])
def test_adam_with_masters_and_a_scale(flag, mode):
    optimizer = FusedAdam(
        parameters(flag.device), 0.1, (0.8, 0.9), 1e-3, 0.2, adamw_mode=bool(mode)
    )
    masters, *moments = lists = lists_like(optimizer, 2)
    narrow = [master.detach().half() for master in masters]
    op = colossalai.FusedOptimBuilder().load().multi_tensor_adam
    for step in (1, 2):
        step_together(optimizer)
        all_lists = [[4 * grad for grad in grads_of(optimizer)], narrow, *moments, masters]
        multi_tensor_applier(
            op, flag.fill_(1), all_lists, 0.1, 0.8, 0.9, 1e-3, step, mode, 1, 0.2, 4.0
        )
    assert_lists_match(lists, optimizer, "exp_avg", "exp_avg_sq")
    assert_same(narrow, [master.detach().half() for master in masters])


def test_sgd_and_its_flag(flag):
    optimizer = FusedSGD(parameters(flag.device), 0.1, 0.9, 0.5, 0.2, wd_after_momentum=True)
    lists = lists_like(optimizer, 1)
    copies = [torch.zeros_like(param, dtype=torch.half) for param in lists[0]]

    def call(first):
        all_lists = [[2 * grad for grad in grads_of(optimizer)], *lists, copies]
        multi_tensor_applier(
            amp_C.multi_tensor_sgd, flag, all_lists, 0.2, 0.9, 0.5, 0.1, False, first, True, 0.5
        )

    for first in (True, False):
        step_together(optimizer)
        call(first)
    assert_same(copies, [param.detach().half() for param in lists[0]])
    flag.fill_(1)
    copies[0].zero_()
    call(False)
    assert_lists_match(lists, optimizer, "momentum_buffer")
    assert not copies[0].any()


def test_lamb(flag):
    optimizer = FusedLAMB(parameters(flag.device), 0.1, max_grad_norm=2.0)
    lists = lists_like(optimizer, 2)
    for step in (1, 2):
        step_together(optimizer)
        norm, _ = multi_tensor_applier(
            amp_C.multi_tensor_l2norm, flag, [grads_of(optimizer)], False
        )
        options = (0.1, 0.9, 0.999, 1e-6, step, 1, 0.01, 1, 1, norm, 2.0, False)
        multi_tensor_applier(amp_C.multi_tensor_lamb, flag, [grads_of(optimizer), *lists], *options)
    assert_lists_match(
        lists, optimizer, "exp_avg", "exp_avg_sq", compare=torch.testing.assert_close
    )


def test_lambs_norm_is_not_rounded_to_the_default_dtype(set_default_dtype):
    grad, weight, mean, square = torch.ones(4), torch.ones(4), torch.zeros(4), torch.zeros(4)
    expected = torch.full((4,), 0.1 / 3.337)
    set_default_dtype(torch.bfloat16)
    options = (0.1, 0.9, 0.999, 1e-6, 1, 1, 0.01, 1, 1, 3.337, 1.0)
    amp_C.multi_tensor_lamb(2048, None, [[grad], [weight], [mean], [square]], *options)
    torch.testing.assert_close(mean, expected, rtol=1e-6, atol=0)


def test_colossalais_cpu_adam_with_half_moments():
    optimizer = FusedAdam(parameters(shapes=[(50,)]), 0.1)
    param = params_of(optimizer)[0].detach().clone()
    moments = [torch.zeros(50, dtype=torch.half) for _ in range(2)]
    step_together(optimizer)
    kernel = colossalai.CPUAdamBuilder().load().CPUAdamOptimizer(1e-3, 0.9, 0.999, 1e-8, 0, True)
    kernel.step(1, 0.1, 0.9, 0.999, 1e-8, 0.0, True, param, grads_of(optimizer)[0], *moments, -1)
    [entry] = optimizer.state.values()
    assert_same(
        [param, *moments],
        [*params_of(optimizer), entry["exp_avg"].half(), entry["exp_avg_sq"].half()],
    )


@pytest.mark.parametrize(
    ("counts", "step", "mode", "message"),
    [
        ([1] * 3, 1, 1, "4 or 5 lists"),
        ([1, 1, 1, 2], 1, 1, "equally long"),
        ([1] * 4, 0, 1, "from 1"),
        ([1] * 4, 1, 2, "mode"),
    ],
)
def test_bad_arguments(counts, step, mode, message):
    lists = [[torch.ones(2) for _ in range(count)] for count in counts]
    with pytest.raises(ValueError, match=message):
        amp_C.multi_tensor_adam(1, None, lists, 0.1, 0.9, 0.9, 1e-8, step, mode, 1, 0.0)
    assert all(tensor.eq(1).all() for tensors in lists for tensor in tensors)
