"""Statistics and spikes, where each rank has a part of the gradients."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard

from fused_optim import FusedAdafactor, FusedAdamW
from fused_optim._backward import buckets
from harness import ADAMW, LAMB, MUON, assert_same, params_of
from meshes import give_known_gradients, grid, offloading_here, row, step_on_known_gradients, whole
from norms import assert_statistics, norms_around
from rank_pool import DEVICE
from sharding.test_sharded_bits import ON_A_GRID, ON_A_ROW, both
from sharding.test_sharded_sums import loss_of, network

pytestmark = [pytest.mark.slow, pytest.mark.cublas]

MAKERS = {"adamw": ADAMW, "lamb": LAMB, "adafactor": FusedAdafactor, "muon": MUON}


def count_whole(maker, offload):
    mesh, layouts = (grid()[0], ON_A_GRID) if dist.get_world_size() == 4 else (row()[0], ON_A_ROW)
    with offloading_here():
        sharded, _ = both(MAKERS[maker], "master", mesh, layouts, statistics=True, offload=offload)
        for step in range(2):
            give_known_gradients(params := params_of(sharded), step)
            params[0].grad = None if step else params[0].grad
            with norms_around(sharded) as expected:
                sharded.step()
            with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
                assert_statistics(sharded, expected)


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("offload", [None, "state"])
@pytest.mark.parametrize("maker", MAKERS)
def test_dtensors_count_whole_and_any_rank_may_read_alone(ranks, device, count, maker, offload):
    ranks.run(device, count, count_whole, maker, offload)


def in_backward():
    models = network(), network()
    late, early = (FusedAdamW(each.parameters(), statistics=True) for each in models)
    loss_of(models[0], 0).backward()
    with norms_around(late) as expected:
        late.step()
    with mock.patch.object(buckets, "SMALLEST_BYTES", 1), early.step_in_backward():
        loss_of(models[1], 0).backward()
    assert_statistics(early, expected)


def test_a_step_in_backward_under_fsdp2(ranks, device):
    ranks.run(device, 2, in_backward)


def after_a_refusal():
    layouts = [((9, 8), [Shard(0)], True)] * 2
    sharded, _ = both(FusedAdamW, "master", row()[0], layouts, statistics=True)
    give_known_gradients(params := params_of(sharded), 0)
    sharded.param_groups[0]["lr"], before = -1.0 if row()[1] == 1 else 0.1, whole(params[0])
    if row()[1] == 1 or DEVICE == "cpu":
        with pytest.raises((ValueError, RuntimeError), match=r"Invalid learning rate|refused"):
            sharded.step()
    else:  # raising would mean waiting for the GPU
        sharded.step()
    assert_same(whole(params[0]), before)
    sharded.param_groups[0]["lr"] = 0.1
    with norms_around(sharded) as expected:
        sharded.step()
    assert_statistics(sharded, expected)


def test_a_rank_that_refuses_leaves_no_other_waiting(ranks, device):
    ranks.run(device, 2, after_a_refusal)


def under_fsdp1():
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(9, 7, device=DEVICE), torch.randn(3, 9, device=DEVICE)
    plain = FusedAdamW(model.parameters(), statistics=True)
    model(inputs).sum().backward()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with norms_around(plain) as expected:
        plain.step()
    model.load_state_dict(before)
    model.zero_grad()

    device = next(model.parameters()).device
    model = FullyShardedDataParallel(model, use_orig_params=True, device_id=device)
    model(inputs).sum().backward()
    ours = FusedAdamW(model.parameters(), statistics=True)
    with pytest.raises(ValueError, match=r"statistics would be of flat pieces.*norm_group"):
        ours.step()
    ours.norm_group = "world"
    ours.step()
    assert_statistics(ours, expected)


@pytest.mark.filterwarnings("ignore")
def test_fsdp1s_flat_pieces_are_joined_over_norm_group(ranks, device):
    ranks.run(device, 2, under_fsdp1)


def with_a_spike_on_one_rank():
    sharded, _ = both(FusedAdamW, "master", row()[0], [((9, 8), [Shard(0)], True)], skip_spikes=6.0)
    step_on_known_gradients(sharded, range(65))
    [param] = params_of(sharded)
    give_known_gradients([param], 65)
    param.grad.to_local().mul_(1000 if row()[1] == 1 else 1)
    before = whole(param)
    sharded.step()
    assert_same(whole(param), before)
    assert sharded.skipped_steps == 1


def test_all_ranks_skip_a_spike_that_one_has(ranks, device):
    ranks.run(device, 2, with_a_spike_on_one_rank)
