"""Hugging Face's Trainer and its subclasses, such as those of TRL."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers

from .. import GradScaler
from .._optimizers.base import FusedOptimizer, core_of
from .._optimizers.published import ScheduleFree
from .._options import common
from .._options.tables import Tables
from . import _evaluation
from ._names import optimizer_class
from ._statistics import Logbook
from ._trainer import checkpoints, making
from ._trainer.batches import Batches
from ._trainer.clipping import Clipping
from ._trainer.logs import LoggingSteps
from ._trainer.names import NAMES, optim_args_of

__all__ = ["attach", "ema_weights", "optimizer_of"]

# An attachment wraps these methods of one Trainer. Each still runs, with any override of it.
_WRAPPED = (
    *("create_optimizer", "compute_loss", "training_step", "evaluation_loop", "save_model"),
    "_load_optimizer_and_scheduler",
)
_ATTRIBUTE = "_fused_optim_attachment"
# The Trainer hands on only those of its `optim_args` that the optimizer it names would take.
_ONLY_OURS = common.DEFAULTS.keys() - inspect.signature(torch.optim.AdamW).parameters.keys()


def attach(
    trainer: Any,
    optimizer: type | str | None = None,
    *,
    evaluate_average: bool = False,
    **options: Any,
) -> None:
    """Gives one Trainer our equivalent of its optimizer. Call it before `trainer.train()`.

    The Trainer still makes its optimizer and its groups, and we convert those. An optimizer that
    we have no equivalent of raises when training starts.

    Args:
        trainer: a `transformers.Trainer`, or an instance of any subclass.
        optimizer: another rule for the same groups: one of this package's classes or a `@rule`. A
            string gives its name, such as "FusedAdamW" or "muon", its import path, or a value of
            the Trainer's `optim`.
        evaluate_average: evaluate, predict and `save_model` with the averages of `ema_decay`, which
            then decide the best checkpoint too. Checkpoints keep the weights that are trained.
        **options: keywords of our class, which overrule the training arguments. `offload` is
            "auto" by default. For FusedMuon, `betas` and `eps` belong to the AdamW groups,
            `adamw` is a mapping of their other options, and `per_head` goes to `muon_groups`. With
            `statistics=True`, each layer's norms are collected on the logging steps, and logged.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"attach takes a transformers.Trainer, not a {type(trainer).__name__}")
    _check_supported(trainer)
    if not isinstance(evaluate_average, bool):
        raise TypeError(f"evaluate_average must be True or False, not {evaluate_average!r}")
    if evaluate_average and trainer.args.save_only_model:
        raise ValueError(
            "evaluate_average needs the averages in each checkpoint, so leave out save_only_model"
        )
    if isinstance(optimizer, str) and (named := NAMES.get(optimizer.strip().lower())):
        wishes = making.Wishes(named.ours, {**named.options, **options})
    else:
        cls = None if optimizer is None else optimizer_class(optimizer, other_names=NAMES)
        wishes = making.Wishes(cls, options)
    attachment = vars(trainer).get(_ATTRIBUTE) or _Attachment(trainer)
    attachment.wishes, attachment.optimizer = wishes, None
    attachment.evaluates_average = evaluate_average


def optimizer_of(trainer: Any) -> FusedOptimizer:
    """The optimizer that `attach` has made, without accelerate's wrapper.

    Args:
        trainer: a Trainer that has been attached, and has begun to train.
    """
    optimizer = making.unwrapped(trainer.optimizer)
    if not isinstance(optimizer, FusedOptimizer):
        raise RuntimeError(
            f"this Trainer's optimizer is {type(optimizer).__name__}. Call attach and then "
            "train(), and do not replace its create_optimizer in between"
        )
    return optimizer


def ema_weights(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """A block in which `trainer.evaluate()` and `trainer.save_model()` see the averaged weights.

    After `load_best_model_at_end`, the averages are those of the best checkpoint.

    Args:
        trainer: a Trainer that was attached with `ema_decay`, and has begun to train.
    """
    if getattr(vars(trainer).get(_ATTRIBUTE), "lacks_best_averages", False):
        raise RuntimeError(
            "the model has the best checkpoint's weights, but that checkpoint has no optimizer and "
            "so no averages. Train without save_only_model"
        )
    return optimizer_of(trainer).ema_weights()


def _check_supported(trainer: Any) -> None:
    for name in (name for name in _WRAPPED if not callable(getattr(trainer, name, None))):
        raise RuntimeError(
            f"attach needs Trainer.{name}, which transformers {transformers.__version__} does not "
            "have. Use a release that the manual lists"
        )
    if trainer.is_deepspeed_enabled:
        raise ValueError("attach cannot be used with DeepSpeed. Use FSDP2, or the option `offload`")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        raise ValueError("attach cannot be used with FSDP1. Give `fsdp_config` the version 2")
    if trainer.args.device.type == "xla":
        raise ValueError("attach cannot be used on XLA devices")
    if ignored := _ONLY_OURS & {key.lower() for key in optim_args_of(trainer.args)}:
        raise ValueError(f"{min(ignored)} in optim_args would be ignored. Give it to attach")


class _Attachment(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.wishes = making.Wishes(None, {})
        #: The one that has been given the wishes.
        self.optimizer: FusedOptimizer | None = None
        self.lacks_best_averages = self.evaluates_average = False
        self._clipping: Clipping | None = None
        self._batches: Batches | None = None
        self._logbook, self._logging_steps = Logbook(), LoggingSteps()
        for name in _WRAPPED:
            stock = getattr(trainer, name)
            wrapper = functools.partial(getattr(self, name.lstrip("_")), stock)
            setattr(trainer, name, functools.update_wrapper(wrapper, stock))
        setattr(trainer, _ATTRIBUTE, self)
        trainer.callback_handler.callbacks.insert(0, self)

    def create_optimizer(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every call of `train` comes here, and so does every trial of a search."""
        trainer, wishes = self._trainer, self.wishes
        before = trainer.optimizer
        stands_for_name = making.create(trainer, functools.partial(stock, *args, **kwargs), wishes)
        if self.optimizer is None or making.unwrapped(trainer.optimizer) is not self.optimizer:
            model = next((m for m in (*args, *kwargs.values()) if m is not None), trainer.model)
            try:
                self.optimizer = making.converted(trainer, model, wishes, stands_for_name)
            except BaseException:
                trainer.optimizer = before  # so that corrected arguments take effect
                raise
            self._batches = Batches(self.optimizer)
            # accelerate would move all the state to the GPU if it wrapped an optimizer again.
            if getattr(trainer.optimizer, "optimizer", None) is not self.optimizer:
                trainer.optimizer = self.optimizer
        scaler = trainer.accelerator.scaler
        if type(scaler) is torch.amp.GradScaler and scaler.is_enabled():
            trainer.accelerator.scaler = GradScaler(trainer.args.device.type)
            trainer.accelerator.scaler.load_state_dict(scaler.state_dict())
        return trainer.optimizer

    def compute_loss(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._batches:
            self._batches.announce(args[1] if len(args) > 1 else kwargs.get("inputs"))
        return stock(*args, **kwargs)

    def training_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = stock(*args, **kwargs)
        trainer, optimizer = self._trainer, self._current()
        has_wishes = self.wishes.cls or self.wishes.options or self.evaluates_average
        if self._clipping and optimizer is None and has_wishes:
            raise RuntimeError(
                "trainer.optimizer has been replaced during the run, and the new one lacks what "
                "attach was given. Set it to None and call trainer.create_optimizer() instead"
            )
        if self._clipping:
            self._clipping.after_backward(args[0] if args else kwargs["model"])
        if self._clipping and optimizer and trainer.accelerator.sync_gradients:
            is_logged = self._logging_steps.includes_next(
                trainer.args, trainer.state, trainer.control
            )
            self._logbook.before_step(optimizer, trainer.model, is_logged)
            # A GradScaler that skipped the last step has left that step's norms behind.
            core_of(optimizer).unclipped = None
            if not self._clipping.is_left_to_the_step:
                self._logbook.before_clipping(optimizer, trainer.accelerator.scaler)
        return loss

    def evaluation_loop(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._final_weights(self.evaluates_average):
            return stock(*args, **kwargs)

    def save_model(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_checkpoint = kwargs.get("_internal_call", False)
        with self._final_weights(self.evaluates_average and not is_checkpoint):
            return stock(*args, **kwargs)

    def load_optimizer_and_scheduler(
        self, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        with checkpoints.reading_on_the_host(optimizer_of(self._trainer)):
            return stock(*args, **kwargs)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        optimizer, self.lacks_best_averages = optimizer_of(self._trainer), False
        if self.evaluates_average and not _evaluation.has_averages(optimizer):
            raise ValueError("evaluate_average needs an optimizer with ema_decay")
        self._stop_clipping()  # the last run may have ended with an error
        self._logbook.after_steps()
        self._logging_steps = LoggingSteps()
        self._clipping = Clipping(
            self._trainer, self._current, "max_grad_norm" in self.wishes.options
        )
        if gradients := core_of(optimizer).gradients:  # FSDP2 has replaced the parameters
            gradients.follow(Tables.of(optimizer))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._logbook.after_steps()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        """The last event before the best checkpoint is loaded. Each training_step calls train()."""
        _evaluation.set_mode(self._current(), trains=False)

    def on_log(self, args: Any, state: Any, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        """The loggers are later callbacks, and the Trainer has copied `logs` into its history."""
        if "loss" in logs and (values := self._logbook.take(self._trainer.model)):
            logs.update(values)
            state.log_history[-1].update(values)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._clipping:
            self._clipping.after_step()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._batches:
            self._batches.announce_predictions()

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._stop_clipping()
        if (optimizer := self._current()) is None:
            return
        best = state.best_model_checkpoint
        is_earlier = best and state.best_global_step != state.global_step
        has_weights = _evaluation.has_averages(optimizer) or isinstance(optimizer, ScheduleFree)
        if args.load_best_model_at_end and is_earlier and has_weights:
            self.lacks_best_averages = not checkpoints.load(optimizer, self._trainer.model, best)

    def _final_weights(self, are_averages: bool) -> contextlib.AbstractContextManager[None]:
        _evaluation.set_mode(optimizer := self._current(), trains=False)
        return (
            _evaluation.averages_of(optimizer)
            if optimizer and are_averages
            else contextlib.nullcontext()
        )

    def _current(self) -> FusedOptimizer | None:
        """None if somebody has given the Trainer another optimizer during a run."""
        is_ours = making.unwrapped(self._trainer.optimizer) is self.optimizer
        return self.optimizer if is_ours else None

    def _stop_clipping(self) -> None:
        if self._clipping:
            self._clipping.remove()
        self._clipping = None
