"""Lion."""

import torch
from torch import Tensor

from . import _C, _groups, _precision
from ._optimizer import Betas, FusedOptimizer, Params
from ._settings import NormGroup, Settings


class FusedLion(FusedOptimizer):
    """Lion (Chen et al., 2023), on CUDA and CPU parameters. With gradient g::

        p -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = FusedLion([weight], lr=0.25)
    >>> weight.grad = torch.tensor([3.0, -0.1])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 1.2500])

    The keywords from `maximize` on are FusedAdam's.
    """

    _schema = _C.LION

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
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
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "weight_decay": weight_decay,
            **_precision.options(master_weights, stochastic_rounding, seed, state_dtype),
            **self._unless_default(maximize=maximize, differentiable=differentiable),
        }
        settings = Settings(
            max_grad_norm, skip_nonfinite, fuse_grad_scaler, num_threads, norm_group
        )
        super().__init__(params, defaults, settings)

    def _needs_count(self, group: _groups.Group) -> bool:
        return False

    def _fixed_options(self, group: _groups.Group) -> _groups.Group:
        return {"decoupled_weight_decay": True}
