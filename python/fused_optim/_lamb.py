"""LAMB."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from . import _C, _foreign_checkpoints, _groups, _precision
from ._optimizer import Betas, FusedOptimizer, Params
from ._settings import NormGroup, Settings


class FusedLAMB(FusedOptimizer):
    """LAMB as apex and ColossalAI define it, on CUDA and CPU parameters.

    With FusedAdam's m and v, taken over gradients clipped to a global norm of `max_grad_norm`::

        u = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p
        p -= lr * (norm(p) / norm(u)) * u

    The norms are each tensor's own. Unlike in the paper, their ratio is not clamped, and it is 1
    where weight_decay is 0. It is also 1 where either norm is 0.

    >>> weight = torch.full((4,), 2.0, requires_grad=True)
    >>> optimizer = FusedLAMB([weight], lr=0.1, weight_decay=0.5)
    >>> weight.grad = torch.ones(4)
    >>> optimizer.step()
    >>> weight.detach()
    tensor([1.8000, 1.8000, 1.8000, 1.8000])

    Args:
        grad_averaging: if False, m = beta1 * m + g.
        use_nvlamb: apply the ratio where weight_decay is 0 too.

    The other keywords are FusedAdam's.
    """

    _schema = _C.LAMB
    _measures = True
    _is_elementwise = False
    _unsaved_defaults = MappingProxyType(
        {
            **FusedOptimizer._unsaved_defaults,
            "decoupled_weight_decay": True,
            "bias_correction": True,
            "use_nvlamb": False,
        }
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        use_nvlamb: bool = False,
        maximize: bool = False,
        master_weights: bool | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        state_dtype: torch.dtype | str = torch.float32,
        max_grad_norm: float | None = 1.0,
        norm_group: NormGroup = None,
        skip_nonfinite: bool = False,
        fuse_grad_scaler: bool | None = None,
        num_threads: int | None = None,
        adamw_mode: bool | None = None,
        adam_w_mode: bool | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        _groups.check_betas_alike(betas)
        decoupled = _groups.decay_mode(decoupled_weight_decay, adamw_mode, adam_w_mode)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            # Always there, as in apex's groups: it tells a checkpoint from one of Adam's.
            "grad_averaging": grad_averaging,
            **_precision.options(master_weights, stochastic_rounding, seed, state_dtype),
            **self._unless_default(
                decoupled_weight_decay=decoupled,
                bias_correction=bias_correction,
                use_nvlamb=use_nvlamb,
                maximize=maximize,
                differentiable=differentiable,
            ),
        }
        settings = Settings(
            max_grad_norm, skip_nonfinite, fuse_grad_scaler, num_threads, norm_group
        )
        super().__init__(params, self._complete(defaults), settings)

    def _complete(self, defaults: _groups.Group) -> _groups.Group:
        """A subclass adds its own options here."""
        return defaults

    def _fixed_options(self, group: _groups.Group) -> _groups.Group:
        return {"amsgrad": False}

    def _check_saved_rule(self, saved: Mapping[str, Any], index: int) -> None:
        super()._check_saved_rule(saved, index)
        if saved.keys() & {"bias_correction", "step", "grad_averaging", "max_coeff"} == {
            "bias_correction",
            "step",
        }:
            evidence = f"the checkpoint's group {index} has a 'step' and no key of LAMB's"
            raise _foreign_checkpoints.refusal(type(self), evidence, "a peer's FusedAdam")

    def trust_ratios(self) -> dict[Tensor, Tensor]:
        """norm(p) / norm(u) of each parameter in the last step, as 0-d tensors; 1 if skipped."""
        outcome = self._original._outcome
        if outcome is None or outcome.ratios is None:
            return {}
        params, ratios = outcome.ratios
        return dict(zip(params, ratios.unbind(), strict=True))
