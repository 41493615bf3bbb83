"""Statistics and skipped steps inside a Hugging Face Trainer."""

import math

import pytest
import torch

transformers = pytest.importorskip("transformers")

from fused_optim.integrations.transformers import attach, optimizer_of
from harness import NAN, assert_same
from trainers import logged, trained, trainer_of, weights_of

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.slow,
    pytest.mark.usefixtures("fresh_accelerate"),
]

LAYERS = ["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"]


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.collected, self.logs = [], []

    def on_train_begin(self, *_, optimizer, **__):
        optimizer.optimizer.register_step_pre_hook(
            lambda ours, *_: self.collected.append(ours.collects_statistics)
        )

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


@pytest.mark.parametrize(
    ("arguments", "logging_steps", "wasted"),
    [
        ({"logging_steps": 3}, [3, 6], []),
        ({"logging_steps": 0.5, "logging_first_step": True}, [1, 4], []),
        ({"logging_strategy": "epoch", "per_device_train_batch_size": 13}, [3, 6, 7], [1]),
        ({"logging_strategy": "no"}, [], []),
    ],
)
def test_each_layers_norms_reach_the_logger(device, tmp_path, arguments, logging_steps, wasted):
    arguments = {"max_steps": 7, "save_strategy": "no", **arguments}
    ours = trainer_of(tmp_path, device, given={"callbacks": [logger := Logger()]}, **arguments)
    trained(ours, statistics=True)
    collected = [step for step, is_on in enumerate(logger.collected, 1) if is_on]
    assert collected == sorted(logging_steps + wasted)
    assert optimizer_of(ours).collects_statistics

    entries = [entry for entry in ours.state.log_history if "update_norm/lm_head" in entry]
    assert [entry.pop("step") for entry in entries] == logging_steps
    assert entries == logger.logs[:-1]
    for entry in entries:
        norms = [entry[f"grad_norm/{layer}"] for layer in LAYERS]
        assert math.hypot(*norms) == pytest.approx(entry["grad_norm"], rel=1e-6)
        assert sum("/" in key for key in entry) == 3 * len(LAYERS)
    if device == "cpu":
        plain = trained(trainer_of(tmp_path, given={"callbacks": [Logger()]}, **arguments))
        assert_same(weights_of(ours), weights_of(plain))


@pytest.mark.parametrize("callbacks", [[], [Logger]], ids=["the step clips", "the Trainer clips"])
def test_a_spike_is_skipped_across_a_checkpoint(tmp_path, callbacks):
    def make(folder):
        trainer = trainer_of(
            tmp_path / folder, max_steps=70, save_steps=66, gradient_accumulation_steps=1
        )
        for each in callbacks:
            trainer.add_callback(each)
        weight = trainer.model.lm_head.weight
        weight.register_hook(lambda grad: grad * (1e3 if trainer.state.global_step == 67 else 1))
        return trainer

    unbroken = trained(make("unbroken"), skip_spikes=8)
    resumed = trained(make("resumed"), tmp_path / "unbroken/checkpoint-66", skip_spikes=8)
    assert (
        logged(unbroken, "skipped_steps") == logged(resumed, "skipped_steps") == [0] * 67 + [1] * 3
    )
    assert_same(weights_of(resumed), weights_of(unbroken))


@pytest.mark.parametrize("options", [{}, {"offload": "gradients"}], ids=str)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_norms_are_unclipped_whoever_clips(offloading, tmp_path, options, is_scaled):
    for callbacks in ([], [Logger()]):
        trainer = trainer_of(tmp_path, offloading, given={"callbacks": callbacks}, max_steps=2)
        if is_scaled:
            trainer.accelerator.scaler = torch.amp.GradScaler(offloading, init_scale=64.0)
            trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = (
                True,
                "fp16",
            )
        trained(trainer, statistics=True, **options)
        norms = [logged(trainer, f"grad_norm/{layer}")[-1] for layer in LAYERS]
        assert math.hypot(*norms) == pytest.approx(logged(trainer, "grad_norm")[-1], rel=1e-5)
        assert math.hypot(*norms) > 1


def test_a_parameter_whose_gradient_a_callback_drops_keeps_its_weight_norm(tmp_path):
    class Drops(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            model.lm_head.weight.grad = None

    ours = trained(trainer_of(tmp_path, given={"callbacks": [Drops()]}), statistics=True)
    expected = ours.model.lm_head.weight.norm().item()
    assert logged(ours, "weight_norm/lm_head") == pytest.approx([expected] * 4)


@pytest.mark.parametrize("option", [{"skip_nonfinite": True}, {"skip_spikes": 6}], ids=str)
@pytest.mark.parametrize("callbacks", [[], [Logger]], ids=["the step clips", "the Trainer clips"])
def test_a_run_that_skips_every_step_ends_with_the_cause(tmp_path, option, callbacks):
    trainer = trainer_of(tmp_path, max_steps=120, save_strategy="no", gradient_accumulation_steps=1)
    trainer.model.lm_head.weight.register_hook(lambda grad: torch.full_like(grad, NAN))
    for each in callbacks:
        trainer.add_callback(each)
    attach(trainer, **option)
    with pytest.raises(RuntimeError, match=r"100 steps.*: 'lm_head.weight' of shape \(67, 64\)$"):
        trainer.train()
