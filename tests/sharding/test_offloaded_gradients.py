"""Gradients on the host, under the wrappers that reduce them across ranks."""

import copy
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from fused_optim._tensors import shards
from fused_optim._tensors.host_gradient import HostGradient
from fused_optim._tensors.host_sum import HostSum
from harness import ADAMW, LAMB, MUON, assert_same
from meshes import gathered, offloading_here, row
from rank_pool import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.cublas]


def network():
    torch.manual_seed(0)
    linear = torch.nn.Linear
    layers = [linear(64, 130), torch.nn.Tanh(), linear(130, 64), linear(64, 1)]
    return torch.nn.Sequential(*layers).to(DEVICE, torch.bfloat16)


def with_fsdp2(model, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=row()[0], **options)
    return model


WRAPPERS = {
    "fsdp2": with_fsdp2,
    "fsdp2 on the cpu": lambda model: with_fsdp2(
        model, offload_policy=CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    ),
    "tensor parallel": lambda model: parallelize_module(
        model, row()[0], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ),
    "ddp": DistributedDataParallel,
    "ddp with views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
}
MAKERS = {"adamw": ADAMW, "lamb": LAMB, "muon": MUON}


def train(wrapper, maker, offload, before_step=lambda model: None):
    model = WRAPPERS[wrapper](network())
    options = {"master_weights": True, "state_dtype": "int8", "max_grad_norm": 0.5}
    optimizer = MAKERS[maker](model.parameters(), offload=offload, **options)
    generator = torch.Generator().manual_seed(0 if wrapper == "tensor parallel" else row()[1])
    for step in range(3):
        for batch in torch.randn(3, 4, 64, generator=generator).to(DEVICE, torch.bfloat16):
            model(batch).float().square().mean().backward()
        before_step(model)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 1)
        if step == 0:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert ("grad" in optimizer.memory_report()["by_key"]) == bool(offload)
    return gathered(optimizer), optimizer.grad_norm


def as_without_offload(wrapper, maker):
    fetch = HostSum.fetch if "ddp" in wrapper else AssertionError

    def all_are_on_the_host(model):
        parts = (shards.local_part(param.grad) for param in model.parameters())
        kinds = {type(part) for part in parts if part.numel()}
        assert "views" in wrapper or kinds == {HostGradient}

    with offloading_here(), mock.patch.object(HostSum, "fetch", autospec=True, side_effect=fetch):
        expected = train(wrapper, maker, None)
        for compute in ("cpu", "gpu"):
            offload = {"gradients": True, "compute": compute}
            assert_same(train(wrapper, maker, offload, all_are_on_the_host), expected)


@pytest.mark.parametrize(
    ("wrapper", "maker"),
    [*((wrapper, "adamw") for wrapper in WRAPPERS), ("fsdp2", "lamb"), ("fsdp2", "muon")],
)
def test_the_weights_are_those_without_offload(ranks, device, wrapper, maker):
    ranks.run(device, 2, as_without_offload, wrapper, maker)


def with_outside_clipping():
    def clip(model):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    with offloading_here():
        assert_same(*(train("fsdp2", "adamw", offload, clip) for offload in ("gradients", None)))


def test_torchs_clipping_of_shards(ranks, device):
    ranks.run(device, 2, with_outside_clipping)


def refusals():
    with offloading_here():
        optimizer = ADAMW((model := network()).parameters(), offload="gradients")
        model[0].bias.sum().backward()
        assert isinstance(model[0].bias.grad, HostGradient)
        with pytest.raises(RuntimeError, match=r"\.clone\(\)"):
            dist.broadcast(model[0].bias.grad, 0)
        del optimizer
        wrapped = FullyShardedDataParallel(network(), device_id=model[0].bias.device)
        with pytest.raises(RuntimeError, match="Use fully_shard"):
            ADAMW(wrapped.parameters(), offload="gradients")


def test_a_broadcast_by_hand_and_fsdp1_name_the_remedy(ranks, device):
    ranks.run(device, 2, refusals)


def reduced_by_an_earlier_hook(offload, micro_batches):
    model, futures = network(), []

    def start_averaging(param):
        reduced = dist.all_reduce(param.grad.data, async_op=True).get_future()
        futures.append(reduced.then(lambda future: future.value()[0].div_(2)))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(start_averaging)
    optimizer = ADAMW(model.parameters(), master_weights=True, max_grad_norm=0.5, offload=offload)
    generator = torch.Generator().manual_seed(row()[1])
    for batch in torch.randn(micro_batches, 4, 64, generator=generator):
        model(batch.to(DEVICE, torch.bfloat16)).float().square().mean().backward()
        while futures:
            futures.pop().wait()
    assert isinstance(model[0].weight.grad, HostGradient) == bool(offload)
    dist.all_reduce(model[0].weight.grad)
    optimizer.step()
    return gathered(optimizer), optimizer.grad_norm


def with_reductions_by_hand():
    with offloading_here():
        for count in (1, 2):
            assert_same(*(reduced_by_an_earlier_hook(each, count) for each in ("gradients", None)))


def test_an_all_reduce_by_hand_gives_the_sum(ranks, device):
    ranks.run(device, 2, with_reductions_by_hand)


def with_a_shard_in_the_users_buffer():
    def run(offload):
        model = with_fsdp2(network())
        optimizer = ADAMW(model.parameters(), master_weights=True, offload=offload)
        weight = model[2].weight
        flat = torch.ones(2, *weight.to_local().shape, dtype=weight.dtype, device=DEVICE)
        kept = weight.grad = DTensor.from_local(flat[0], weight.device_mesh, weight.placements)
        model(torch.ones(4, 64, dtype=weight.dtype, device=DEVICE)).sum().backward()
        flat.mul_(3)
        kept.add_(1)
        optimizer.step()
        return gathered(optimizer)

    with offloading_here():
        assert_same(run("gradients"), run(None))


def test_fsdp2_adds_to_a_gradient_that_the_user_keeps(ranks, device):
    ranks.run(device, 2, with_a_shard_in_the_users_buffer)


def sharded_after_the_optimizer_is_made():
    """accelerate does this. Its wrapper has the optimizer load its own state dict first."""
    with offloading_here():
        optimizer = ADAMW((model := network()).parameters(), offload="gradients")
        optimizer.load_state_dict(optimizer.state_dict())
        unsharded = [weakref.ref(param) for param in model.parameters()]
        params = optimizer.param_groups[0]["params"]
        params[:] = [torch.empty(1) for _ in params]
        optimizer.param_groups[0]["params"] = list(with_fsdp2(model).parameters())
        assert all(each() is None for each in unsharded)
        model(torch.ones(4, 64, dtype=torch.bfloat16, device=DEVICE)).sum().backward()
        assert isinstance(shards.local_part(model[0].weight.grad), HostGradient)
        optimizer.step()


def test_a_model_that_is_sharded_later_frees_its_weights_and_is_offloaded_at_once(ranks, device):
    ranks.run(device, 2, sharded_after_the_optimizer_is_made)
