"""The stock Trainer beside an attached one: they agree, or ours refuses before the first update.

The names, fields and methods come from the installed transformers, so a release that adds one
fails here until it has a case.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import operator
import re
import sys
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers")

from accelerate import Accelerator
from transformers import Trainer, TrainerCallback, trainer_optimizer
from transformers.training_args import OptimizerNames

from fused_optim import FusedAdamW
from fused_optim._optimizers.base import core_of
from fused_optim.integrations._trainer.names import NAMES
from fused_optim.integrations.transformers import optimizer_of
from harness import assert_same
from trainers import (
    EXAMPLES,
    assert_follows_the_stock_trainer,
    assert_is_refused,
    llama,
    logged,
    schedule_of,
    trained,
    trainer_of,
    weights_of,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.slow,
]

_ON_THE_PATH = re.compile(
    r"self\.optimizer\b|self\.lr_scheduler|grad_norm|\.scaler\b|zero_grad|decay_param|optimizer_kw"
)
SOURCES = {
    name: source
    for name, method in inspect.getmembers(Trainer, inspect.isfunction)
    if _ON_THE_PATH.search(source := inspect.getsource(method)) and name != "__init__"
}
_READ = re.findall(
    r"args\.(\w+)", "".join([*SOURCES.values(), inspect.getsource(trainer_optimizer)])
)
FIELDS = {field.name for field in dataclasses.fields(transformers.TrainingArguments)} & {*_READ}
OPTIMS = [name.value for name in OptimizerNames]


def library_of(name):
    for pattern, library in {
        "torch_8bit": "torchao",
        "torch_4bit": "torchao",
        "stable": "optimi",
    }.items():
        if pattern in name:
            return library
    return "bitsandbytes" if re.search("bit|ademamix", name) else "torch"


def optim_args_of(name):
    own = {"sgd": "momentum=0.5, nesterov=true", "adagrad": "lr_decay=0.25,eps=1e-4"}
    return "beta3=0.99,alpha=2,t_alpha=3,t_beta3=3" if "ademamix" in name else own.get(name)


@contextlib.contextmanager
def without_other_libraries():
    checks = [name for name in vars(trainer_optimizer) if re.fullmatch(r"is_\w+_available", name)]
    with (
        mock.patch.multiple(trainer_optimizer, **dict.fromkeys(checks, lambda *_: False)),
        mock.patch.dict(sys.modules, dict.fromkeys(["bitsandbytes", "torchao", "optimi"])),
    ):
        yield


def distance(trainer, other):
    """Between their weights, as a share of the way that the second one's have moved."""
    a, b, start = (
        torch.cat([p.flatten() for p in each.parameters()])
        for each in (trainer.model, other.model, llama())
    )
    return ((a - b).norm() / (b - start).norm()).item()


@pytest.fixture(autouse=True)
def _torchao_does_not_compile():
    with torch.compiler.set_stance("force_eager"):
        yield


def test_every_name_of_ours_is_the_trainers():
    assert NAMES.keys() <= {*OPTIMS}


@pytest.mark.compiler
@pytest.mark.parametrize("name", [name for name in OPTIMS if name in NAMES])
def test_a_name_with_an_equivalent(tmp_path, name):
    pytest.importorskip(library_of(name))

    # Rounding decides the gradient of a key's bias. Adafactor, Lion and Adagrad would amplify it.
    def make(folder="stock"):
        (model := llama()).model.layers[0].self_attn.k_proj.bias.requires_grad_(False)
        arguments = {"optim": name, "optim_args": optim_args_of(name)}
        return trainer_of(tmp_path / folder, model=model, **arguments)

    is_coded = "8bit" in name or "4bit" in name
    if is_coded:  # the two encodings round differently
        (stock := make()).train()
        ours = trained(make("ours"))
        assert distance(ours, stock) < (0.5 if "4bit" in name else 0.25 if "lion" in name else 0.05)
        torch.testing.assert_close(schedule_of(ours), schedule_of(stock))
    else:
        folders = iter(["stock", "ours"])
        stock, ours = assert_follows_the_stock_trainer(lambda: make(next(folders)))
    for bits in (4, 8):
        keys = optimizer_of(ours).memory_report()["by_key"]
        assert (f"exp_avg_q{bits}v1" in keys) == (f"{bits}bit" in name)

    with without_other_libraries():
        alone = trained(make("alone"))
    torch.testing.assert_close(weights_of(alone), weights_of(ours), rtol=0, atol=1e-7)
    assert_same(
        weights_of(trained(make("again"), tmp_path / "ours/checkpoint-2")), weights_of(ours)
    )
    from_stock = trained(make("from stock"), tmp_path / "stock/checkpoint-2")
    assert distance(from_stock, stock) <= (distance(ours, stock) if is_coded else 1e-4)


@pytest.mark.parametrize("name", [name for name in OPTIMS if name not in NAMES])
def test_a_name_without_one(tmp_path, name):
    message = f"no equivalent of the Trainer's optim='{name}'.*adamw_8bit.*adafactor"
    assert_is_refused(trainer_of(tmp_path, optim=name), ValueError, message)


_EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
_PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
VARIED = [
    {"adam_beta1": 0.5, "adam_beta2": 0.75, "adam_epsilon": 1e-3},
    {"learning_rate": 1e-4, "weight_decay": 0.0, "warmup_steps": 0.5},
    *({"max_grad_norm": limit} for limit in (-1, 0, 1e9, math.inf)),
    {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 5, "seed": 1},
    {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 24},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-3}},
    {**_PLATEAU, **_EVALUATING, "lr_scheduler_kwargs": {"patience": 0, "mode": "max"}},
    {**_EVALUATING, "load_best_model_at_end": True, "greater_is_better": True},
    {**_EVALUATING, "eval_on_start": True, "save_strategy": "no"},
    {"auto_find_batch_size": True, "logging_nan_inf_filter": False},
    {"optim": "sgd", "optim_args": "momentum=0.5,dampening=0.25"},
    {"torch_empty_cache_steps": 1, "gradient_checkpointing": True},
]
# test_attach.py has these, whose rounding or need of a GPU rules out this comparison.
_ELSEWHERE = {"bf16", "fp16"}
# The methods on the optimizer's path read these only for the model, the data or the evaluation.
_UNRELATED = re.compile(
    r"activation_check|eval_|.*_eval|debug|full_determ|ignore_data|include_|.*liger|output_dir"
    r"|prediction_|push_to|torch_compile|train_sampling|optim_target|gradient_checkpointing_kw"
)


def test_every_field_on_the_path_has_a_case():
    assert {"optim", "max_grad_norm"} <= FIELDS
    untried = FIELDS - {key for each in VARIED for key in each} - _ELSEWHERE
    assert not [field for field in untried if not _UNRELATED.match(field)]


@pytest.mark.parametrize("arguments", VARIED, ids=lambda each: str(next(iter(each.items()))))
def test_fields(tmp_path, arguments):
    assert_follows_the_stock_trainer(lambda: trainer_of(tmp_path, **copy.deepcopy(arguments)))


@pytest.mark.parametrize("name", SOURCES)
def test_an_override_is_called_as_often_as_it_would_be(tmp_path, name):
    def override(self, *args, **kwargs):
        vars(self)["calls"] = vars(self).get("calls", 0) + 1
        return getattr(super(cls, self), name)(*args, **kwargs)

    cls = type("Subclass", (Trainer,), {name: override})
    trainer_of(tmp_path / "first", max_steps=2).train()
    stock, ours = assert_follows_the_stock_trainer(
        lambda: trainer_of(tmp_path, cls=cls, **_EVALUATING),
        lambda trainer: trainer.train(str(tmp_path / "first/checkpoint-2")),
    )
    assert vars(ours).get("calls") == vars(stock).get("calls")


def two_groups(model):
    return [
        {"params": model.model.parameters()},
        {"params": model.lm_head.parameters(), "lr": 1e-4},
    ]


def gradients_of(model):
    return [param.grad for param in model.parameters() if param.grad is not None]


class OwnOptimizer(Trainer):
    def create_optimizer(self):
        self.optimizer = torch.optim.Adam(two_groups(self.model), 1e-3, eps=1e-4, weight_decay=0.5)


class OwnFusedOptimizer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = FusedAdamW(two_groups(self.model), eps=1e-4)
        return self.optimizer


class OptimizerOfAPart(Trainer):
    """The Trainer's norm still counts the other gradients."""

    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.lm_head.parameters(), 0.5, momentum=0.5)
        return self.optimizer


class OwnScheduleToo(Trainer):
    def create_optimizer(self, model=None):
        optimizer = super().create_optimizer(model)
        self.lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=5)
        return optimizer


class OwnScheduler(Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)


class OwnGroups(Trainer):
    def get_optimizer_cls_and_kwargs(self, args, model=None):
        cls, keywords = super().get_optimizer_cls_and_kwargs(args, model)
        return cls, {**keywords, "optimizer_dict": two_groups(model), "amsgrad": True}


class OwnDecay(Trainer):
    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters() if "norm" in name]


class ClipsByValue(Trainer):
    def _clip_grad_norm(self, model):
        torch.nn.utils.clip_grad_value_(model.parameters(), 1e-4)


class ClipsAPart(Trainer):
    def _clip_grad_norm(self, model):
        return self.accelerator.clip_grad_norm_(model.lm_head.parameters(), 0.01, norm_type=1)


class UsesTheClippedNorm(Trainer):
    def _clip_grad_norm(self, model):
        torch._foreach_div_(gradients_of(model), norm := super()._clip_grad_norm(model))
        return norm


class UsesTheNorm(Trainer):
    def _get_grad_norm(self, model, grad_norm=None):
        return 2 * float(super()._get_grad_norm(model, grad_norm))


class ClipsEachBatch(Trainer):
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        self.accelerator.clip_grad_norm_(model.parameters(), 0.5)
        return loss


class ChangesTheArguments(Trainer):
    def training_step(self, *args, **kwargs):
        self.args.max_grad_norm = [0.5, 0, 0.01, -1][self.state.global_step]
        return super().training_step(*args, **kwargs)


class FreezesAndAddsGroups(Trainer):
    def create_optimizer(self, model=None):
        self.model.lm_head.requires_grad_(False)
        return super().create_optimizer(model)

    def training_step(self, *args, **kwargs):
        head = self.model.lm_head.requires_grad_(self.state.global_step > 0)
        if self.state.global_step == 2 and len(self.optimizer.param_groups) == 2:
            self.optimizer.add_param_group({"params": head.parameters(), "lr": 1e-3})
            self.lr_scheduler.base_lrs.append(1e-3)
            self.lr_scheduler.lr_lambdas.append(lambda _: 1)
        return super().training_step(*args, **kwargs)


class StartsAfresh(Trainer):
    def training_step(self, *args, **kwargs):
        if self.state.global_step == 2:
            self.optimizer = self.lr_scheduler = None
            self.create_optimizer_and_scheduler(4)
        return super().training_step(*args, **kwargs)


class GoesOnWithSgd(Trainer):
    def training_step(self, *args, **kwargs):
        if self.state.global_step == 2:
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.5)
        return super().training_step(*args, **kwargs)


def test_an_optimizer_that_is_assigned_during_a_run_is_clipped_for(tmp_path):
    (stock := trainer_of(tmp_path, cls=GoesOnWithSgd)).train()
    ours = trained(trainer_of(tmp_path, cls=GoesOnWithSgd))
    torch.testing.assert_close(weights_of(ours), weights_of(stock), rtol=0, atol=2e-6)


def test_an_optimizer_that_is_assigned_during_a_run_cannot_lose_the_options(tmp_path):
    with pytest.raises(RuntimeError, match="replaced during the run"):
        trained(trainer_of(tmp_path, cls=GoesOnWithSgd), skip_nonfinite=True)


@pytest.mark.parametrize(
    ("owner", "name"),
    [("optimizer", "step"), ("optimizer.optimizer", "step"), ("model", "zero_grad")],
)
def test_a_patched_method_sees_clipped_gradients(tmp_path, owner, name):
    class Patches(Trainer):
        def training_step(self, *args, **kwargs):
            patched = operator.attrgetter(owner)(self)
            stock = getattr(patched, name)

            def look(*given):
                norm = torch.nn.utils.get_total_norm(gradients_of(self.model))
                self.state.log_history.append({"seen": norm.item()})
                stock(*given)

            if stock.__name__ != "look":
                setattr(patched, name, look)
            return super().training_step(*args, **kwargs)

    stock, _ = assert_follows_the_stock_trainer(lambda: trainer_of(tmp_path, cls=Patches))
    assert logged(stock, "seen") == pytest.approx([stock.args.max_grad_norm] * 4, rel=1e-4)


class ResumesOnlyTheSchedule(Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        self.lr_scheduler.load_state_dict(torch.load(f"{checkpoint}/scheduler.pt"))


@pytest.mark.parametrize(
    "cls",
    [
        *(OwnOptimizer, OwnFusedOptimizer, OptimizerOfAPart, OwnScheduleToo, OwnScheduler),
        *(OwnGroups, OwnDecay, ClipsByValue, ClipsAPart, UsesTheClippedNorm, UsesTheNorm),
        *(ClipsEachBatch, ChangesTheArguments, FreezesAndAddsGroups, StartsAfresh),
    ],
)
def test_an_override_that_changes_the_run(device, tmp_path, cls):
    assert_follows_the_stock_trainer(lambda: trainer_of(tmp_path, device, cls=cls))


def test_an_override_decides_what_is_resumed(tmp_path):
    trainer_of(tmp_path / "first").train()
    assert_follows_the_stock_trainer(
        lambda: trainer_of(tmp_path, cls=ResumesOnlyTheSchedule),
        lambda trainer: trainer.train(str(tmp_path / "first/checkpoint-2")),
    )


@pytest.mark.parametrize(
    "event", [name for name in vars(TrainerCallback) if name.startswith("on_")]
)
def test_a_callback_sees_and_changes_the_same_gradients(tmp_path, event):
    def look(self, args, state, control, *_, model, **__):
        if gradients := gradients_of(model):
            state.log_history.append({"seen": torch.nn.utils.get_total_norm(gradients).item()})
            torch._foreach_mul_(gradients, 0.5)

    callback = type("Looking", (TrainerCallback,), {event: look})
    assert_follows_the_stock_trainer(lambda: trainer_of(tmp_path, given={"callbacks": [callback]}))


def test_an_accelerator_that_clips_in_its_own_way(tmp_path):
    """As axolotl's does under expert parallelism."""

    @functools.wraps(Accelerator.clip_grad_norm_)
    def over_all_ranks(self, parameters, max_norm, norm_type=2):
        return 6 * torch.nn.utils.clip_grad_norm_(parameters, max_norm / 6)

    with mock.patch.object(Accelerator, "clip_grad_norm_", over_all_ranks):
        _, ours = assert_follows_the_stock_trainer(lambda: trainer_of(tmp_path))
    assert optimizer_of(ours).grad_norm == logged(ours, "grad_norm")[-1]


def given_optimizer(model):
    return {"optimizers": (torch.optim.AdamW(two_groups(model), 1e-3, eps=1e-4), None)}


def given_scheduler(model):
    optimizer, _ = given_optimizer(model)["optimizers"]
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}


def given_hook(model):
    def shrink(*_):
        torch._foreach_mul_(gradients_of(model), 0.125)

    optimizer, _ = given_optimizer(model)["optimizers"]
    optimizer.register_step_pre_hook(shrink)
    return {"optimizers": (optimizer, None)}


def given_class(model):
    return {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.25, "momentum": 0.5})}


def given_class_of_ours(model):
    return {"optimizer_cls_and_kwargs": (FusedAdamW, {"eps": 1e-4, "max_grad_norm": 0.125})}


def given_factory(model):
    factory = functools.partial(lambda: lambda m: given_optimizer(m)["optimizers"][0])
    return {"optimizer_cls_and_kwargs": (factory, {})}


GIVEN = [given_optimizer, given_scheduler, given_hook, given_class, given_class_of_ours]


@pytest.mark.parametrize("give", [*GIVEN, given_factory])
@pytest.mark.parametrize("resumes", [False, True])
def test_what_the_constructor_was_given(tmp_path, give, resumes):
    def make(folder=tmp_path):
        return trainer_of(folder, model=(model := llama()), given=give(model))

    make(tmp_path / "first").train()
    checkpoint = str(tmp_path / "first/checkpoint-2") if resumes else None
    assert_follows_the_stock_trainer(make, lambda trainer: trainer.train(checkpoint))


def test_a_class_of_ours_keeps_its_narrow_state(tmp_path):
    given = {"optimizer_cls_and_kwargs": (FusedAdamW, {"state_dtype": "int8"})}
    optimizer = optimizer_of(trained(trainer_of(tmp_path, given=given), ema_decay=0.5))
    assert optimizer.memory_report()["by_key"].keys() >= {"exp_avg_q8v1", "average_fp32v1"}


def test_another_rule_keeps_the_offload_of_a_class_of_ours(tmp_path):
    given = {"optimizer_cls_and_kwargs": (FusedAdamW, {"offload": "gradients"})}
    optimizer = optimizer_of(trained(trainer_of(tmp_path, given=given), optimizer="lion"))
    assert core_of(optimizer).placement.offload.gradients


def test_loraplus(tmp_path):
    peft = pytest.importorskip("peft")
    from peft.optimizers import create_loraplus_optimizer

    def make():
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(llama(), config)
        optimizer = create_loraplus_optimizer(
            model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=4, eps=1e-5
        )
        given = {"optimizers": (optimizer, None)}
        return trainer_of(
            tmp_path, model=model, given=given, label_names=["labels"], remove_unused_columns=False
        )

    assert_follows_the_stock_trainer(make)


def test_training_twice(tmp_path):
    assert_follows_the_stock_trainer(
        lambda: trainer_of(tmp_path), lambda trainer: (trainer.train(), trainer.train())
    )


def test_attaching_between_two_runs(tmp_path):
    stock, ours = trainer_of(tmp_path), trainer_of(tmp_path)
    for trainer in (stock, stock, ours):
        trainer.train()
    torch.testing.assert_close(weights_of(trained(ours)), weights_of(stock), rtol=0, atol=2e-6)


def test_a_search(tmp_path):
    optuna = pytest.importorskip("optuna")

    def make():
        arguments = trainer_of(tmp_path, **_EVALUATING).args
        return Trainer(None, arguments, None, EXAMPLES, EXAMPLES[:4], model_init=lambda: llama())

    def space(trial):
        return {k: trial.suggest_float(k, 1e-3, 3e-3) for k in ("learning_rate", "max_grad_norm")}

    def search(trainer):
        sampler = optuna.samplers.RandomSampler(0)
        with mock.patch("accelerate.utils.memory.release_memory", lambda *kept: kept):
            trainer.hyperparameter_search(space, n_trials=2, backend="optuna", sampler=sampler)

    assert_follows_the_stock_trainer(make, search)


class Noisy(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("cls", "keywords", "error", "message"),
    [
        (torch.optim.RAdam, {}, ValueError, "no equivalent of the Trainer's torch.optim.radam"),
        (Noisy, {}, TypeError, "this Noisy has its own `step`"),
        (transformers.Adafactor, {}, ValueError, "cannot follow relative_step=True"),
    ],
)
def test_a_class_that_we_cannot_follow(tmp_path, cls, keywords, error, message):
    given = {"optimizer_cls_and_kwargs": (cls, keywords)}
    assert_is_refused(trainer_of(tmp_path, given=given), error, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lr": 0.5}, "has a scheduler that would overwrite"), ({"optimizer": "muon"}, "divides")],
)
def test_what_a_given_scheduler_could_not_follow(tmp_path, options, message):
    trainer = trainer_of(tmp_path, model=(model := llama()), given=given_scheduler(model))
    assert_is_refused(trainer, ValueError, message, **options)


def test_a_rule_without_the_momentum_that_a_given_scheduler_cycles(tmp_path):
    optimizer = torch.optim.AdamW((model := llama()).parameters())
    given = {"optimizers": (optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9))}
    trainer = trainer_of(tmp_path, model=model, given=given)
    assert_is_refused(trainer, ValueError, "cycles `betas`", optimizer="sgd")


def test_given_parameters_cannot_outlive_model_init(tmp_path):
    trainer = Trainer(None, trainer_of(tmp_path).args, None, EXAMPLES, model_init=lambda: llama())
    with pytest.raises(ValueError, match="model_init makes a new model"):
        trained(trainer, params=trainer.model.parameters())


def test_a_given_rate_is_the_one_that_a_subclass_scales(tmp_path):
    class LayerDecay(Trainer):
        def create_optimizer(self):
            rate, params = self.args.learning_rate, self.model.parameters()
            groups = [{"params": [p], "lr": rate / (2 + at)} for at, p in enumerate(params)]
            self.optimizer = torch.optim.SGD(groups, rate)

    (stock := trainer_of(tmp_path, cls=LayerDecay, learning_rate=0.5)).train()
    ours = trained(trainer_of(tmp_path, cls=LayerDecay), lr=0.5)
    torch.testing.assert_close(weights_of(ours), weights_of(stock), rtol=0, atol=2e-6)
