"""Moving the Trainer's clipping into the step, where nobody could tell the difference."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ..._optimizers.base import FusedOptimizer, core_of
from ..._runtime import callers
from ..._runtime.overrides import definer_of
from .._observers import step_is_observed

_TRAINER, _ATTACHMENT = "transformers.trainer", "fused_optim.integrations.transformers"
_PLAIN_STEPS = ("accelerate.optimizer", "fused_optim.")
# The events at which a callback finds the gradients clipped.
_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


class Clipping:
    """Stands in for `clip_grad_norm_` of one Accelerator, for one call of `train`."""

    def __init__(
        self, trainer: Any, ours: Callable[[], FusedOptimizer | None], has_own_limit: bool
    ) -> None:
        """`ours` gives the optimizer that attach has made, unless the Trainer now has another.

        If that optimizer `has_own_limit`, the limit overrules the Trainer's.
        """
        self._trainer, self._ours, self._has_own_limit = trainer, ours, has_own_limit
        self._accelerator = trainer.accelerator
        self._replaced = vars(self._accelerator).get("clip_grad_norm_")
        # The Trainer asks for the norm before the step, and logs it afterwards.
        self._promised: Tensor | None = None
        self._measured: Tensor | None = None
        self._may_wait = False
        self._own: list[int] = []
        # The parameters that the Trainer clips but the optimizer lacks, or the other way round.
        self._unshared: list[Tensor] = []
        self._accelerator.clip_grad_norm_ = self

    def remove(self) -> None:
        if optimizer := self._ours():
            core_of(optimizer).trainers_limit = None
        if vars(self._accelerator).get("clip_grad_norm_") is self:
            del self._accelerator.clip_grad_norm_
            if self._replaced:
                self._accelerator.clip_grad_norm_ = self._replaced

    def after_backward(self, model: Any) -> None:
        """Decides who will clip, while the GPU is still busy."""
        optimizer = self._ours() if self._accelerator.sync_gradients else None
        self._may_wait = optimizer is not None and self._can_wait(optimizer, model)

    @property
    def is_left_to_the_step(self) -> bool:
        """Whether the step is sure to find the gradients as backward has left them."""
        return self._may_wait and definer_of(self._trainer, "_clip_grad_norm") == _TRAINER

    def __call__(self, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        method, loop = callers.modules_of_callers(2)
        if method == _TRAINER and (optimizer := self._ours()):
            max_norm = math.inf if self._has_own_limit else max_norm
            if loop == _TRAINER and self._may_wait and not (args or kwargs):
                return self._leave_to_the_step(optimizer, max_norm)
        stock = type(self._accelerator).clip_grad_norm_.__get__(self._accelerator)
        self._measured = (self._replaced or stock)(parameters, max_norm, *args, **kwargs)
        return self._measured

    def after_step(self) -> None:
        """The Trainer and the optimizer both report the norm, whichever of them has taken it."""
        optimizer = self._ours()
        if optimizer and (outcome := core_of(optimizer).status.outcome):
            if self._promised is not None and outcome.grad_norm is not None:
                self._promised.data = outcome.grad_norm
            elif outcome.grad_norm is None and torch.is_tensor(self._measured):
                core_of(optimizer).status.report(outcome._replace(grad_norm=self._measured))
        self._promised, self._measured, self._may_wait = None, None, False

    def _leave_to_the_step(self, optimizer: FusedOptimizer, max_norm: float) -> Tensor | None:
        if not self._has_own_limit:
            core_of(optimizer).trainers_limit = float(max_norm)
        elif not optimizer.max_grad_norm:
            return None
        self._promised = torch.zeros((), device="cpu")
        return self._promised

    def _has_unshared_gradients(self, optimizer: FusedOptimizer, model: Any) -> bool:
        """Walking through a large model takes longer than our step, so is not done every time."""
        own = [param for group in optimizer.param_groups for param in group["params"]]
        if (ids := list(map(id, own))) != self._own:
            clipped = list(model.parameters())
            shared = set(ids) & set(map(id, clipped))
            self._own, self._unshared = ids, [p for p in own + clipped if id(p) not in shared]
        return any(param.grad is not None for param in self._unshared)

    def _can_wait(self, optimizer: FusedOptimizer, model: Any) -> bool:
        trainer = self._trainer
        is_watched = any(
            definer_of(callback, event) not in (TrainerCallback.__module__, _ATTACHMENT)
            for callback in trainer.callback_handler.callbacks
            for event in _EVENTS
        )
        return not (
            is_watched
            or self._replaced
            or definer_of(type(self._accelerator), "clip_grad_norm_") != "accelerate.accelerator"
            or definer_of(trainer, "_get_grad_norm") != _TRAINER
            or step_is_observed(optimizer)
            or not definer_of(trainer.optimizer, "step").startswith(_PLAIN_STEPS)
            or not definer_of(model, "zero_grad").startswith("torch.")
            or self._has_unshared_gradients(optimizer, model)
            # Without accelerate's wrapper, only the Trainer's clipping unscales the gradients.
            or (self._accelerator.scaler and trainer.optimizer is optimizer)
        )
