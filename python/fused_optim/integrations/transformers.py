"""Hugging Face's Trainer and its subclasses, such as those of TRL."""

import contextlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import FusedAdamW, GradScaler, distributed
from .._optimizers.base import FusedOptimizer, core_of
from .._options.plain_values import plain
from .._options.tables import Tables
from ._names import optimizer_class
from ._training_arguments import keywords_for

__all__ = ["attach", "ema_weights", "optimizer_of"]

# The Trainer's methods that an attachment stands in for, and the arguments that each must have.
_HOOKS = {
    "create_optimizer": ["self", "model"],
    "_clip_grad_norm": ["self", "model"],
    "_get_grad_norm": ["self", "model", "grad_norm"],
    "_load_optimizer_and_scheduler": ["self", "checkpoint"],
}


def attach(trainer: Any, optimizer: type | str = FusedAdamW, **options: Any) -> None:
    """Makes one Trainer use a fused optimizer, which also clips. Call it before `trainer.train()`.

    Args:
        trainer: a `transformers.Trainer`, or an instance of any subclass.
        optimizer: one of this package's classes or a `@rule`. A string gives its name, such as
            "FusedAdamW" or "muon", or its import path.
        **options: keywords of that class. They overrule the training arguments, which otherwise
            give `lr`, `betas`, `eps`, `weight_decay` and `max_grad_norm`. For FusedMuon, `betas`
            and `eps` belong to the AdamW groups, and `adamw` is a mapping of their other options.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"attach takes a transformers.Trainer, not a {type(trainer).__name__}")
    _check_supported(trainer)
    attachment = _Attachment(trainer, optimizer_class(optimizer), options)
    trainer.remove_callback(_Attachment)
    trainer.callback_handler.callbacks.insert(0, attachment)
    for name in _HOOKS:
        setattr(trainer, name, getattr(attachment, name.lstrip("_")))
    if type(scaler := trainer.accelerator.scaler) is torch.amp.GradScaler and scaler.is_enabled():
        trainer.accelerator.scaler = GradScaler(trainer.args.device.type)
        trainer.accelerator.scaler.load_state_dict(scaler.state_dict())


def optimizer_of(trainer: Any) -> FusedOptimizer:
    """The optimizer that `attach` has made, without accelerate's wrapper.

    Args:
        trainer: a Trainer that has been attached, and has begun to train.
    """
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if not isinstance(optimizer, FusedOptimizer):
        raise RuntimeError(
            f"this Trainer's optimizer is {type(optimizer).__name__}. Call attach and then "
            "train(). A subclass's create_optimizer must use `optimizer_cls_and_kwargs`"
        )
    return optimizer


def ema_weights(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """A block in which `trainer.evaluate()` and `trainer.save_model()` see the averaged weights.

    Args:
        trainer: a Trainer that was attached with `ema_decay`, and has begun to train.
    """
    return optimizer_of(trainer).ema_weights()


def _check_supported(trainer: Any) -> None:
    for name, arguments in _HOOKS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or list(inspect.signature(method).parameters) != arguments:
            raise RuntimeError(
                f"attach needs Trainer.{name}({', '.join(arguments)}), which transformers "
                f"{transformers.__version__} does not have. Use a release that the manual lists"
            )
    if trainer.optimizer is not None:
        raise ValueError(
            "this Trainer has an optimizer already: attach first, and omit `optimizers`"
        )
    if trainer.is_deepspeed_enabled:
        raise ValueError("attach cannot be used with DeepSpeed. Use FSDP2, or the option `offload`")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        raise ValueError("attach cannot be used with FSDP1. Give `fsdp_config` the version 2")
    if trainer.args.device.type == "xla":
        raise ValueError("attach cannot be used on XLA devices")


class _Attachment(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, cls: type[FusedOptimizer], options: Mapping[str, Any]) -> None:
        self._trainer, self._cls, self._options = trainer, cls, dict(options)
        # The Trainer asks for the norm before the step, and logs it afterwards.
        self._norm: Tensor | None = None
        self._was_asked = False

    def create_optimizer(self, model: Any = None) -> Any:
        trainer, options = self._trainer, dict(self._options)
        before = trainer.args.weight_decay, trainer.optimizer_cls_and_kwargs
        try:
            # The Trainer reads this to make its groups, which leave out biases and norms.
            trainer.args.weight_decay = plain(options.pop("weight_decay", before[0]))
            keywords = keywords_for(self._cls, options, trainer, model or trainer.model)
            trainer.optimizer_cls_and_kwargs = self._cls, keywords
            return type(trainer).create_optimizer(trainer, *([] if model is None else [model]))
        finally:
            trainer.args.weight_decay, trainer.optimizer_cls_and_kwargs = before

    def clip_grad_norm(self, model: Any) -> None:
        pass

    def get_grad_norm(self, model: Any, grad_norm: None = None) -> Tensor | None:
        has_norm = optimizer_of(self._trainer).max_grad_norm
        self._norm, self._was_asked = torch.zeros((), device="cpu") if has_norm else None, True
        return self._norm

    def load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Keeps what a subclass adds to this method, and replaces only the Trainer's own part."""
        trainer, own = self._trainer, type(self._trainer)
        bases = (_LoadingOnTheHost,) if own is transformers.Trainer else (own, _LoadingOnTheHost)
        trainer.__class__ = type(own.__name__, bases, {})
        try:
            type(trainer)._load_optimizer_and_scheduler(trainer, checkpoint)
        finally:
            trainer.__class__ = own

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        optimizer = optimizer_of(self._trainer)
        if not hasattr(self._trainer.optimizer, "_is_overflow"):
            raise RuntimeError(
                "attach cannot tell this release of accelerate that a step was skipped. Use a "
                "release that the manual lists"
            )
        if gradients := core_of(optimizer).gradients:  # FSDP2 has replaced the parameters
            gradients.follow(Tables.of(optimizer))

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not self._was_asked:
            raise RuntimeError(
                f"the loop of this {type(self._trainer).__name__} does not call _clip_grad_norm "
                "and _get_grad_norm, so attach cannot keep it from clipping the gradients itself"
            )

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        optimizer, self._was_asked = optimizer_of(self._trainer), False
        if self._norm is not None and optimizer.grad_norm is not None:
            self._norm.data = optimizer.grad_norm
        if self._trainer.accelerator.scaler or optimizer.skip_nonfinite:
            # The Trainer advances its schedule only if this flag of accelerate's is off.
            self._trainer.optimizer._is_overflow = bool(optimizer.step_skipped)


class _LoadingOnTheHost(transformers.Trainer):  # type: ignore[misc]
    """The Trainer would read the whole state onto the GPU, and could not convert a folder."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        folder = Path(checkpoint or "")
        saved = [folder / name for name in ("optimizer.pt", "optimizer.bin", "optimizer_0")]
        found = next(filter(Path.exists, saved), None)
        if not (checkpoint and found and (folder / "scheduler.pt").exists()):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        if found.is_dir():
            distributed.load_optimizer(self.model, optimizer_of(self), found)
        else:
            optimizer_of(self).load_state_dict(_read(found))
        self.lr_scheduler.load_state_dict(_read(folder / "scheduler.pt"))


def _read(file: Path) -> Any:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
