"""Moving the Trainer's clipping into the step, where nobody could tell the difference."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ..._optimizers.base import FusedOptimizer, core_of
from ..._runtime.overrides import definer_of
from .._observers import step_is_observed

_TRAINER, _ATTACHMENT = "transformers.trainer", "fused_optim.integrations.transformers"
# The events at which a callback finds the gradients clipped.
_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


class Clipping:
    """Stands in for `clip_grad_norm_` of one Accelerator, for one call of `train`."""

    def __init__(self, trainer: Any, optimizer: FusedOptimizer, has_own_limit: bool) -> None:
        """An optimizer that `has_own_limit` was given one that overrules the Trainer's."""
        self._trainer, self._optimizer, self._has_own_limit = trainer, optimizer, has_own_limit
        self._accelerator = trainer.accelerator
        self._replaced = vars(self._accelerator).get("clip_grad_norm_")
        # The Trainer asks for the norm before the step, and logs it afterwards.
        self._promised: Tensor | None = None
        self._measured: Tensor | None = None
        self._own: list[int] = []
        # The parameters that the Trainer clips but the optimizer lacks, or the other way round.
        self._unshared: list[Tensor] = []
        self._accelerator.clip_grad_norm_ = self

    def remove(self) -> None:
        core_of(self._optimizer).trainers_limit = None
        if vars(self._accelerator).get("clip_grad_norm_") is self:
            del self._accelerator.clip_grad_norm_
            vars(self._accelerator).update(
                {"clip_grad_norm_": self._replaced} if self._replaced else {}
            )

    def __call__(self, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        this = inspect.currentframe()
        method = this and this.f_back
        loop = method and method.f_back
        is_trainers, is_in_its_loop = (
            frame is not None and frame.f_globals.get("__name__") == _TRAINER
            for frame in (method, loop)
        )
        if is_trainers and self._has_own_limit:
            max_norm = math.inf
        own = [param for group in self._optimizer.param_groups for param in group["params"]]
        if is_trainers and (ids := list(map(id, own))) != self._own:
            # Walking through a large model takes longer than our step, so this is not repeated.
            parameters = list(parameters)
            shared = set(ids) & set(map(id, parameters))
            self._own, self._unshared = ids, [p for p in own + parameters if id(p) not in shared]
        if is_trainers and is_in_its_loop and not (args or kwargs) and self._can_wait():
            if not self._has_own_limit:
                core_of(self._optimizer).trainers_limit = float(max_norm)
            elif not self._optimizer.max_grad_norm:
                return None
            self._promised = torch.zeros((), device="cpu")
            return self._promised
        stock = type(self._accelerator).clip_grad_norm_.__get__(self._accelerator)
        self._measured = (self._replaced or stock)(parameters, max_norm, *args, **kwargs)
        return self._measured

    def after_step(self) -> None:
        """The Trainer and the optimizer both report the norm, whichever of them has taken it."""
        status, norm = core_of(self._optimizer).status, self._optimizer.grad_norm
        if self._promised is not None and norm is not None:
            self._promised.data = norm
        elif status.outcome and norm is None and torch.is_tensor(self._measured):
            status.report(status.outcome._replace(grad_norm=self._measured))
        self._promised = self._measured = None

    def _can_wait(self) -> bool:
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
            or step_is_observed(self._optimizer)
            or any(param.grad is not None for param in self._unshared)
        )
