"""Adagrad."""

import torch
from torch import Tensor

from . import _C, _groups, _precision
from ._optimizer import FusedOptimizer, Params
from ._settings import NormGroup, Settings


class FusedAdagrad(FusedOptimizer):
    """torch.optim.Adagrad for dense gradients, on CUDA and CPU parameters. At step t::

        g += weight_decay * p
        s += g**2
        p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    s starts at `initial_accumulator_value`, and is kept as "sum".

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = FusedAdagrad([weight], lr=0.5, initial_accumulator_value=9.0)
    >>> weight.grad = torch.tensor([4.0, 0.0])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.6000, 1.0000])

    The keywords from `maximize` on are FusedAdam's.
    """

    _schema = _C.ADAGRAD

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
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
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
            **_precision.options(master_weights, stochastic_rounding, seed, state_dtype),
        }
        settings = Settings(
            max_grad_norm, skip_nonfinite, fuse_grad_scaler, num_threads, norm_group
        )
        super().__init__(params, defaults, settings)

    def _initial_values(self, group: _groups.Group) -> dict[str, float]:
        key = "initial_accumulator_value"
        return {"sum": float(group.get(key, self.defaults[key]))}

    def _fixed_options(self, group: _groups.Group) -> _groups.Group:
        return {"decoupled_weight_decay": False}
