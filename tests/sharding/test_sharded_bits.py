"""Given the same gradients, shards get the bits of the unsharded run, in every format."""

import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import rules
from fused_optim import FusedMuon
from fused_optim._step.resolver import Resolver
from harness import ADAMW, ELEMENTWISE, LAMB, MODES, assert_same, params_of, random
from meshes import (
    gathered,
    give_known_gradients,
    grid,
    offloading_here,
    placed_like,
    row,
    step_on_known_gradients,
    whole,
)
from rank_pool import DEVICE

pytestmark = pytest.mark.slow

# A shape, placements, and whether a DTensor of them has blocks that stay on one rank.
# Tensors of under 4,096 elements have float32 state under state_dtype=int8, sharded or not.
ON_A_ROW = [
    ((131, 64), [Shard(0)], True),  # uneven
    ((1, 4096), [Shard(0)], True),  # empty shards
    ((23, 192), [Shard(1)], True),
    ((5, 32, 3, 9), [Shard(0)], True),
    ((3, 47, 32), [Shard(1)], True),
    ((12, 2, 192), [_StridedShard(0, split_factor=2)], True),
    ((2, 12, 192), [_StridedShard(1, split_factor=2)], True),
    ((4099,), [Replicate()], True),
    ((65, 67), [Shard(0)], False),
    ((65, 67), [Shard(1)], False),
    ((130, 32), [Shard(1)], False),
    ((6144,), [Shard(0)], False),
    ((7, 5), [Shard(0)], True),
    ((7, 1), [Shard(1)], True),
    ((), [Replicate()], True),
]
ON_A_GRID = [
    ((67, 64), [Replicate(), Shard(0)], True),
    ((67, 64), [Shard(0), Shard(1)], True),
    ((67, 64), [Shard(0), Shard(0)], True),
    ((68, 64), [_StridedShard(0, split_factor=2), Shard(0)], True),
    ((3, 23, 64), [Shard(1), Shard(2)], True),
    ((9, 21, 23), [Shard(2), Shard(1)], False),
]


def both(make, mode, mesh, layouts, memory_format=torch.contiguous_format, **extra):
    """A sharded optimizer, and an unsharded one with bfloat16 state where the shards have it."""
    (dtype, options), plain, sharded = MODES[mode], [], []
    torch.manual_seed(0)
    for shape, placements, has_blocks in layouts:
        weights = random(shape, DEVICE, dtype).contiguous(memory_format=memory_format)
        falls_back = options.get("state_dtype") in (torch.int8, torch.int4) and not has_blocks
        own = {"state_dtype": torch.bfloat16} if falls_back else {}
        plain.append({"params": [torch.nn.Parameter(weights.clone())], **own})
        shard = distribute_tensor(weights, mesh, placements, src_data_rank=None)
        sharded.append({"params": [torch.nn.Parameter(shard)]})
    return make(sharded, **options, **extra), make(plain, **options, **extra)


def assert_step_alike(sharded, plain):
    for optimizer in (sharded, plain):
        step_on_known_gradients(optimizer, range(3))
    assert_same(gathered(sharded), gathered(plain))


def in_one_format(mode):
    mesh, layouts = (grid()[0], ON_A_GRID) if dist.get_world_size() == 4 else (row()[0], ON_A_ROW)
    with offloading_here():
        sharded, plain = both(ADAMW, mode, mesh, layouts)
        assert_step_alike(sharded, plain)
        with mock.patch.object(Resolver, "__call__", side_effect=AssertionError):
            step_on_known_gradients(sharded, [3])


def muons_adamw(groups, **options):
    return FusedMuon([{**group, "use_muon": False} for group in groups], **options)


def for_every_optimizer():
    for make in (*ELEMENTWISE, muons_adamw, *([rules.AdamW] if shutil.which("c++") else [])):
        assert_step_alike(*both(make, "master-int8", row()[0], ON_A_ROW))


def with_norms():
    """A norm that differs in its last bits may change which way a few values are rounded."""
    for kind in (ADAMW, LAMB):
        optimizers = both(kind, "master-int8", row()[0], ON_A_ROW, max_grad_norm=1.0)
        for optimizer in optimizers:
            step_on_known_gradients(optimizer, range(3))
        masters = [[whole(o.master_weight(p)) for p in params_of(o)] for o in optimizers]
        torch.testing.assert_close(*masters)


def channels_last():
    layouts = [((7, 32, 5, 4), [Shard(0)], True), ((7, 32, 5, 4), [Shard(1)], False)]
    for mode in ("master-int8", "master-int4", "stochastic-bf16"):
        assert_step_alike(*both(ADAMW, mode, row()[0], layouts, torch.channels_last))


def the_report_shows_the_fallback():
    optimizer, _ = both(ADAMW, "int8", row()[0], [ON_A_ROW[0], ON_A_ROW[8]])
    optimizer.init_state()
    narrow, fallen = (param.to_local().numel() for param in params_of(optimizer))
    by_key = optimizer.memory_report()["by_key"]
    assert (by_key["exp_avg_q8v1"], by_key["exp_avg_q8v1_scales"]) == (narrow, narrow // 16)
    assert by_key["exp_avg_bf16v1"] == 2 * fallen


def masters_by_hand():
    for dtype_mode in ("master-int8", "fp16-master-int8"):
        sharded, plain = both(ADAMW, dtype_mode, row()[0], ON_A_ROW)
        for index, (shard, param) in enumerate(zip(*map(params_of, (sharded, plain)), strict=True)):
            value = random(param.shape)
            spread = placed_like(shard.float(), value) if index % 2 else value
            sharded.set_master_weight(shard, spread)
            plain.set_master_weight(param, value)
            assert_same(whole(sharded.master_weight(shard)), value)
        assert_step_alike(sharded, plain)


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 128), torch.nn.Linear(128, 67)]
    return torch.nn.Sequential(*layers).to(DEVICE, torch.bfloat16)


def assert_trains_alike(model, **extra):
    """Real backward passes, whose gradients the unsharded run is then given."""
    options = {**MODES["master-int8"][1], **extra}
    sharded, plain = ADAMW(model.parameters(), **options), ADAMW(network().parameters(), **options)
    for _ in range(3):
        model(random((4, 64), DEVICE, torch.bfloat16)).square().sum().backward()
        for shard, param in zip(params_of(sharded), params_of(plain), strict=True):
            param.grad = whole(shard.grad).to(DEVICE)
        for optimizer in (sharded, plain):
            optimizer.step()
            optimizer.zero_grad()
    assert_same(gathered(sharded), gathered(plain))
    assert all("exp_avg_q8v1" in sharded.state[layer.weight] for layer in model)


def under_fsdp2():
    mesh = row()[0]
    assert_trains_alike(fully_shard(network(), mesh=mesh))
    policy = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    assert_trains_alike(fully_shard(network(), mesh=mesh, offload_policy=policy))
    with offloading_here():
        for offload in ({"compute": "cpu"}, {"compute": "gpu", "gpu_state_bytes": 20_000}):
            assert_trains_alike(fully_shard(network(), mesh=mesh), offload=offload)


def in_backward():
    models = [fully_shard(network(), mesh=row()[0]) for _ in range(2)]
    late, early = (ADAMW(model.parameters(), **MODES["master-int8"][1]) for model in models)
    for _ in range(2):
        batch = random((4, 64), DEVICE, torch.bfloat16)
        models[0](batch).square().sum().backward()
        late.step()
        late.zero_grad()
        with early.step_in_backward():
            models[1](batch).square().sum().backward()
    assert_same(gathered(early), gathered(late))


def under_hsdp_and_tensor_parallelism():
    mesh, outer, inner = grid()
    assert_trains_alike(fully_shard(network(), mesh=mesh))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    assert_trains_alike(parallelize_module(network(), inner, plan))
    assert_trains_alike(fully_shard(parallelize_module(network(), inner, plan), mesh=outer))


def more_shards_than_one_launch_places():
    layouts = [((3, 3 + index % 4), [Shard(index % 2)], True) for index in range(600)]
    sharded, plain = both(ADAMW, "stochastic-bf16", row()[0], layouts)
    for optimizer in (sharded, plain):
        give_known_gradients(params_of(optimizer), 0)
        optimizer.step()
    for shard, param in zip(params_of(sharded), params_of(plain), strict=True):
        assert torch.equal(shard.to_local(), placed_like(shard, param.detach()).to_local())


@pytest.mark.parametrize("name", MODES)
@pytest.mark.parametrize("count", [2, 3])
def test_in_each_format(ranks, device, count, name):
    ranks.run(device, count, in_one_format, name)


@pytest.mark.parametrize(
    "scenario",
    [
        for_every_optimizer,
        with_norms,
        channels_last,
        the_report_shows_the_fallback,
        masters_by_hand,
        under_fsdp2,
        in_backward,
        more_shards_than_one_launch_places,
    ],
)
def test_on_three_ranks(ranks, device, scenario):
    ranks.run(device, 3, scenario)


@pytest.mark.parametrize("name", ["master-int8", "stochastic-bf16", "offloaded-to-gpu"])
def test_on_a_grid(ranks, device, name):
    ranks.run(device, 4, in_one_format, name)


def test_models_on_a_grid(ranks, device):
    ranks.run(device, 4, under_hsdp_and_tensor_parallelism)
