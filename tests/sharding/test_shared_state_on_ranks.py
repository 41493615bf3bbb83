"""Sums over all parameters, shared state and schedule-free modes, across ranks."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import rules
from fused_optim import extras
from fused_optim.distributed import load_optimizer
from harness import assert_same, clones, give_grads, parameters, params_of, snapshot
from meshes import gathered, grid, offloading_here, row, step_on_known_gradients, whole
from rank_pool import DEVICE
from sharding.test_sharded_bits import ON_A_GRID, ON_A_ROW, both
from sharding.test_sharded_sums import assert_alike

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # from importing torch.distributed.optim
    from scenarios import assert_trains_alike, network, sharded
    from torch.distributed.optim import ZeroRedundancyOptimizer

pytestmark = [pytest.mark.slow, pytest.mark.compiler]


def schedule_free(params, **options):
    (optimizer := extras.AdamWScheduleFree(params, **options)).train()
    return optimizer


MAKERS = {
    "prodigy": lambda params, **options: extras.Prodigy(params, d0=0.01, **options),
    "prodigy-plus": lambda params, **options: extras.ProdigyPlusScheduleFree(
        params, d0=0.01, **options
    ),
    "schedule-free": schedule_free,
    "came": lambda params, **options: extras.CAME(params, lr=0.01, **options),
}


def like_unsharded(maker, offload):
    mesh, layouts = (grid()[0], ON_A_GRID) if dist.get_world_size() == 4 else (row()[0], ON_A_ROW)
    with offloading_here():
        pair = both(MAKERS[maker], "master-bf16", mesh, layouts, offload=offload)
        for optimizer in pair:
            step_on_known_gradients(optimizer, [0, 0, 0, 1])
            getattr(optimizer, "eval", lambda: None)()
        assert_alike(*pair)
        if maker.startswith("prodigy"):
            assert float(pair[0].param_groups[0]["d"]) == pytest.approx(
                float(pair[1].param_groups[0]["d"])
            )
            assert pair[0].param_groups[0]["d"] > 0.01
        if maker == "prodigy":
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                step_on_known_gradients(pair[0], [2])
            assert all_reduce.call_count == 2 * mesh.ndim  # to agree on the step, and for the sums


@pytest.mark.parametrize(("count", "offload"), [(3, "state"), (4, None)])
@pytest.mark.parametrize("maker", MAKERS)
def test_shards_get_the_unsharded_results(ranks, device, count, maker, offload):
    ranks.run(device, count, like_unsharded, maker, offload)


def across_the_stages_of_a_pipeline():
    _, rank, size = row()
    torch.manual_seed(0)
    params = parameters(DEVICE, shapes=[(5, 7)] * (size + 1))
    own, tied = clones([params[rank], params[-1]])
    groups = [{"params": [own]}, {"params": [tied], "replicated": True}]
    alone, stage = rules.Spanning(params), rules.Spanning(groups, norm_group="world")
    for without in (None, 1, None):
        give_grads(params)
        if without:
            params[without].grad = params[-1].grad = None
        own.grad, tied.grad = params[rank].grad, params[-1].grad
        alone.step()
        stage.step()
    torch.testing.assert_close([own, tied], [params[rank], params[-1]])
    assert float(stage.param_groups[1]["reach"]) == pytest.approx(
        float(alone.param_groups[0]["reach"])
    )

    before, stage.param_groups[0]["lr"] = snapshot(stage), -1.0 if rank == 1 else 0.1
    if DEVICE == "cpu":  # on a GPU, the other ranks skip the step instead
        with pytest.raises((ValueError, RuntimeError), match=r"learning rate|another rank"):
            stage.step()
        assert_same(stage, before)


def under_zero():
    _, rank, size = row()
    model, options = DistributedDataParallel(network()), {"d0": 0.01, "eps": 1e-3}
    zero = ZeroRedundancyOptimizer(model.parameters(), extras.Prodigy, **options)
    alone = assert_trains_alike(model, zero, lambda p: extras.Prodigy(p, **options), rank, size)
    assert float(zero.param_groups[0]["d_denom"]) == pytest.approx(
        float(alone.param_groups[0]["d_denom"]), rel=1e-4
    )


def with_an_estimate_for_each_group():
    _, rank, size = row()
    torch.manual_seed(0)
    params = parameters(DEVICE, shapes=[(40, 7)] * (2 * size))
    own, make = clones(params[rank::size]), MAKERS["prodigy-plus"]
    alone = make([{"params": params[:size]}, {"params": params[size:], "lr": 0.5}])
    stage = make([{"params": own[:1]}, {"params": own[1:], "lr": 0.5}], norm_group="world")
    give_grads(params)
    own[0].grad, own[1].grad = (param.grad for param in params[rank::size])
    for _ in range(6):
        alone.step()
        stage.step()
    torch.testing.assert_close(own, params[rank::size])
    found, expected = ([float(g["d_numerator"]) for g in o.param_groups] for o in (stage, alone))
    assert found == pytest.approx(expected)
    assert found[0] != found[1]


@pytest.mark.parametrize(
    "scenario", [across_the_stages_of_a_pipeline, under_zero, with_an_estimate_for_each_group]
)
def test_ranks_with_different_parameters(ranks, device, scenario):
    ranks.run(device, 3, scenario)


def resuming(folder, maker, mode, loader):
    def made(shard):
        model = sharded(row()[0]) if shard else network()
        return model, MAKERS[maker](model.parameters(), master_weights=True)

    model, unbroken = made(shard=True)
    step_on_known_gradients(unbroken, [0, 0, 0])
    getattr(unbroken, mode, lambda: None)()
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, unbroken), strict=True)),
        checkpoint_id=folder,
    )
    resumed = []
    for shard in (True, False):
        twin, optimizer = made(shard)
        weights, state = get_state_dict(twin, optimizer)
        if loader == "torch":
            dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
            set_state_dict(twin, optimizer, model_state_dict=weights, optim_state_dict=state)
        else:
            dcp.load({"model": weights}, checkpoint_id=folder)
            load_optimizer(twin, optimizer, folder)
        resumed.append(optimizer)
    for optimizer in (unbroken, *resumed):
        getattr(optimizer, "train", lambda: None)()
        step_on_known_gradients(optimizer, [0, 1])
    assert_same(gathered(resumed[0]), gathered(unbroken))
    torch.testing.assert_close(*([whole(p) for p in params_of(o)] for o in (resumed[1], unbroken)))


@pytest.mark.parametrize(
    ("maker", "mode", "loader"),
    [
        ("prodigy", "train", "torch"),
        ("prodigy", "train", "ours"),
        ("prodigy-plus", "train", "torch"),
        ("prodigy-plus", "eval", "ours"),
        ("schedule-free", "train", "torch"),
        ("schedule-free", "eval", "ours"),
    ],
)
def test_a_distributed_checkpoint_resumes_and_reshards(
    ranks, device, tmp_path, maker, mode, loader
):
    ranks.run(device, 3, resuming, tmp_path, maker, mode, loader)
