"""Stochastic gradient descent."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from . import _C, _formats, _groups, _precision, _state, _state_checks
from ._optimizer import FusedOptimizer, Params
from ._settings import NormGroup, Settings


class FusedSGD(FusedOptimizer):
    """torch.optim.SGD, on CUDA and CPU parameters. With gradient g::

        g += weight_decay * p
        b = g on the parameter's first real step, then momentum * b + (1 - dampening) * g
        p -= lr * (g + momentum * b if nesterov else b)

    With momentum 0 there is no buffer b, and p -= lr * g.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = FusedSGD([weight], lr=0.25, momentum=0.9)
    >>> weight.grad = torch.tensor([2.0, -1.0])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.5000, 1.2500])

    Args:
        wd_after_momentum: add weight_decay * p to the final change instead, as apex can.

    The keywords from `maximize` on are FusedAdam's.
    """

    _schema = _C.SGD
    _unsaved_defaults = MappingProxyType({"wd_after_momentum": False})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        maximize: bool = False,
        master_weights: bool | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        state_dtype: torch.dtype | str = torch.float32,
        max_grad_norm: float | None = None,
        norm_group: NormGroup = None,
        skip_nonfinite: bool = False,
        fuse_grad_scaler: bool | None = None,
        num_threads: int | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "fused": fused,
            "differentiable": differentiable,
            **_precision.options(master_weights, stochastic_rounding, seed, state_dtype),
            **self._unless_default(wd_after_momentum=wd_after_momentum),
        }
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        settings = Settings(
            max_grad_norm, skip_nonfinite, fuse_grad_scaler, num_threads, norm_group
        )
        super().__init__(params, defaults, settings)

    def _fixed_options(self, group: _groups.Group) -> _groups.Group:
        return {"decoupled_weight_decay": False}

    def _needs_count(self, group: _groups.Group) -> bool:
        return False

    def _step_count(self, entry: Mapping[str, Any], group: _groups.Group) -> Tensor | float:
        # The kernel starts a buffer afresh at count 0. Without dampening, zeros do the same.
        if _formats.stored(entry, "momentum_buffer") is None:
            if group["momentum"] != 0 and group["dampening"] != 0:
                return 0.0
        elif entry.get("step") is None:
            return 1.0
        return super()._step_count(entry, group)

    def _loaded_step_count(self, entry: Mapping[str, Any], group: _groups.Group) -> Tensor | float:
        # torch.optim.SGD carries our count along without advancing it.
        count, buffer = self._step_count(entry, group), _formats.stored(entry, "momentum_buffer")
        is_behind = buffer is not None and count == 0 and _state_checks.has_started(buffer)
        return 1.0 if is_behind else count

    def _as_torch_keeps_it(self, entry: _state.Entry) -> _state.Entry:
        # torch has no count: there, having no buffer is what marks the first step.
        if entry.pop("step", None) == 0:
            entry.pop("momentum_buffer", None)
        return entry
