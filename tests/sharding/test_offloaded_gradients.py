"""Gradients on the host, under the wrappers that reduce them across ranks."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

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
    with offloading_here(), mock.patch.object(HostSum, "fetch", autospec=True, side_effect=fetch):
        expected = train(wrapper, maker, None)
        for compute in ("cpu", "gpu"):
            assert_same(train(wrapper, maker, {"gradients": True, "compute": compute}), expected)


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
            dist.all_reduce(model[0].bias.grad)
        del optimizer
        wrapped = FullyShardedDataParallel(network(), device_id=model[0].bias.device)
        with pytest.raises(RuntimeError, match="Use fully_shard"):
            ADAMW(wrapped.parameters(), offload="gradients")


def test_a_collective_by_hand_and_fsdp1_name_the_remedy(ranks, device):
    ranks.run(device, 2, refusals)
