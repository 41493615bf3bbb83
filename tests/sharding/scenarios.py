"""What test_sharding.py runs on each rank.

Every rank also trains the whole model alone, and compares.
"""

import copy
import functools
import pickle
import shutil
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rules
from checkpoints import sharded as released
from fused_optim import CPUAdamW, FusedMuon, GradScaler, HybridAdam
from fused_optim import clip_grad_norm_ as clip
from fused_optim._optimizers.base import core_of
from fused_optim._step.resolver import Resolver
from fused_optim.distributed import load_optimizer
from harness import ADAMW, ELEMENTWISE, INF, KINDS, LAMB, assert_same, give_grads, parameters
from host_offload import offloading_cpu_parameters
from meshes import grid, row, whole
from rank_pool import DEVICE

# A small eps would magnify the differences between two orders of summing a gradient.
MAKERS = [
    *(functools.partial(k, **({"eps": 1e-3} if "exp_avg_sq" in k.buffers else {})) for k in KINDS),
    functools.partial(CPUAdamW, eps=1e-3),
    functools.partial(CPUAdamW, eps=1e-3, offload_compute="gpu"),
    functools.partial(HybridAdam, eps=1e-3, gpu_state_bytes=300),
    *([functools.partial(rules.AdamW, eps=1e-3)] if shutil.which("c++") else []),
]


def network(dtype=torch.float32):
    """Its last layer has one row, so that some shards are empty."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 7), torch.nn.Linear(7, 1)]
    return torch.nn.Sequential(*layers).to(DEVICE, dtype)


def loss_of(model, step, part=0, parts=1):
    batch = torch.randn(12, 5, generator=torch.Generator().manual_seed(step)).to(DEVICE)
    return (model(batch.chunk(parts)[part]) - 1).square().mean()


def train(model, optimizer, part=0, parts=1, steps=range(3)):
    for step in steps:
        loss_of(model, step, part, parts).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_trains_alike(model, optimizer, make, part, parts):
    alone = network()
    train(alone, reference := make(alone.parameters()))
    train(model, optimizer, part, parts)
    torch.testing.assert_close(*([whole(p) for p in m.parameters()] for m in (model, alone)))
    return reference


def muons_adamw(params, **options):
    params = list(params)
    return FusedMuon([{"params": params, "use_muon": False, "eps": 1e-3}], **options)


def data_parallel():
    _, rank, size = row()
    for make in [*MAKERS, muons_adamw]:
        clipped = functools.partial(make, max_grad_norm=0.1)
        model = torch.nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
        assert_trains_alike(model, clipped(model.parameters()), clipped, rank, size)

        model = torch.nn.parallel.DistributedDataParallel(network())
        zero = ZeroRedundancyOptimizer(
            model.parameters(),
            lambda groups, make=clipped, **options: make(groups[0]["params"], **options),
            parameters_as_bucket_view=True,
            norm_group="world",
        )
        alone = assert_trains_alike(model, zero, clipped, rank, size)
        torch.testing.assert_close(zero.optim.grad_norm.cpu(), alone.grad_norm.cpu())


def whole_matrices():
    """Muon is for ranks that hold them."""
    _, rank, size = row()
    model = torch.nn.parallel.DistributedDataParallel(network())
    matrices = [param for param in model.parameters() if param.ndim == 2]
    zero = ZeroRedundancyOptimizer(matrices, FusedMuon, lr=0.02)
    copies = [param.detach().clone() for param in matrices]
    loss_of(model, 0, rank, size).backward()
    for each, param in zip(copies, matrices, strict=True):
        each.grad = param.grad
    FusedMuon(copies, lr=0.02).step()
    zero.step()
    assert_same(matrices, copies)


def sharded(mesh, dtype=torch.float32, **options):
    model = network(dtype)
    for layer in (model[0], model):
        fully_shard(layer, mesh=mesh, **options)
    return model


def fully_sharded():
    mesh, rank, size = row()
    offload = {"offload_policy": CPUOffloadPolicy(pin_memory=DEVICE == "cuda")}
    for make in [*MAKERS, muons_adamw]:
        for options in ({}, offload):
            clipped, model = functools.partial(make, max_grad_norm=0.1), sharded(mesh, **options)
            optimizer = clipped(model.parameters())
            alone = assert_trains_alike(model, optimizer, clipped, rank, size)
            torch.testing.assert_close(optimizer.grad_norm.cpu(), alone.grad_norm.cpu())
            for param, entry in optimizer.state.items():
                arrays = [value for key, value in entry.items() if key != "step"]
                assert all(array.placements == param.placements for array in arrays)
            if isinstance(optimizer, CPUAdamW):
                assert optimizer.memory_report()["by_device"].keys() == {"cpu"}
            with mock.patch.object(Resolver, "__call__", side_effect=AssertionError):
                train(model, optimizer, rank, size, steps=[3])


def fully_sharded_in_backward():
    mesh, rank, size = row()
    for options in ({}, {"offload_policy": CPUOffloadPolicy(pin_memory=DEVICE == "cuda")}):
        models = [sharded(mesh, **options) for _ in range(2)]
        plain, early = (CPUAdamW(model.parameters()) for model in models)
        train(models[0], plain, rank, size)
        for step in range(3):
            with early.step_in_backward():
                loss_of(models[1], step, rank, size).backward()
        assert_same(*([whole(p) for p in model.parameters()] for model in models))


def spread(layouts):
    """Whole parameters, and the same as DTensors: each has a mesh and placements, or None."""
    torch.manual_seed(1)
    params = parameters(DEVICE, shapes=[(5, 3), (1, 4), (6, 6), (2, 7), (3, 3)][: len(layouts)])

    def place(tensor, layout):
        tensor = tensor.detach().clone()
        return tensor if layout is None else distribute_tensor(tensor, *layout)

    shards = [torch.nn.Parameter(place(*pair)) for pair in zip(params, layouts, strict=True)]

    def give_both_grads():
        give_grads(params)
        for shard, param, layout in zip(shards, params, layouts, strict=True):
            shard.grad = place(param.grad, layout)

    return params, shards, give_both_grads


def mixed_placements(layouts):
    for kind in KINDS:
        params, shards, give_both_grads = spread(layouts)
        options = {"max_grad_norm": None if kind in ELEMENTWISE[::2] else 1.0}
        alone, optimizer = kind(params, **options), kind(shards, **options)
        for step in range(3):
            give_both_grads()
            if step == 1:
                params[0].grad = shards[0].grad = None
            alone.step()
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        compare = torch.testing.assert_close if options["max_grad_norm"] else assert_same
        compare([whole(shard) for shard in shards], [whole(param) for param in params])
        if kind is LAMB:
            compare(*(list(each.trust_ratios().values()) for each in (optimizer, alone)))


def overflow_on_one_rank():
    mesh, rank, _ = row()
    _, shards, give_both_grads = spread([(mesh, [Shard(0)])] * 2)
    own = parameters(DEVICE)
    for params, options in ((shards, {}), (own, {"norm_group": dist.group.WORLD})):
        for kind in (ADAMW, LAMB):
            optimizer, scaler = kind(params, **options), GradScaler(DEVICE)
            scaler.scale(torch.ones((), device=DEVICE))
            give_both_grads()
            give_grads(own if rank == 0 else [])  # the others have no gradient at all
            if rank == 0:
                getattr(params[0].grad, "_local_tensor", params[0].grad)[0] = INF
            before = [whole(param).clone() for param in params]
            scaler.step(optimizer)
            scaler.update()
            assert optimizer.step_skipped
            assert scaler.get_scale() == 2**15
            assert_same([whole(param) for param in params], before)

    optimizer.found_inf = torch.tensor(float(rank == 0), device=DEVICE)  # as torch's scaler sets it
    give_grads(own)
    optimizer.step()
    assert optimizer.step_skipped
    assert "norm_group" not in str(optimizer.state_dict())
    assert core_of(copy.deepcopy(optimizer)).settings.norm_group is dist.group.WORLD
    assert core_of(pickle.loads(pickle.dumps(optimizer))).settings.norm_group == "world"


def partial_gradients():
    mesh, _, size = row()
    [param], [shard], give_both_grads = spread([(mesh, [Replicate()])])
    alone, optimizer = ADAMW([param]), ADAMW([shard])
    for _ in range(2):
        give_both_grads()
        shard.grad = DTensor.from_local(param.grad / size, mesh, [Partial()])
        alone.step()
        optimizer.step()
    torch.testing.assert_close(whole(shard), whole(param))

    shard.grad = distribute_tensor(param.grad.clone(), mesh, [Replicate()])
    torch.testing.assert_close(whole(clip([shard], 1.0)), whole(clip([param], 1.0)))


def placements_on_a_row():
    mesh = row()[0]
    mixed_placements(
        [(mesh, [Shard(0)]), (mesh, [Shard(0)]), None, (mesh, [Replicate()]), (mesh, [Shard(1)])]
    )


@offloading_cpu_parameters()
def offloaded_shards():
    """LAMB's sums come from the pieces of each shard, and then from the other ranks."""
    mesh, rank, size = row()
    for kind in KINDS:
        for offload in ({"compute": "cpu"}, {"compute": "gpu", "gpu_state_bytes": 100}):
            models = [sharded(mesh) for _ in range(2)]
            train(models[0], kind(models[0].parameters(), max_grad_norm=0.1), rank, size)
            offloaded = kind(models[1].parameters(), max_grad_norm=0.1, offload=offload)
            train(models[1], offloaded, rank, size)
            assert_same(*([whole(p) for p in model.parameters()] for model in models))


def placements_on_a_grid():
    mesh, outer, inner = grid()
    both, one = (mesh, [Shard(0), Shard(1)]), (mesh, [Replicate(), Shard(0)])
    mixed_placements([both, one, (outer, [Shard(0)]), (inner, [Shard(1)]), None])


def hybrid_sharding_and_tensor_parallelism():
    mesh, outer, inner = grid()
    for make in [*MAKERS, muons_adamw]:
        clipped = functools.partial(make, max_grad_norm=0.1)
        model = sharded(mesh)  # replicated over one dimension, and sharded over the other
        assert_trains_alike(model, clipped(model.parameters()), clipped, dist.get_rank(), 4)
        model = parallelize_module(
            network(), inner, {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
        fully_shard(model, mesh=outer)
        assert_trains_alike(model, clipped(model.parameters()), clipped, outer.get_local_rank(), 2)


def pipeline_stages_that_are_each_sharded():
    _, outer, inner = grid()
    _, [shard], give_both_grads = spread([(inner, [Shard(0)])])
    give_both_grads()
    for group in ("world", outer.get_group()):
        (optimizer := ADAMW([shard], max_grad_norm=INF, norm_group=group)).step()
        torch.testing.assert_close(optimizer.grad_norm.cpu(), whole(shard.grad).norm() * 2**0.5)


def resume_the_released_folder(by_load_optimizer):
    model, optimizer = released.untrained(is_sharded=True)
    released.resume(model, optimizer)
    if by_load_optimizer:
        optimizer.state.clear()
        load_optimizer(model, optimizer, released.FOLDER)
    released.train(model, optimizer, range(released.SAVED_STEPS, 5))
    alone, expected = released.untrained(is_sharded=False)
    released.train(alone, expected, range(5))
    assert_same(
        [whole(optimizer.master_weight(param)) for param in model.parameters()],
        [expected.master_weight(param) for param in alone.parameters()],
    )


ON_A_ROW = [
    data_parallel,
    whole_matrices,
    fully_sharded,
    fully_sharded_in_backward,
    placements_on_a_row,
    offloaded_shards,
    overflow_on_one_rank,
    partial_gradients,
]
ON_A_GRID = [
    placements_on_a_grid,
    hybrid_sharding_and_tensor_parallelism,
    pipeline_stages_that_are_each_sharded,
]
