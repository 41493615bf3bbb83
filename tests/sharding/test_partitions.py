"""Ranks that hold different plain tensors: the result of the whole model, or an error."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel

from fused_optim import FusedAdamW, FusedLAMB, FusedMuon, FusedSGD, muon_groups
from fused_optim.distributed import load_optimizer
from harness import NAN, assert_same, give_grads, parameters, snapshot
from meshes import gathered, row
from rank_pool import DEVICE

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # from importing torch.distributed.optim
    from scenarios import assert_trains_alike, loss_of, network, sharded, train
    from torch.distributed.optim import ZeroRedundancyOptimizer

pytestmark = pytest.mark.slow


def clipped_sgd(params, limit=0.1):
    return FusedSGD(params, lr=0.5, max_grad_norm=limit)


def zero_clips_by_the_whole_norm():
    _, rank, size = row()
    model = DistributedDataParallel(network())
    zero = ZeroRedundancyOptimizer(model.parameters(), FusedLAMB, eps=1e-3)
    alone = assert_trains_alike(model, zero, lambda p: FusedLAMB(p, eps=1e-3), rank, size)
    torch.testing.assert_close(zero.optim.grad_norm.cpu(), alone.grad_norm.cpu())

    model = DistributedDataParallel(network())
    zero = ZeroRedundancyOptimizer(model.parameters(), FusedSGD, lr=0.5, max_grad_norm=5.0)
    zero.optim.max_grad_norm = 0.1
    assert_trains_alike(model, zero, clipped_sgd, rank, size)


def zero_skips_on_every_rank():
    zero = ZeroRedundancyOptimizer(params := parameters(DEVICE), FusedSGD, skip_nonfinite=True)
    before = [param.detach().clone() for param in params]
    give_grads(params)
    params[0].grad[0] = NAN
    zero.step()
    assert zero.optim.step_skipped
    assert_same(params, before)


def zero_checkpoints_the_history_of_norms():
    def make():
        return ZeroRedundancyOptimizer(params, FusedSGD, lr=0.0, skip_spikes=6.0)

    def is_skipped(zero, value):
        for param in params:
            param.grad = torch.full_like(param, value)
        zero.step()
        return bool(zero.optim.step_skipped)

    params = parameters(DEVICE)
    zero, resumed = make(), make()
    assert is_skipped(zero, NAN)
    assert not any(is_skipped(zero, 1.0) for _ in range(64))
    for rank in range(row()[2]):
        zero.consolidate_state_dict(rank)
        if rank == row()[1]:
            resumed.load_state_dict(copy.deepcopy(zero.state_dict()))
    assert is_skipped(resumed, 2.0)
    assert resumed.optim.skipped_steps == 2


def zero_refuses_what_needs_every_parameter():
    zero = ZeroRedundancyOptimizer(parameters(DEVICE), FusedAdamW, ema_decay=0.5)
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer gives this rank a part"):
        zero.optim.ema_weights().__enter__()
    matrices = parameters(DEVICE, shapes=[(4, 4)] * 4)
    zero = ZeroRedundancyOptimizer(matrices, FusedMuon, replica_group="world")
    give_grads(matrices)
    with pytest.raises(ValueError, match="Leave out replica_group"):
        zero.step()
    assert not zero.optim.state


def zero_gives_muons_adamw_its_own_rate():
    zero = ZeroRedundancyOptimizer(muon_groups(network()), FusedMuon, lr=0.02)
    alone = FusedMuon(muon_groups(network()), lr=0.02)
    assert {group["lr"] for group in zero.param_groups} == {0.02, 1e-3}
    assert [g["lr"] for g in zero.param_groups] == [g["lr"] for g in alone.param_groups]


def under_fsdp1(use_orig_params, **options):
    where = torch.device(DEVICE, 0) if DEVICE == "cuda" else torch.device("cpu")
    return FullyShardedDataParallel(
        network(), device_id=where, use_orig_params=use_orig_params, **options
    )


def fsdp1_needs_a_norm_group():
    _, rank, size = row()
    train(alone := network(), clipped_sgd(alone.parameters()))
    for use_orig_params in (False, True):
        model = under_fsdp1(use_orig_params)
        with pytest.raises(ValueError, match="fully_shard"):
            FusedLAMB(model.parameters(), norm_group="world")
        optimizer = clipped_sgd(model.parameters())
        with pytest.raises(ValueError, match="norm_group"):
            train(model, optimizer, rank, size)
        optimizer.norm_group = "world"
        whole = under_fsdp1(use_orig_params, sharding_strategy=ShardingStrategy.NO_SHARD)
        for each, stepper in ((model, optimizer), (whole, clipped_sgd(whole.parameters()))):
            stepper.zero_grad()
            train(each, stepper, rank, size)
            torch.testing.assert_close(loss_of(each, 9), loss_of(alone, 9))


def replicas_must_have_the_same_gradients():
    torch.manual_seed(0)
    matrices = parameters(DEVICE, shapes=[(4, 4)] * 3)
    optimizer, rank = FusedMuon(matrices, replica_group="world"), row()[1]
    optimizer.init_state()
    give_grads(matrices[1:])
    optimizer.step()  # no rank has a gradient for the first
    assert not optimizer.step_skipped
    before = snapshot(optimizer)
    give_grads(matrices)
    if rank == 1:
        matrices[2].grad = None
    if rank == 1 or DEVICE == "cpu":
        with pytest.raises(RuntimeError, match="gradients for different parameters"):
            optimizer.step()
    else:
        optimizer.step()
        assert optimizer.step_skipped
    assert_same(optimizer, before)


def a_replicated_group_counts_once():
    _, rank, size = row()
    dense, expert = parameters(DEVICE, shapes=[(1,), (1,)])
    groups = [{"params": [dense], "replicated": True}, {"params": [expert]}]
    optimizer = FusedSGD(groups, max_grad_norm=1.0, norm_group="world")
    optimizer.load_state_dict(FusedSGD([{"params": [dense]}, {"params": [expert]}]).state_dict())
    dense.grad, expert.grad = torch.full_like(dense, 3), torch.full_like(expert, rank + 1)
    optimizer.step()
    expected = (9 + sum(each**2 for each in range(1, size + 1))) ** 0.5
    assert optimizer.grad_norm.item() == pytest.approx(expected)


def a_pickle_does_not_forget_the_norm_group():
    group = dist.new_group(list(range(row()[2])))
    restored = pickle.loads(pickle.dumps(FusedSGD(parameters(DEVICE), norm_group=group)))
    with pytest.raises(RuntimeError, match=r"Set optimizer\.norm_group again"):
        restored.step()
    restored.norm_group = group
    restored.step()


@pytest.mark.parametrize(
    "scenario",
    [
        zero_clips_by_the_whole_norm,
        zero_skips_on_every_rank,
        zero_checkpoints_the_history_of_norms,
        zero_refuses_what_needs_every_parameter,
        zero_gives_muons_adamw_its_own_rate,
        fsdp1_needs_a_norm_group,
        replicas_must_have_the_same_gradients,
        a_replicated_group_counts_once,
        a_pickle_does_not_forget_the_norm_group,
    ],
)
def test_on_two_ranks(ranks, device, scenario):
    ranks.run(device, 2, scenario)


def a_flattened_folder_loads(folder):
    mesh, rank, size = row()
    loader = FusedAdamW((model := sharded(mesh)).parameters())
    saver = FusedAdamW(model.parameters(), lr=0.01, ema_decay=0.5)
    train(model, saver, rank, size)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    contents = {"optimizer": get_optimizer_state_dict(model, saver, options=options)}
    dcp.save(contents, checkpoint_id=folder)
    load_optimizer(model, loader, folder)
    assert_same(gathered(loader), gathered(saver))
    assert loader.param_groups[0]["lr"] == 0.01


def test_a_flattened_folder_of_three_ranks_loads(ranks, tmp_path):
    ranks.run("cpu", 3, a_flattened_folder_loads, tmp_path)


def full_state_dicts_carry_the_options(broadcast):
    mesh, rank, size = row()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    saver = FusedAdamW((model := sharded(mesh)).parameters(), ema_decay=0.5, bias_correction=False)
    train(model, saver, rank, size)
    for is_released in (False, True):
        saved = get_optimizer_state_dict(
            model, saver, options=StateDictOptions(full_state_dict=True)
        )
        if is_released:  # it wrote no notes
            saved["param_groups"][0]["foreach"] = None
        loader = FusedAdamW(model.parameters(), ema_decay=0.9, bias_correction=False)
        set_optimizer_state_dict(model, loader, saved, options=options)
        assert_same(gathered(loader), gathered(saver))
        assert (
            loader.param_groups[0].items() >= {"ema_decay": 0.5, "bias_correction": False}.items()
        )


@pytest.mark.parametrize("broadcast", [False, True])
def test_full_state_dicts_carry_the_options(ranks, broadcast):
    ranks.run("cpu", 2, full_state_dicts_carry_the_options, broadcast)


def test_replicated_must_be_a_flag():
    with pytest.raises(TypeError, match="`replicated` must be True or False"):
        FusedSGD([{"params": parameters(), "replicated": "false"}])
