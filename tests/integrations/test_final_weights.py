"""The frameworks evaluate and save a schedule-free run's right weights, or the averages."""

import functools

import pytest
import torch

pytest.importorskip("transformers")
lightning = pytest.importorskip("lightning")

from safetensors.torch import load_file

from fused_optim import FusedAdamW, extras
from fused_optim.integrations.lightning import FusedStep
from fused_optim.integrations.transformers import attach, ema_weights, optimizer_of
from harness import assert_same
from integrations.test_lightning import Module
from models import batches
from trainers import logged, trained, trainer_of, weights_of

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.slow,
    pytest.mark.compiler,
]
FREE = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
# The loss falls, so the first checkpoint counts as the best.
FIRST_IS_BEST = {**EVALUATED, "load_best_model_at_end": True, "metric_for_best_model": "first"}


def with_a_metric(folder, **arguments):
    metrics = {"compute_metrics": lambda _: {"first": -trainer.state.global_step}}
    trainer = trainer_of(folder, given=metrics, **FIRST_IS_BEST, **arguments)
    return trainer


def test_the_trainer_saves_the_weights_that_schedulefree_would_evaluate(tmp_path):
    pytest.importorskip("schedulefree")
    (stock := trainer_of(tmp_path / "stock", **FREE, **EVALUATED)).train()
    unbroken = trained(trainer_of(tmp_path / "ours", **FREE))  # which never evaluates
    for name in ("checkpoint-2/model.safetensors", "checkpoint-4/model.safetensors"):
        torch.testing.assert_close(*(load_file(tmp_path / run / name) for run in ("ours", "stock")))
    torch.testing.assert_close(weights_of(unbroken), weights_of(stock))
    resumed = trained(trainer_of(tmp_path / "again", **FREE), tmp_path / "ours/checkpoint-2")
    assert_same(optimizer_of(resumed), optimizer_of(unbroken))


@pytest.mark.parametrize("name", ["Prodigy", "ProdigyPlusScheduleFree"])
def test_a_rate_for_adam_is_refused_for_an_optimizer_that_finds_its_own(tmp_path, name):
    attach(trainer := trainer_of(tmp_path, learning_rate=5e-5), name)
    with pytest.raises(ValueError, match=r"Set learning_rate=1\.0"):
        trainer.train()
    attach(trainer := trainer_of(tmp_path, learning_rate=1.0), name)
    trainer.train()
    assert type(optimizer_of(trainer)).__name__ == name


def test_a_schedule_free_run_ends_with_its_best_checkpoint(tmp_path):
    trainer = trained(with_a_metric(tmp_path, **FREE))
    best = load_file(tmp_path / "checkpoint-2/model.safetensors")
    assert_same(trainer.model.state_dict(), best)
    optimizer_of(trainer).train()
    optimizer_of(trainer).eval()
    assert_same(trainer.model.state_dict(), best)


@pytest.mark.parametrize(("name", "rate"), [("prodigy", 1.0), ("CAME", 1e-3)])
def test_attach_takes_their_names(tmp_path, name, rate):
    unbroken = trained(trainer_of(tmp_path, learning_rate=rate), optimizer=name)
    resumed = trained(
        trainer_of(tmp_path / "again", learning_rate=rate),
        tmp_path / "checkpoint-2",
        optimizer=name,
    )
    assert type(optimizer_of(resumed)).__name__.lower() == name.lower()
    assert_same(optimizer_of(resumed), optimizer_of(unbroken))


def test_the_trainer_evaluates_and_chooses_on_the_average(tmp_path):
    options = {"ema_decay": 0.9, "ema_warmup": True}
    plain = trained(with_a_metric(tmp_path / "plain"), **options)
    ours = trained(with_a_metric(tmp_path / "ours"), evaluate_average=True, **options)
    assert_same(optimizer_of(ours), optimizer_of(plain))
    with ema_weights(plain):
        loss = plain.evaluate()["eval_loss"]
        plain.save_model(tmp_path / "expected")
    assert (
        logged(ours, "eval_loss")[0]
        == ours.evaluate()["eval_loss"]
        == loss
        != logged(plain, "eval_loss")[0]
    )
    ours.save_model(tmp_path / "final")
    assert_same(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("final", "expected"))
    )
    with ema_weights(ours):
        assert ours.evaluate()["eval_loss"] == loss


def test_evaluate_average_needs_averages(tmp_path):
    with pytest.raises(ValueError, match="needs an optimizer with ema_decay"):
        trained(trainer_of(tmp_path), evaluate_average=True)
    with pytest.raises(ValueError, match="save_weights_only"):
        fit(
            tmp_path,
            functools.partial(FusedAdamW, ema_decay=0.9),
            weights_only=True,
            evaluate_average=True,
        )
    with pytest.raises(ValueError, match="save_only_model"):
        attach(trainer_of(tmp_path, save_only_model=True), evaluate_average=True, ema_decay=0.9)
    with pytest.raises(ValueError, match="needs an optimizer with ema_decay"):
        fit(tmp_path, FusedAdamW, evaluate_average=True)


class Validated(Module):
    def training_step(self, batch):
        return self.network(batch)

    def validation_step(self, batch):
        self.seen.append({key: value.clone() for key, value in self.state_dict().items()})

    test_step = validation_step

    def configure_optimizers(self):
        return self.make(self.parameters())


def fit(folder, make, checkpoint=None, validates=True, weights_only=False, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=2, save_weights_only=weights_only
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[FusedStep(**options), saver],
        max_epochs=2,
        logger=False,
        plugins=[lightning.fabric.plugins.environments.LightningEnvironment()],
        enable_progress_bar=False,
        val_check_interval=2,
        limit_val_batches=int(validates),
        num_sanity_val_steps=0,
    )
    data = torch.utils.data.DataLoader(batches(4))
    trainer.fit(Validated(make), data, data, ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("cls", [extras.AdamWScheduleFree, extras.ProdigyPlusScheduleFree])
def test_lightning_validates_and_saves_a_schedule_free_run(tmp_path, cls):
    make = functools.partial(cls, lr=0.05)
    validated, silent = fit(tmp_path / "a", make), fit(tmp_path / "b", make, validates=False)
    assert_same(silent.optimizers[0], validated.optimizers[0])
    assert_same(dict(silent.model.state_dict()), validated.model.seen[-1])
    assert_same(dict(torch.load(tmp_path / "b/step=2.ckpt")["state_dict"]), validated.model.seen[0])
    resumed = fit(tmp_path / "c", make, tmp_path / "b/step=4.ckpt", validates=False)
    assert_same(resumed.optimizers[0], silent.optimizers[0])


def test_lightning_validates_on_the_average(tmp_path):
    make = functools.partial(FusedAdamW, lr=0.05, ema_decay=0.9)
    plain, ours = fit(tmp_path / "a", make), fit(tmp_path / "b", make, evaluate_average=True)
    assert_same(ours.optimizers[0], plain.optimizers[0])
    with plain.optimizers[0].ema_weights():
        assert_same(dict(plain.model.state_dict()), ours.model.seen[-1])
    assert_same(dict(torch.load(tmp_path / "b/step=8.ckpt")["state_dict"]), plain.model.seen[-1])
    ours.test(
        dataloaders=torch.utils.data.DataLoader(batches(1)), ckpt_path=tmp_path / "b/step=2.ckpt"
    )
    assert_same(ours.model.seen[-1], ours.model.seen[0])
