"""Rules with reductions, and averages, on DTensors."""

import functools
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard

import rules
from fused_optim import FusedAdafactor
from fused_optim._backward import buckets
from fused_optim._step.resolver import Resolver
from harness import ADAMW, LAMB, MUON, NAN, assert_same, params_of
from meshes import (
    gathered,
    give_known_gradients,
    grid,
    offloading_here,
    row,
    step_on_known_gradients,
    whole,
)
from rank_pool import DEVICE
from sharding.test_sharded_bits import ON_A_GRID, ON_A_ROW, both
from sharding.ways import WAYS

pytestmark = [pytest.mark.slow, pytest.mark.cublas]

MAKERS = {"adafactor": FusedAdafactor, "rule": rules.EveryReduction}


def assert_alike(sharded, plain):
    """Sums in float64 that differ in order can, rarely, round to another float32."""
    for one, other in zip(gathered(sharded), gathered(plain), strict=True):
        sides = [key for key in other if other[key].dtype == torch.float32]
        assert one.keys() == other.keys()
        torch.testing.assert_close(*({key: each[key] for key in sides} for each in (one, other)))
    masters = [[whole(o.master_weight(p)) for p in params_of(o)] for o in (sharded, plain)]
    torch.testing.assert_close(*masters)


def like_unsharded(maker, offload):
    mesh, layouts = (grid()[0], ON_A_GRID) if dist.get_world_size() == 4 else (row()[0], ON_A_ROW)
    options = {"ema_decay": 0.9, "max_grad_norm": 1e3, "offload": offload}
    with offloading_here():
        sharded, plain = both(MAKERS[maker], "master-bf16", mesh, layouts, **options)
        for optimizer in (sharded, plain):
            step_on_known_gradients(optimizer, range(3))
        assert_alike(sharded, plain)
        with (
            mock.patch.object(Resolver, "__call__", side_effect=AssertionError),
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        ):
            step_on_known_gradients(sharded, [3])
    if maker == "adafactor":  # one for the norm, and one for each of three rounds of sums
        assert all_reduce.call_count == 4 * mesh.ndim


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("offload", [None, "state"])
@pytest.mark.parametrize("maker", ["adafactor", pytest.param("rule", marks=pytest.mark.compiler)])
def test_shards_get_the_unsharded_results(ranks, device, count, maker, offload):
    ranks.run(device, count, like_unsharded, maker, offload)


def with_uneven_work():
    """A rank without a gradient, a rank that refuses, and a NaN that only one rank has."""
    layouts = [((9, 8), [Shard(0)], True)] * 2
    sharded, _ = both(FusedAdafactor, "master", row()[0], layouts)
    give_known_gradients(params := params_of(sharded), 0)
    params[1].grad = params[1].grad if row()[1] == 0 else None
    sharded.step()
    assert sharded.state[params[0]]["col_var"].placements == (Replicate(),)
    assert sharded.state[params[0]]["row_var"].placements == (Shard(0),)

    sharded.param_groups[0]["lr"] = -1.0 if row()[1] == 1 else 0.1
    before = whole(params[0])
    if row()[1] == 1:
        with pytest.raises(ValueError, match="Invalid learning rate"):
            sharded.step()
    elif DEVICE == "cpu":
        with pytest.raises(RuntimeError, match="another rank refused this step"):
            sharded.step()
    else:  # raising would mean waiting for the GPU
        sharded.step()
        assert sharded.step_skipped
    assert_same(whole(params[0]), before)

    if shutil.which("c++"):
        sharded, _ = both(rules.EveryReduction, "master-bf16", row()[0], layouts)
        give_known_gradients(params := params_of(sharded), 0)
        if row()[1] == 1:
            params[0].grad.to_local()[0, 3] = NAN
        sharded.step()
        assert whole(sharded.state[params[0]]["column"]).isnan().nonzero().tolist() == [[0, 3]]


def test_ranks_with_uneven_work_stay_in_step(ranks, device):
    ranks.run(device, 2, with_uneven_work)


def network():
    """The last layer leaves all ranks but one with an empty shard."""
    torch.manual_seed(0)
    linear = torch.nn.Linear
    model = torch.nn.Sequential(linear(64, 130), torch.nn.Tanh(), linear(130, 64), linear(64, 1))
    for module in (model.to(DEVICE, torch.bfloat16)[0], model[2], model):
        fully_shard(module, mesh=row()[0])
    return model


def loss_of(model, step):
    batch = torch.randn(4, 64, generator=torch.Generator().manual_seed(step * 7 + row()[1]))
    return model(batch.to(DEVICE, torch.bfloat16)).float().square().mean()


def train(model, optimizer, steps):
    for step in steps:
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def in_backward(offload):
    for make in (FusedAdafactor, functools.partial(LAMB, max_grad_norm=None), MUON):
        with offloading_here(), mock.patch.object(buckets, "SMALLEST_BYTES", 1):
            models = network(), network()
            plain, early = (
                make(m.parameters(), master_weights=True, offload=offload) for m in models
            )
            train(models[0], plain, range(2))
            for step in range(2):
                with early.step_in_backward():
                    loss_of(models[1], step).backward()
        assert_same(gathered(early), gathered(plain))


@pytest.mark.parametrize("offload", [None, "state"])
def test_fsdp2_steps_in_backward(ranks, device, offload):
    ranks.run(device, 3, in_backward, offload)


def evaluating_the_averages():
    """FSDP2's root keeps its gathered weights after a forward pass that has no backward."""
    results = []
    for evaluates in (True, False):
        optimizer = ADAMW((model := network()).parameters(), master_weights=True, ema_decay=1.0)
        with torch.no_grad():
            untrained = loss_of(network(), 9)
        train(model, optimizer, range(2))
        if evaluates:
            with torch.no_grad():
                assert loss_of(model, 9) != untrained
                with optimizer.ema_weights():
                    assert loss_of(model, 9) == untrained
        train(model, optimizer, [2])
        results.append(gathered(optimizer))
    assert_same(*results)


def test_fsdp2_evaluates_the_averages_and_then_trains_its_own_weights(ranks, device):
    ranks.run(device, 2, evaluating_the_averages)


def resuming(maker, way, path):
    def start():
        options = {
            "master_weights": True,
            "state_dtype": "bfloat16",
            "max_grad_norm": 1.0,
            "ema_decay": 0.9,
        }
        return (model := network()), MAKERS[maker](model.parameters(), lr=1e-3, **options)

    (save, load), unbroken, resumed = WAYS[way], start(), start()
    train(*unbroken, range(2))
    resumed[0].load_state_dict(unbroken[0].state_dict())
    save(*unbroken, path / "saved")
    load(*resumed, path / "saved")
    for each in (unbroken, resumed):
        train(*each, [2])
    assert_same(gathered(resumed[1]), gathered(unbroken[1]))


@pytest.mark.parametrize(
    "way", ["sharded", "flattened", "full", "broadcast", "whole", "load_optimizer"]
)
@pytest.mark.parametrize("maker", ["adafactor", pytest.param("rule", marks=pytest.mark.compiler)])
def test_resuming_is_exact(ranks, device, maker, way, tmp_path):
    ranks.run(device, 3, resuming, maker, way, tmp_path)


def under_fsdp1():
    model = FullyShardedDataParallel(
        torch.nn.Linear(8, 8).to(DEVICE),
        use_orig_params=True,
        device_id=torch.empty(0, device=DEVICE).device,
    )
    with pytest.raises(ValueError, match="Use fully_shard"):
        FusedAdafactor(model.parameters())
    optimizer = ADAMW(model.parameters(), ema_decay=0.9)
    model(torch.ones(8, device=DEVICE)).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="Use fully_shard"), optimizer.ema_weights():
        pass


def test_fsdp1_is_refused(ranks, device):
    ranks.run(device, 2, under_fsdp1)


def filters_like_unsharded():
    layouts = [((5, 7, 3, 9), [Shard(dim)], False) for dim in (0, 1, 3)] + [
        ((2, 3, 1, 1), [Shard(0)], False)
    ]
    pair = both(rules.ClippedFilters, "master", row()[0], layouts)
    for optimizer in pair:
        step_on_known_gradients(optimizer, range(2))
    assert_alike(*pair)


@pytest.mark.compiler
def test_a_reduction_over_all_dimensions_but_the_first(ranks, device):
    ranks.run(device, 3, filters_like_unsharded)
