"""Muon on several ranks gives one rank's results, to the rounding of its 16-bit products."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from ways import WAYS

from fused_optim import FusedMuon, GradScaler, muon_groups
from fused_optim._sharding import exchange, owners
from harness import INF, MODES, assert_same, params_of, random, through_a_file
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

pytestmark = [pytest.mark.slow, pytest.mark.cublas]

BATCH = {"matrices": "batch"}
# A shape, its placements or None for a plain tensor, and its group's keys.
ON_A_ROW = [
    ((131, 64), [Shard(0)], {}),  # uneven
    ((1, 4096), [Shard(0)], {}),  # empty shards
    ((23, 192), [Shard(1)], {}),
    ((128, 320), [Shard(0)], {}),  # the Gram form
    ((24, 192), [_StridedShard(0, split_factor=2)], {}),
    ((70, 64), [Replicate()], {}),
    ((160, 32), [Shard(0)], {"split_sizes": [100, 40, 20]}),
    ((17, 32, 3, 3), [Shard(0)], {}),
    ((5, 32, 64), [Shard(0)], BATCH),  # each expert is on one rank
    ((1, 64, 64), [Shard(0)], BATCH),
    ((5, 9, 7), [Shard(0)], BATCH),
    ((2, 5, 16, 32), [Shard(1)], BATCH),
    ((5, 47, 32), [Shard(1)], {**BATCH, "split_sizes": [40, 7]}),
    ((7, 5), None, {}),
    ((7, 5), [Shard(0)], {"use_muon": False}),
]
ON_A_GRID = [
    ((67, 64), [Replicate(), Shard(0)], {}),
    ((67, 64), [Shard(0), Replicate()], {}),
    ((67, 64), [Replicate(), Replicate()], {}),
    ((67, 64), [Shard(0), Shard(1)], {}),
    ((67, 64), [Shard(0), Shard(0)], {}),
    ((1, 64), [Shard(0), Shard(0)], {}),
    ((68, 64), [_StridedShard(0, split_factor=2), Shard(0)], {"split_sizes": [60, 8]}),
    ((5, 32, 64), [Replicate(), Shard(0)], BATCH),
    ((5, 32, 64), [Shard(0), Shard(1)], BATCH),
    ((1, 64, 64), [Shard(1), Shard(0)], BATCH),
]


@contextlib.contextmanager
def small_waves():
    owners.plan_waves.cache_clear()
    with mock.patch.object(owners, "WAVE_BYTES", 4096):
        yield
    owners.plan_waves.cache_clear()


def both(layouts, mesh, dtype=torch.float32, replica_group=None, cls=FusedMuon, **options):
    """An optimizer that uses the other ranks, and one that does everything by itself."""
    torch.manual_seed(0)
    shared, alone = [], []
    for shape, placements, keys in layouts:
        weights = random(shape, DEVICE, dtype)
        alone.append({"params": [torch.nn.Parameter(weights.clone())], **keys})
        if mesh and placements:
            weights = distribute_tensor(weights, mesh, placements, src_data_rank=None)
        shared.append({"params": [torch.nn.Parameter(weights)], **keys})
    options = {"lr": 0.5, **({"weight_decay": 0.01} if cls is FusedMuon else {}), **options}
    return cls(shared, replica_group=replica_group, **options), cls(alone, **options)


def masters_of(optimizer):
    return [whole(optimizer.master_weight(param)).clone() for param in params_of(optimizer)]


def assert_moved_alike(shared, alone, start, rounding=0.0):
    for ours, expected, origin in zip(masters_of(shared), masters_of(alone), start, strict=True):
        assert (ours - expected).norm() <= 0.03 * (
            expected - origin
        ).norm() + rounding * origin.norm()


def momenta_of(optimizer):
    return [{k: v for k, v in each.items() if "momentum" in k} for each in gathered(optimizer)]


def assert_step_alike(shared, alone, rounding=0.0):
    start = masters_of(alone)
    for optimizer in (shared, alone):
        step_on_known_gradients(optimizer, range(2))
    assert_moved_alike(shared, alone, start, rounding)


def assert_same_on_all_ranks(optimizer):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, gathered(optimizer))
    assert_same(everyones, everyones[:1] * len(everyones))


def assert_alike_in_format(mode, layouts, mesh, **extra):
    dtype, options = MODES.get(mode, (torch.float32, {}))
    with offloading_here(), small_waves():
        shared, alone = both(layouts, mesh, dtype, **options, **extra)
        assert_step_alike(shared, alone, 2**-8 if "stochastic_rounding" in options else 0.0)
    assert_same(momenta_of(shared), momenta_of(alone))
    assert_same_on_all_ranks(shared)


def dtensors(mode):
    mesh, layouts = (grid()[0], ON_A_GRID) if dist.get_world_size() == 4 else (row()[0], ON_A_ROW)
    assert_alike_in_format(mode, layouts, mesh)


def replicas(mode):
    assert_alike_in_format(mode, ON_A_ROW, None, replica_group="world", max_grad_norm=1.0)


def count_collectives(optimizer):
    give_known_gradients(params_of(optimizer), 0)
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
    ):
        optimizer.step()
    return exchanges.call_count, sums.call_count


def collectives_do_not_grow_with_the_layers():
    for layers in (1, 20):
        assert count_collectives(both(ON_A_ROW[:4] * layers, row()[0])[0]) == (2, 1)
        assert count_collectives(both(ON_A_ROW[:4] * layers, None, replica_group="world")[0]) == (
            1,
            1,
        )
    assert count_collectives(both([((5, 32, 64), [Shard(0)], BATCH)], row()[0])[0]) == (0, 0)


def each_matrix_has_one_owner_and_travels_beside_the_products():
    events, send, round_trip = [], exchange._send, exchange.round_trip

    def noting_send(*arguments):
        events.append(("start", key := len(events)))
        arrival = send(*arguments)
        return lambda: (events.append(("wait", key)), arrival())[1]

    def noting_trip(wave, axes, directions, orthogonalize):
        def noting(held):
            events.append(("multiply", len(held)))
            return orthogonalize(held)

        return round_trip(wave, axes, directions, noting)

    shared, _ = both([((64, 32), [Shard(0)], {})] * 12, row()[0])
    with small_waves(), mock.patch.multiple(exchange, _send=noting_send, round_trip=noting_trip):
        step_on_known_gradients(shared, [0])
    assert [count for kind, count in events if kind == "multiply"] == [1] * 4
    starts = [key for kind, key in events if kind == "start"]
    for key in starts[1:-1]:
        assert ("multiply", 1) in events[key : events.index(("wait", key))]


def an_overflow_on_one_rank():
    shared, _ = both(ON_A_ROW[:4], row()[0])
    scaler = GradScaler(DEVICE, init_scale=4)
    for overflows in (False, True):
        scaler.scale(torch.ones((), device=DEVICE))
        give_known_gradients(params_of(shared), 0)
        if overflows and dist.get_rank() == 0:
            params_of(shared)[0].grad.to_local()[0] = INF
        before = copy.deepcopy(gathered(shared))
        scaler.step(shared)
        scaler.update()
        assert bool(shared.step_skipped) == overflows
    assert_same(gathered(shared), before)


def an_error_on_one_rank():
    """The others skip that step, and raise too if they can know of it without waiting for a GPU."""
    for mesh, replica_group in ((row()[0], None), (None, "world")):
        shared, alone = both(ON_A_ROW[:6], mesh, replica_group=replica_group)
        assert_step_alike(shared, alone)
        before, entry = copy.deepcopy(gathered(shared)), shared.state[params_of(shared)[2]]
        give_known_gradients(params_of(shared), 0)
        spoiled = {"momentum_buffer": torch.zeros(3)} if dist.get_rank() == 1 else {}
        must_raise = pytest.raises((ValueError, RuntimeError), match=r"momentum_buffer|refused")
        expectation = must_raise if spoiled or DEVICE == "cpu" else contextlib.nullcontext()
        with mock.patch.dict(entry, spoiled), expectation:
            shared.step()
        assert_same(gathered(shared), before)
        assert_step_alike(shared, alone)


def parameters_without_gradients():
    shared, alone = both(ON_A_ROW[:6], row()[0])
    start = masters_of(alone)
    for optimizer in (shared, alone):
        optimizer.step()
        params_of(optimizer)[0].requires_grad_(False)
        give_known_gradients(params_of(optimizer)[2:], 0)
        optimizer.step()
    assert_moved_alike(shared, alone, start)


def bad_splits_are_judged_by_the_whole_shape():
    shared, _ = both([ON_A_ROW[6]], row()[0])
    step_on_known_gradients(shared, [0])
    before = copy.deepcopy(gathered(shared))
    shared.param_groups[0]["split_sizes"] = [50, 4]
    with pytest.raises(ValueError, match="160 rows"):
        step_on_known_gradients(shared, [1])
    assert_same(gathered(shared), before)


def a_process_group_is_not_saved():
    shared, _ = both(ON_A_ROW[:2], None, replica_group=dist.group.WORLD)
    step_on_known_gradients(shared, [0])
    shared.load_state_dict(through_a_file(shared.state_dict()))
    assert count_collectives(shared) == count_collectives(copy.deepcopy(shared)) == (1, 1)
    assert count_collectives(pickle.loads(pickle.dumps(shared))) == (1, 1)  # as "world"
    other, _ = both(ON_A_ROW[:2], None, replica_group=dist.new_group())
    assert count_collectives(pickle.loads(pickle.dumps(other))) == (0, 0)


class Network(torch.nn.Module):
    """Its gradients have full rank. With a low one, Muon would mostly follow their rounding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = torch.nn.Linear(64, 128), torch.nn.Linear(128, 64)
        self.experts = torch.nn.Parameter(0.1 * torch.randn(5, 64, 32))
        self.head = torch.nn.Linear(32, 97)
        self.to(DEVICE, torch.bfloat16)

    def forward(self, x):
        outputs = self.head(self.down(self.up(x).tanh()) @ self.experts)
        return (outputs * random(outputs.shape, DEVICE)).sum(-1).mean()


def recipe(model, **options):
    options = {"lr": 0.02, "max_grad_norm": 0.1, **MODES["master-int8"][1], **options}
    return FusedMuon(muon_groups(model, lr=3e-4), ns_coefficients="polar_express", **options)


def assert_trains_alike(model, **options):
    """Real backward passes, whose gradients the run on one rank is then given."""
    shared, alone = recipe(model, **options), recipe(Network())
    start = masters_of(alone)
    for _ in range(2):
        for _ in range(2):
            model(random((256, 64), DEVICE, torch.bfloat16)).backward()
        for shard, param in zip(params_of(shared), params_of(alone), strict=True):
            param.grad = whole(shard.grad).to(DEVICE)
        for optimizer in (shared, alone):
            optimizer.step()
            optimizer.zero_grad()
        assert float(shared.grad_norm) == pytest.approx(float(alone.grad_norm))
        assert float(shared.grad_norm) > 0.1
    assert_moved_alike(shared, alone, start)
    assert_same_on_all_ranks(shared)


def under_fsdp2_and_ddp():
    assert_trains_alike(fully_shard(Network(), mesh=row()[0]))
    policy = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    assert_trains_alike(fully_shard(Network(), mesh=row()[0], offload_policy=policy))
    ddp = torch.nn.parallel.DistributedDataParallel(Network(), gradient_as_bucket_view=True)
    assert_trains_alike(ddp, replica_group="world")


def under_hsdp_and_tensor_parallelism():
    mesh, outer, inner = grid()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    assert_trains_alike(fully_shard(Network(), mesh=mesh))
    assert_trains_alike(parallelize_module(Network(), inner, plan))
    assert_trains_alike(fully_shard(parallelize_module(Network(), inner, plan), mesh=outer))


def saved_or_resumed(way, path, resumes):
    """The run on one rank is never interrupted."""
    alone = recipe(Network(), max_grad_norm=None)
    start = masters_of(alone)
    step_on_known_gradients(alone, range(2))
    model = fully_shard(Network(), mesh=row()[0])
    shared = recipe(model, max_grad_norm=None, **({"lr": 1.0} if resumes else {}))
    if not resumes:
        step_on_known_gradients(shared, range(2))
        torch.save([whole(param) for param in model.parameters()], path / f"{dist.get_rank()}.pt")
        WAYS[way][0](model, shared, path / "optimizer")
        return
    for param, saved in zip(model.parameters(), torch.load(path / "0.pt"), strict=True):
        param.data.copy_(placed_like(param, saved))
    shared.init_state()
    WAYS[way][1](model, shared, path / "optimizer")
    assert_same(momenta_of(shared), momenta_of(alone))
    for optimizer in (shared, alone):
        step_on_known_gradients(optimizer, [2])
    assert_moved_alike(shared, alone, start)


FORMATS = [
    "float32",
    "master-int8",
    "master-int4",
    "stochastic-bf16",
    "offloaded-to-cpu",
    "offloaded-to-gpu",
]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("count", [2, 3, 4])
def test_dtensors(ranks, device, count, name):
    ranks.run(device, count, dtensors, name)


def test_models_on_a_grid(ranks, device):
    ranks.run(device, 4, under_hsdp_and_tensor_parallelism)


@pytest.mark.parametrize("name", FORMATS)
def test_replicas(ranks, device, name):
    ranks.run(device, 3, replicas, name)


@pytest.mark.parametrize(
    "scenario",
    [
        collectives_do_not_grow_with_the_layers,
        each_matrix_has_one_owner_and_travels_beside_the_products,
        an_overflow_on_one_rank,
        an_error_on_one_rank,
        parameters_without_gradients,
        bad_splits_are_judged_by_the_whole_shape,
        a_process_group_is_not_saved,
        under_fsdp2_and_ddp,
    ],
)
def test_on_three_ranks(ranks, device, scenario):
    ranks.run(device, 3, scenario)


@pytest.mark.parametrize("way", ["sharded", "flattened", "full", "load_optimizer"])
def test_saved_on_two_ranks_and_resumed_on_three(ranks, device, way, tmp_path):
    ranks.run(device, 2, saved_or_resumed, way, tmp_path, False)
    ranks.run(device, 3, saved_or_resumed, way, tmp_path, True)
