"""Lightning's Trainer."""

import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, Strategy

from .._optimizers.base import FusedOptimizer

__all__ = ["FusedStep"]


class FusedStep(Callback):  # type: ignore[misc]
    """A callback that moves `gradient_clip_val` into the step of this package's optimizers.

    It also keeps offloaded state on the host when the run resumes. Other optimizers, and clipping
    by value, are left to Lightning.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy, plugin = trainer.strategy, trainer.precision_plugin
        if isinstance(strategy, DeepSpeedStrategy | FSDPStrategy):
            raise ValueError(
                f"FusedStep cannot be used with {type(strategy).__name__}, whose optimizers see "
                "only flat shards. Use ModelParallelStrategy"
            )
        ours = [each for each in trainer.optimizers if isinstance(each, FusedOptimizer)]
        if not ours:
            raise TypeError(
                "FusedStep needs configure_optimizers to return a fused_optim optimizer"
            )
        limit = trainer.gradient_clip_val
        if limit and trainer.gradient_clip_algorithm in (None, "norm"):
            for optimizer in ours:
                _clip_in_the_step(optimizer, limit)
            vars(plugin)["clip_gradients"] = functools.partial(_clip_others, plugin, ours)
        if type(strategy).load_optimizer_state_dict is Strategy.load_optimizer_state_dict:
            vars(strategy)["load_optimizer_state_dict"] = functools.partial(_load, strategy)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(trainer.precision_plugin).pop("clip_gradients", None)
        vars(trainer.strategy).pop("load_optimizer_state_dict", None)


def _clip_in_the_step(optimizer: FusedOptimizer, limit: float) -> None:
    if optimizer.max_grad_norm not in (None, 0, float("inf"), limit):
        raise ValueError(
            f"the Trainer has gradient_clip_val={limit}, but {type(optimizer).__name__} has "
            f"max_grad_norm={optimizer.max_grad_norm}. Give the same value to both, or None to one"
        )
    optimizer.max_grad_norm = limit


def _clip_others(
    plugin: Any, ours: list[FusedOptimizer], optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    if getattr(optimizer, "optimizer", optimizer) not in ours:
        type(plugin).clip_gradients(plugin, optimizer, *args, **kwargs)


def _load(strategy: Strategy, checkpoint: Mapping[str, Any]) -> None:
    """Lightning would go on to move all state to the GPU. Each optimizer places its own."""
    for optimizer, saved in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=True):
        optimizer.load_state_dict(saved)
