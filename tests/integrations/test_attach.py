"""`attach` in one process, beside the stock Trainer."""

import math
import pickle
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

import transformers

import fused_optim
from fused_optim import FusedAdafactor, FusedLion, FusedMuon, FusedSGD
from fused_optim.integrations.transformers import attach, ema_weights, optimizer_of
from harness import assert_same, params_of, python, snapshot
from trainers import (
    assert_follows_the_stock_trainer,
    llama,
    logged,
    trained,
    trainer_of,
    weights_of,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.slow,
]


def test_with_the_defaults_it_follows_the_stock_trainer(device, tmp_path):
    stock, _ = assert_follows_the_stock_trainer(lambda: trainer_of(tmp_path, device))
    assert min(logged(stock, "grad_norm")) > stock.args.max_grad_norm


def test_lora(device, tmp_path):
    peft = pytest.importorskip("peft")
    config = {"target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}

    def make(folder=tmp_path):
        return trainer_of(folder, device, peft.get_peft_model(llama(), peft.LoraConfig(**config)))

    assert_follows_the_stock_trainer(make)
    unbroken = optimizer_of(trained(make()))
    assert len(params_of(unbroken)) == 14
    assert_same(optimizer_of(trained(make(tmp_path / "b"), tmp_path / "checkpoint-2")), unbroken)


def test_the_trainer_takes_no_norm_and_only_that_trainer_changes(tmp_path):
    # Releases of accelerate take the norm with one function or the other.
    norm = mock.Mock(return_value=torch.tensor(7.0))
    with mock.patch.multiple(torch.nn.utils, clip_grad_norm_=norm, get_total_norm=norm):
        trainer = trained(trainer_of(tmp_path))
        assert not norm.called
        assert logged(trainer, "grad_norm")[-1] == optimizer_of(trainer).grad_norm.item()
        (other := trainer_of(tmp_path)).train()
    assert logged(other, "grad_norm") == [7.0] * 4
    assert type(trainer) is transformers.Trainer
    assert "clip_grad_norm_" not in vars(trainer.accelerator)


def test_explicit_options_win_and_the_exclusions_stay(tmp_path):
    options = {"lr": 0.5, "betas": [0.5, 0.75], "eps": 0.125, "weight_decay": 0.25}
    attach(trainer := trainer_of(tmp_path), max_grad_norm=None, **options)
    decayed, excluded = trainer.create_optimizer().param_groups
    assert {key: decayed[key] for key in options} == {**options, "betas": (0.5, 0.75)}
    assert excluded["weight_decay"] == 0
    assert {param.ndim for param in excluded["params"]} == {1}
    assert trainer.args.weight_decay == 0.5
    trainer.train()
    assert logged(trainer, "grad_norm") == []


@pytest.mark.parametrize(
    ("given", "cls"),
    [
        (FusedLion, FusedLion),
        ("FusedSGD", FusedSGD),
        (" muon", FusedMuon),
        ("FUSED_ADAFACTOR", FusedAdafactor),
        ("fused_optim.FusedLion", FusedLion),
    ],
)
def test_an_optimizer_by_class_or_name(tmp_path, given, cls):
    trainer = trained(trainer_of(tmp_path, save_strategy="no"), optimizer=given)
    assert type(optimizer_of(trainer)) is cls
    assert {group["initial_lr"] for group in optimizer_of(trainer).param_groups} == {3e-3}
    assert not any(map(torch.equal, trainer.model.parameters(), llama().parameters()))


@pytest.mark.compiler
def test_a_rule_keeps_its_third_beta(tmp_path):
    optimizer = optimizer_of(trained(trainer_of(tmp_path, max_steps=1), optimizer="ademamix"))
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.9, 0.9999)


def test_muon_gets_its_groups(tmp_path):
    attach(trainer := trainer_of(tmp_path), "muon", adamw={"lr": 0.125})
    names = {param: name for name, param in trainer.model.named_parameters()}
    groups = {names[p]: g for g in trainer.create_optimizer().param_groups for p in g["params"]}
    described = {
        name.removeprefix("model."): (g.get("use_muon", True), g["lr"], g["weight_decay"])
        for name, g in groups.items()
    }
    assert described["layers.0.mlp.up_proj.weight"] == (True, 3e-3, 0.5)
    assert described["embed_tokens.weight"] == described["lm_head.weight"] == (False, 0.125, 0.5)
    assert described["layers.0.self_attn.q_proj.bias"] == (False, 0.125, 0)
    assert groups["lm_head.weight"]["betas"] == (0.8, 0.9)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_standard_recipe_resumes_exactly_at_any_offload(offloading, tmp_path, optimizer):
    def run(offload, checkpoint=None):
        trainer = trainer_of(tmp_path / str(offload), offloading, llama(torch.bfloat16))
        options = {"master_weights": True, "state_dtype": "int8", "ema_decay": 0.5}
        return optimizer_of(
            trained(trainer, checkpoint, optimizer=optimizer, offload=offload, **options)
        )

    unbroken, resident = run("gradients"), run(None)
    resumed = run("gradients", tmp_path / "gradients/checkpoint-2")
    assert_same(resumed, unbroken)
    assert resumed.memory_report()["by_device"].keys() == {"cpu"}
    assert "grad" in resumed.memory_report()["by_key"]
    assert_same(run(None, tmp_path / "None/checkpoint-2"), resident)
    assert unbroken.grad_norm.item() == pytest.approx(resident.grad_norm.item(), rel=1e-3)


def test_what_a_subclass_adds_to_resuming_still_runs(tmp_path):
    class Subclass(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.counts = {int(entry["step"]) for entry in self.optimizer.state.values()}

    trained(trainer_of(tmp_path))
    resumed = trained(trainer_of(tmp_path, cls=Subclass), tmp_path / "checkpoint-2")
    assert (resumed.counts, type(resumed)) == ({2}, Subclass)


class Overflowing(transformers.Trainer):
    def compute_loss(self, *arguments, **keywords):
        loss = super().compute_loss(*arguments, **keywords)
        return loss * math.inf if self.state.global_step == 1 else loss


def test_a_skipped_step_holds_the_schedule(device, tmp_path):
    trainer = trained(trainer_of(tmp_path, device, cls=Overflowing), skip_nonfinite=True)
    assert trainer.lr_scheduler.last_epoch == 3
    assert all(entry["step"] == 3 for entry in optimizer_of(trainer).state.values())


@pytest.mark.cuda
def test_float16_skips_and_scales_as_the_stock_trainer_does(tmp_path):
    def make(name):
        # With torch's fused AdamW, the stock Trainer does not notice a skipped step.
        return trainer_of(tmp_path / name, "cuda", cls=Overflowing, fp16=True, optim="adamw_torch")

    (stock := make("stock")).train()
    ours = trained(make("ours"))
    assert ours.lr_scheduler.last_epoch == stock.lr_scheduler.last_epoch < 4
    assert ours.accelerator.scaler.get_scale() == stock.accelerator.scaler.get_scale()
    assert logged(ours, "grad_norm")[-1] == pytest.approx(logged(stock, "grad_norm")[-1], rel=1e-3)
    resumed = trained(make("resumed"), tmp_path / "ours/checkpoint-2")
    assert_same(optimizer_of(resumed), optimizer_of(ours))


def test_a_new_accelerator_as_each_trial_has_gets_our_scaler_too(tmp_path):
    attach(trainer := trainer_of(tmp_path, cls=Overflowing))
    trainer.create_accelerator_and_postprocess()
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # accelerate makes one only on a GPU
    trainer.train()
    assert type(trainer.accelerator.scaler) is fused_optim.GradScaler
    assert trainer.lr_scheduler.last_epoch == 3
    assert [math.isfinite(norm) for norm in logged(trainer, "grad_norm")] == [1, 0, 1, 1]


def test_the_averages_can_be_evaluated_and_saved(device, tmp_path):
    trainer = trained(trainer_of(tmp_path, device), ema_decay=0.9)
    before, loss = snapshot(optimizer := optimizer_of(trainer)), trainer.evaluate()["eval_loss"]
    with ema_weights(trainer):
        averaged_loss = trainer.evaluate()["eval_loss"]
        trainer.save_model(tmp_path / "averaged")
    assert_same(optimizer, before)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "averaged")
    assert_same(list(saved.parameters()), [*map(optimizer.ema_weight, trainer.model.parameters())])
    assert trainer_of(tmp_path, device, saved).evaluate()["eval_loss"] == averaged_loss != loss


@pytest.mark.parametrize(
    ("optimizer", "error", "message"),
    [
        ("adamx", ValueError, "no optimizer named 'adamx'; choose from .*FusedAdamW.*adamw_8bit"),
        (torch.optim.AdamW, TypeError, "one of fused_optim's optimizer classes"),
        ("torch.optim.AdamW", TypeError, "one of fused_optim's optimizer classes"),
    ],
)
def test_another_optimizer_is_refused(tmp_path, optimizer, error, message):
    with pytest.raises(error, match=message):
        attach(trainer_of(tmp_path), optimizer)


def test_what_it_cannot_support_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not a Linear"):
        attach(torch.nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match="Call attach and then train"):
        ema_weights(trainer := trainer_of(tmp_path))
    with (
        mock.patch.object(trainer, "is_deepspeed_enabled", True),
        pytest.raises(ValueError, match="DeepSpeed"),
    ):
        attach(trainer)
    with pytest.raises(TypeError, match="unexpected keyword argument 'learning_rate'"):
        trained(trainer_of(tmp_path), learning_rate=0.1)
    trained(trainer)
    with pytest.raises(ValueError, match="has taken steps, and FusedLion cannot go on"):
        trained(trainer, optimizer="lion")


def test_a_release_that_lacks_a_method_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_load_optimizer_and_scheduler")
    with pytest.raises(RuntimeError, match=r"needs Trainer\._load_optimizer_and_scheduler"):
        attach(trainer_of(tmp_path))


@pytest.mark.parametrize("given", ["state_dtype=int8", "momentum=0.5, Skip_Spikes = 6"])
def test_our_keywords_in_optim_args_are_refused(tmp_path, given):
    with pytest.raises(ValueError, match=r"(state_dtype|skip_spikes) in optim_args.*to attach"):
        attach(trainer_of(tmp_path, optim_args=given))


def test_a_refused_run_can_be_corrected(tmp_path):
    with pytest.raises(TypeError, match="learning_rate"):
        trained(trainer := trainer_of(tmp_path), learning_rate=0.1)
    trainer.args.learning_rate = 0.125
    assert optimizer_of(trained(trainer)).param_groups[0]["initial_lr"] == 0.125


def test_given_groups_get_the_given_decay(tmp_path):
    model = llama()
    groups = [{"params": model.model.parameters()}, {"params": [model.lm_head.weight], "lr": 0.25}]
    attach(trainer := trainer_of(tmp_path, model=model), params=groups, weight_decay=0.3)
    made = trainer.create_optimizer().param_groups
    assert [(g["lr"], g["weight_decay"]) for g in made] == [(3e-3, 0.3), (0.25, 0.3)]


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd", "adafactor", "rmsprop", "galore_adamw"])
def test_a_named_optimizer_has_the_same_options_whatever_optim_is(tmp_path, optim):
    def groups(**arguments):
        attach(trainer := trainer_of(tmp_path, **arguments), "FusedLAMB", weight_decay=0.25)
        optimizer = trainer.create_optimizer()
        assert optimizer.max_grad_norm is None
        return [{**group, "params": len(group["params"])} for group in optimizer.param_groups]

    assert [g["weight_decay"] for g in groups()] == [0.25, 0]
    assert {(g["betas"], g["eps"]) for g in groups()} == {((0.8, 0.9), 1e-5)}
    assert [g | {"maximize": False} for g in groups(optim=optim)] == [
        g | {"maximize": False} for g in groups()
    ]


@pytest.mark.parametrize(
    ("optim", "named", "cls", "is_narrow"),
    [
        ("adamw_torch", " Paged_AdamW_8bit", fused_optim.FusedAdamW, True),
        ("paged_adamw_8bit", "lion", FusedLion, True),
        ("adamw_8bit", "adamw_torch", fused_optim.FusedAdamW, False),
    ],
)
def test_the_width_of_the_state_is_the_one_asked_for(tmp_path, optim, named, cls, is_narrow):
    optimizer = optimizer_of(trained(trainer_of(tmp_path, optim=optim), optimizer=named))
    assert type(optimizer) is cls
    assert ("exp_avg_q8v1" in optimizer.memory_report()["by_key"]) == is_narrow


def test_the_changelogs_steps_resume_a_run_that_ignored_optim_and_a_subclass(tmp_path):
    """Release 0.2.0 used AdamW on the plain Trainer's groups, whatever else had been asked for."""

    class OwnGroups(transformers.Trainer):
        def get_optimizer_cls_and_kwargs(self, args, model):
            cls, keywords = super().get_optimizer_cls_and_kwargs(args, model)
            return cls, {**keywords, "params": model.parameters()}

    unbroken, saved = optimizer_of(trained(trainer_of(tmp_path))), tmp_path / "checkpoint-2"
    trainer = trainer_of(tmp_path / "resumed", cls=OwnGroups, optim="lion_8bit")
    made = trainer_of(tmp_path, model=trainer.model).create_optimizer()
    groups = [{key: g[key] for key in ("params", "weight_decay")} for g in made.param_groups]
    trained(trainer, saved, optimizer="FusedAdamW", state_dtype="float32", params=groups)
    assert_same(optimizer_of(trainer), unbroken)


def test_a_limit_given_to_attach_overrules_the_trainers(tmp_path):
    (stock := trainer_of(tmp_path, max_grad_norm=0.5)).train()
    for limit in (0, 0.125):
        ours = trained(trainer_of(tmp_path, max_grad_norm=limit), max_grad_norm=0.5)
        torch.testing.assert_close(weights_of(ours), weights_of(stock), rtol=0, atol=2e-6)


def test_an_attached_trainer_can_be_pickled_as_a_search_does(tmp_path):
    attach(trainer := trainer_of(tmp_path), state_dtype="int8")
    (twin := pickle.loads(pickle.dumps(trainer))).train()
    assert trainer.optimizer is None
    assert "exp_avg_q8v1" in optimizer_of(twin).memory_report()["by_key"]


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_comes_with_its_own_averages(tmp_path, save_only_model):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    best |= {"greater_is_better": True, "eval_strategy": "steps", "eval_steps": 2}
    trainer = trained(trainer_of(tmp_path, save_only_model=save_only_model, **best), ema_decay=0.5)
    assert trainer.state.best_global_step == 2
    if save_only_model:
        with pytest.raises(RuntimeError, match="that checkpoint has no optimizer"):
            ema_weights(trainer)
        return
    saved = torch.load(tmp_path / "checkpoint-2/optimizer.pt")["state"]
    with ema_weights(trainer):
        assert_same(params_of(trainer.optimizer), [e["average_fp32v1"] for e in saved.values()])


def test_the_package_imports_no_framework():
    frameworks = {"transformers", "lightning", "timm", "axolotl"}
    script = f"import sys, {fused_optim.__name__}.integrations; print(*sys.modules)"
    assert not frameworks & set(python("-c", script).stdout.split())
