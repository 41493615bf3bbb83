"""torchao's training recipes under FSDP2, whose all-gather uses a scale that the weights cache."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from ways import WAYS

from fused_optim import FusedAdamW
from harness import assert_same, random
from meshes import row
from rank_pool import DEVICE
from wrapped import plain

pytestmark = pytest.mark.slow


def sharded_model(recipe):
    import torchao.float8
    from torchao.prototype import quantized_training

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).to(DEVICE)
    if recipe == "float8":
        config = torchao.float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
        torchao.float8.convert_to_float8_training(model, config=config)
    else:
        torchao.quantization.quantize_(model, quantized_training.Int8MixedPrecisionTrainingConfig())
    return fully_shard(model, mesh=row()[0])


def shards_of(model):
    return [plain(param._local_tensor).detach() for param in model.parameters()]


def beside_torch(recipe, path):
    """Only the first of our steps finds a cached scale, which must then be dropped."""
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    warnings.simplefilter("ignore")
    model, twin = sharded_model(recipe), sharded_model(recipe)
    ours, torchs = FusedAdamW(model.parameters(), 0.1), torch.optim.AdamW(twin.parameters(), 0.1)
    precompute_float8_dynamic_scale_for_fsdp(model)
    for _ in range(3):
        batch = random((32, 32), DEVICE)
        losses = [each(batch).square().mean() for each in (model, twin)]
        torch.testing.assert_close(*losses)
        for loss, optimizer in zip(losses, (ours, torchs), strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(shards_of(model), shards_of(twin))
        for shard, other in zip(shards_of(model), shards_of(twin), strict=True):
            other.copy_(shard)  # the cast to 8 bits would magnify a rounding error

    WAYS["sharded"][0](model, ours, path)
    WAYS["sharded"][1](twin, resumed := FusedAdamW(twin.parameters()), path)
    moments = ([e["exp_avg"].to_local() for e in each.state.values()] for each in (ours, resumed))
    assert_same(*moments)


@pytest.mark.parametrize("recipe", ["float8", "int8"])
def test_beside_torch(ranks, device, recipe, tmp_path):
    pytest.importorskip("torchao")
    ranks.run(device, 2, beside_torch, recipe, tmp_path)
