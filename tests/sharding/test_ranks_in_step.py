"""Ranks stay in step when one of them overflows, fails, or holds other amounts than the rest."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullOptimStateDictConfig, FullyShardedDataParallel, StateDictType
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fused_optim import FusedAdamW, clip_grad_norm_
from fused_optim._backward import buckets
from harness import ADAMW, INF, LAMB, MODES, assert_same, give_grads, parameters, random, snapshot
from meshes import gathered, give_known_gradients, row, whole
from rank_pool import DEVICE

pytestmark = pytest.mark.slow


def overflow_on_rank_0(scaler, optimizer, params, unscales=False):
    for overflows in (False, True, False):
        scaler.scale(torch.ones((), device=DEVICE))
        give_grads(params)
        if overflows and dist.get_rank() == 0:
            params[0].grad[0] = INF
        before = snapshot(optimizer)["weights"]
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert all(map(torch.equal, params, before)) == overflows
    assert scaler.get_scale() == 2
    assert all(entry["step"] == 2 for entry in optimizer.state.values())


def torchs_scaler_with_a_norm_group():
    for fuse in (None, True, False):
        for options in ({"max_grad_norm": 1.0}, {}):
            for unscales in (False, True):
                params, scaler = parameters(DEVICE), torch.amp.GradScaler(DEVICE, init_scale=4)
                optimizer = ADAMW(params, norm_group="world", fuse_grad_scaler=fuse, **options)
                overflow_on_rank_0(scaler, optimizer, params, unscales)


def fsdp1s_scaler():
    for dtype in (torch.float16, torch.float32):
        params = parameters(DEVICE, dtype)
        overflow_on_rank_0(ShardedGradScaler(DEVICE, init_scale=4), ADAMW(params), params)


def spread(shape, placement):
    return torch.nn.Parameter(distribute_tensor(random(shape, DEVICE), row()[0], [placement]))


@mock.patch.object(buckets, "SMALLEST_BYTES", 255 * 256 * 4)
def buckets_that_close_at_different_points():
    """The uneven shard fills a bucket on one rank and not on the other."""
    mesh, rank, _ = row()

    def run(in_backward):
        torch.manual_seed(0)
        params = [spread((4, 4), Replicate()), spread((509, 256), Shard(0))]
        params += [spread((4, 4), Replicate()) for _ in range(2)]
        optimizer, loss = ADAMW(params, eps=1.0), 0
        for index, param in enumerate(params):
            as_partial = None if index == 1 else [Partial()]
            loss = loss + (param.to_local(grad_placements=as_partial) * (index + 1 + rank)).sum()
        if in_backward:
            with optimizer.step_in_backward():
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
        return gathered(optimizer)

    assert mesh.size() == 2
    assert_same(run(in_backward=True), run(in_backward=False))


def gradients_that_are_still_on_their_way():
    mesh, _, size = row()
    torch.manual_seed(0)
    shard, values = spread((6, 4), Replicate()), random((6, 4), DEVICE)
    alone, plain = (torch.nn.Parameter(shard.to_local().detach().clone()) for _ in range(2))
    optimizers = [ADAMW([param], max_grad_norm=1.0) for param in (shard, plain, alone)]
    for _ in range(2):
        partial = DTensor.from_local(values / size, mesh, [Partial()])
        shard.grad = partial.redistribute(placements=[Replicate()], async_op=True)
        plain.grad = partial.redistribute(placements=[Replicate()], async_op=True).to_local()
        alone.grad = values
        for optimizer in optimizers:
            optimizer.step()
    assert_same([whole(shard), whole(plain)], [whole(alone)] * 2)
    plain.grad = partial.redistribute(placements=[Replicate()], async_op=True).to_local()
    assert_same(*(clip_grad_norm_([param], 1.0) for param in (plain, alone)))
    assert_same(plain.grad.clone(), alone.grad)


def an_error_on_one_rank():
    """The others skip that step, and raise too if they can know of it without waiting for a GPU."""
    mesh, rank, size = row()
    for kind, options in ((ADAMW, {"max_grad_norm": 1.0}), (LAMB, {"max_grad_norm": None})):
        torch.manual_seed(0)
        params = [spread((5, 3), Shard(0)), spread((4, 4), Replicate())]
        optimizer = kind(params, **options)
        give_known_gradients(params, 0)
        optimizer.step()
        before, entry = copy.deepcopy(gathered(optimizer)), optimizer.state[params[0]]
        params[1].grad = DTensor.from_local(params[1].grad.to_local() / size, mesh, [Partial()])
        if rank == 1:
            with (
                mock.patch.dict(entry, exp_avg="spoilt"),
                pytest.raises(TypeError, match="exp_avg"),
            ):
                optimizer.step()
        elif DEVICE == "cpu":
            with pytest.raises(RuntimeError, match="another rank refused"):
                optimizer.step()
        else:
            optimizer.step()
            assert optimizer.step_skipped
        assert_same(gathered(optimizer), before)
        optimizer.step()
        assert all(entry["step"] == 2 for entry in optimizer.state.values())


def zero_with_a_process_group():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make():
        torch.manual_seed(0)
        options = {"max_grad_norm": 1.0, "norm_group": dist.group.WORLD}
        return ZeroRedundancyOptimizer(params := parameters(DEVICE), FusedAdamW, **options), params

    (zero, params), (resumed, copies) = make(), make()
    give_known_gradients(params, 0)
    zero.step()
    for rank in range(dist.get_world_size()):
        zero.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            torch.save(zero.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each, param in zip(copies, params, strict=True):
        each.data.copy_(param)
    for optimizer, own in ((zero, params), (resumed, copies)):
        give_known_gradients(own, 1)
        optimizer.step()
        norm = torch.cat([param.grad.flatten() for param in own]).norm()
        torch.testing.assert_close(optimizer.optim.grad_norm, norm)
    assert_same(copies, params)


def fsdp1_saves_and_resumes(use_orig_params):
    def make(dtype, options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 65)).to(dtype)
        where = torch.device("cuda:0" if DEVICE == "cuda" else "cpu")
        model = FullyShardedDataParallel(model, use_orig_params=use_orig_params, device_id=where)
        # With offload_to_cpu, the arrays of CPU parameters would all share one buffer of torch's.
        config = FullOptimStateDictConfig(offload_to_cpu=DEVICE != "cpu")
        model.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config)
        return model, ADAMW(model.parameters(), **options)

    def train(model, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            model(random((4, 64), DEVICE, dtype)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    for name in ("master", "master-int8", "stochastic-bf16"):
        dtype, options = MODES[name]
        (model, optimizer), (twin, resumed) = make(dtype, options), make(dtype, options)
        train(model, optimizer, range(2))
        assert not any("q8" in key for key in optimizer.memory_report()["by_key"])
        saved = FullyShardedDataParallel.optim_state_dict(model, optimizer)
        twin.load_state_dict(model.state_dict())
        resumed.load_state_dict(
            FullyShardedDataParallel.optim_state_dict_to_load(twin, resumed, saved)
        )
        train(model, optimizer, range(2, 4))
        train(twin, resumed, range(2, 4))
        assert_same(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "scenario",
    [
        torchs_scaler_with_a_norm_group,
        fsdp1s_scaler,
        buckets_that_close_at_different_points,
        gradients_that_are_still_on_their_way,
        an_error_on_one_rank,
        zero_with_a_process_group,
    ],
)
def test_on_two_ranks(ranks, device, scenario):
    ranks.run(device, 2, scenario)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_saves_and_resumes(ranks, device, use_orig_params):
    ranks.run(device, 2, fsdp1_saves_and_resumes, use_orig_params)
