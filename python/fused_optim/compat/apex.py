"""apex.optimizers, apex.multi_tensor_apply, apex.contrib.clip_grad and amp_C.

Each class also takes the keywords of the class that it extends.
"""

from typing import Any

import torch
from torch.optim.optimizer import required

import fused_optim

from .. import _C, clip_grad_norm_
from .._optimizers.base import FusedOptimizer
from .._options.argument_docs import arguments_as_in
from .._options.common import Betas, Params
from .._options.rule_spec import RuleSpec
from . import _ops as amp_C
from ._arguments import OF_CLASSES
from ._group_counts import CapturableGroupCounts, GroupCounts
from ._mixins import PLAIN, OldArguments, ZeroGrad
from ._ops import (
    MultiTensorApply,
    multi_tensor_adam,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_lamb,
    multi_tensor_scale,
    multi_tensor_sgd,
)

__all__ = [
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedSGD",
    "MultiTensorApply",
    "amp_C",
    "clip_grad_norm_",
    "multi_tensor_adam",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_lamb",
    "multi_tensor_scale",
    "multi_tensor_sgd",
]


_ADAGRAD = RuleSpec(
    _C.APEX_ADAGRAD,
    ("lr", "eps", "weight_decay", "adagrad_w_mode"),
    fixed={"lr_decay": 0, "initial_accumulator_value": 0},
    kept_on_load=("adagrad_w_mode",),
    uses_count=False,
)


@arguments_as_in(fused_optim.FusedAdagrad, OF_CLASSES)
class FusedAdagrad(ZeroGrad, fused_optim.FusedAdagrad, spec=_ADAGRAD):
    """apex's FusedAdagrad.

    Args:
        adagrad_w_mode: decouple the weight decay from the gradient.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        **options: Any,
    ) -> None:
        self.set_grad_none = set_grad_none
        own = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "adagrad_w_mode": adagrad_w_mode}
        FusedOptimizer.__init__(self, params, {**PLAIN, **options}, **own)


@arguments_as_in(OF_CLASSES)
class FusedAdam(OldArguments, ZeroGrad, fused_optim.FusedAdam, counts=CapturableGroupCounts):
    """apex's FusedAdam.

    Args:
        capturable: keep each group's `lr` and `step` as tensors beside its parameters.
        master_weights: keep float32 precision for 16-bit parameters.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        **options: Any,
    ) -> None:
        self.set_grad_none = set_grad_none
        options = {"fuse_grad_scaler": bool(capturable), **options}
        options.update(bias_correction=bias_correction, master_weights=master_weights)
        options.update(decoupled_weight_decay=adam_w_mode, capturable=capturable)
        fused_optim.FusedAdam.__init__(
            self, params, lr, betas, eps, weight_decay, amsgrad, **options
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.defaults["capturable"] and param_group["params"]:
            device = param_group["params"][0].device
            param_group["lr"] = torch.as_tensor(param_group["lr"], dtype=torch.float32).to(device)


@arguments_as_in(OF_CLASSES, fused_optim.FusedLAMB)
class FusedLAMB(ZeroGrad, fused_optim.FusedLAMB, counts=GroupCounts):
    """apex's FusedLAMB, which ColossalAI has too.

    Args:
        amsgrad: must be False.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        **options: Any,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedLAMB does not support the AMSGrad variant")
        self.set_grad_none = set_grad_none
        options = {**PLAIN, **options}
        options.update(bias_correction=bias_correction, decoupled_weight_decay=adam_w_mode)
        options.update(grad_averaging=grad_averaging, use_nvlamb=use_nvlamb)
        options.update(max_grad_norm=max_grad_norm)
        fused_optim.FusedLAMB.__init__(self, params, lr, betas, eps, weight_decay, **options)


@arguments_as_in(fused_optim.FusedSGD, OF_CLASSES)
class FusedSGD(ZeroGrad, fused_optim.FusedSGD):
    """apex's FusedSGD.

    Args:
        materialize_master_grads: concerned only apex.amp, and has no effect.
    """

    def __init__(
        self,
        params: Params,
        lr: float = required,  # type: ignore[assignment]
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        **options: Any,
    ) -> None:
        self.set_grad_none = set_grad_none
        options = {**PLAIN, **options, "wd_after_momentum": wd_after_momentum}
        fused_optim.FusedSGD.__init__(
            self, params, lr, momentum, dampening, weight_decay, nesterov, **options
        )
