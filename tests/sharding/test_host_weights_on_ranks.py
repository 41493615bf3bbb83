"""A model with its weights on the host, under the wrappers that span ranks."""

import copy

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from fused_optim import FusedAdamW, offload_weights
from harness import assert_same
from meshes import row
from streamed import Tied, batch

pytestmark = pytest.mark.slow


def ddp_reduces_the_gradients():
    _, rank, _ = row()
    torch.manual_seed(0)
    resident = Tied("non-reentrant")
    models = offload_weights(copy.deepcopy(resident), "cpu"), resident
    for wrapper in map(DistributedDataParallel, models):
        optimizer = FusedAdamW(wrapper.parameters(), lr=0.01, max_grad_norm=0.1)
        for step in range(3):
            with wrapper.no_sync():
                wrapper(batch("cpu", 10 * step + rank)).backward()
            wrapper(batch("cpu", 10 * step + rank + 5)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(*(model.state_dict() for model in models))


def fsdp_is_refused():
    mesh, _, _ = row()
    with pytest.raises(RuntimeError, match="cannot be used with FSDP"):
        offload_weights(fully_shard(Tied(), mesh=mesh), "cpu")
    for wrap in (
        lambda model: fully_shard(model, mesh=mesh),
        lambda model: fully_shard(torch.nn.Sequential(model), mesh=mesh),
        lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
        lambda m: FullyShardedDataParallel(m, device_id=torch.device("cpu"), use_orig_params=True),
    ):
        wrapped = wrap(offload_weights(Tied(), "cpu"))
        with pytest.raises(RuntimeError, match="cannot be used with FSDP"):
            wrapped(batch("cpu"))


@pytest.mark.parametrize("scenario", [ddp_reduces_the_gradients, fsdp_is_refused])
def test_on_two_ranks(ranks, scenario):
    ranks.run("cpu", 2, scenario)
