"""torchtitan's container of optimizers, with its own and with converted ones."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from fused_optim import convert
from harness import assert_same
from models import Network, batches

pytestmark = pytest.mark.filterwarnings("ignore")


def run(finish, dtype=torch.float32, save=None, load=None, **options):
    optim = pytest.importorskip("torchtitan.components.optim")
    torch.manual_seed(0)
    model = Network().to(dtype)
    own = [optim.AdamW.Config(pattern=p, eps=1e-4, **options) for p in ("bias", ".*")]
    container = optim.OptimizersContainer.Config(optimizers=own).build(model_parts=[model])
    schedules = optim.LRSchedulersContainer.Config(warmup_steps=2)
    schedules = schedules.build(optimizers=container, training_steps=6)
    container.optimizers[:] = map(finish, container)
    whole = {"model": model, "optimizer": container, "schedules": schedules}
    container.state_dict()  # it makes the state with a step that must not count
    if load:
        dcp.load(whole, checkpoint_id=load)
    for step, batch in list(enumerate(batches(5)))[3 if load else 0 :]:
        model(batch).backward()
        container.step()
        schedules.step()
        container.zero_grad()
        if save and step == 2:
            dcp.save(whole, checkpoint_id=save)
    return list(model.parameters()), container


def test_the_weights_are_those_of_its_own_and_its_checkpoint_loads(tmp_path):
    expected, _ = run(lambda each: each, save=tmp_path)
    for load in (None, tmp_path):
        torch.testing.assert_close(run(convert, load=load)[0], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("moment_dtype", ["parameter", "bfloat16"])
def test_the_standard_recipe_resumes_exactly(tmp_path, moment_dtype):
    unbroken, container = run(convert, torch.bfloat16, save=tmp_path, moment_dtype=moment_dtype)
    assert_same(run(convert, torch.bfloat16, load=tmp_path, moment_dtype=moment_dtype)[0], unbroken)
    keys = container.optimizers[1].memory_report()["by_key"]
    assert ("exp_avg_bf16v1" in keys) == (moment_dtype == "bfloat16")
