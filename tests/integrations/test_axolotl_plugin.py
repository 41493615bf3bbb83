"""The plugin on a plain Trainer, with a stand-in for the one class that it takes from axolotl."""

import importlib
import sys
import types
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("pydantic")

from fused_optim.integrations.transformers import optimizer_of
from trainers import trainer_of

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.slow,
]


def run_with_plugin(trainer, **configuration):
    base = types.SimpleNamespace(BasePlugin=object)
    stand_ins = dict.fromkeys(
        ("axolotl", "axolotl.integrations", "axolotl.integrations.base"), base
    )
    with mock.patch.dict(sys.modules, stand_ins):
        plugin = importlib.import_module("fused_optim.integrations.axolotl").FusedOptimPlugin()
    cfg = types.SimpleNamespace(**{"fused_optim": None, "relora": None, **configuration})
    plugin.post_trainer_create(cfg, trainer)
    trainer.train()
    return optimizer_of(trainer)


def test_it_follows_the_configurations_optimizer(tmp_path):
    optimizer = run_with_plugin(trainer_of(tmp_path, optim="paged_lion_8bit"))
    assert type(optimizer).__name__ == "FusedLion"
    assert "exp_avg_q8v1" in optimizer.memory_report()["by_key"]


class Restarts(transformers.TrainerCallback):
    """It finds the moments as ReLoRA's callback does."""

    def on_step_begin(self, args, state, control, optimizer, **_):
        for entry in optimizer.state.values() if state.global_step == 3 else ():
            for moment in filter(torch.is_tensor, map(entry.get, ["exp_avg", "exp_avg_sq"])):
                moment.zero_()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_restart_of_relora_reaches_narrow_state(tmp_path, state_dtype):
    trainer = trainer_of(tmp_path, given={"callbacks": [Restarts]})
    options = {"relora": True, "jagged_restart_steps": 3}
    optimizer = run_with_plugin(trainer, fused_optim={"state_dtype": state_dtype}, **options)
    weight = trainer.model.lm_head.weight
    assert "exp_avg" not in optimizer.state[weight]
    # The moments of a single gradient, with betas of 0.8 and 0.9.
    mean, squares = optimizer.state_of(weight).values()
    assert (mean / 0.2).square().sum() == pytest.approx((squares / 0.1).sum().item(), rel=0.02)


def test_relora_refuses_state_that_it_would_not_reset(tmp_path):
    with pytest.raises(ValueError, match="would leave FusedMuon's 'momentum_buffer'"):
        run_with_plugin(
            trainer_of(tmp_path), fused_optim="muon", relora=True, jagged_restart_steps=2
        )
