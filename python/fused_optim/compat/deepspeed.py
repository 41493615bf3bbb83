"""deepspeed.ops.adam and deepspeed.ops.lamb.

Each class also takes the keywords of the class that it extends.
"""

from typing import Any

import torch

import fused_optim

from .._options.common import Betas, Params
from ._deepspeed_lamb import FusedLamb
from ._mixins import PLAIN, OldArguments, ZeroGrad

__all__ = ["DeepSpeedCPUAdam", "FusedAdam", "FusedLamb"]


class FusedAdam(OldArguments, ZeroGrad, fused_optim.FusedAdam):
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
        **options: Any,
    ) -> None:
        self.set_grad_none = set_grad_none
        options = {
            **PLAIN,
            **options,
            "bias_correction": bias_correction,
            "adamw_mode": adam_w_mode,
        }
        fused_optim.FusedAdam.__init__(
            self, params, lr, betas, eps, weight_decay, amsgrad, **options
        )


class DeepSpeedCPUAdam(fused_optim.CPUAdam):
    """With fp32_optimizer_states=False, a group of bfloat16 parameters has bfloat16 moments."""

    def __init__(
        self,
        model_params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        **options: Any,
    ) -> None:
        self.fp32_optimizer_states = fp32_optimizer_states
        options = {**PLAIN, **options, "bias_correction": bias_correction, "adamw_mode": adamw_mode}
        super().__init__(model_params, lr, betas, eps, weight_decay, amsgrad, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "fp32_optimizer_states": self.fp32_optimizer_states}

    def step_subgroup(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("step_subgroup and rollback_subgroup are not supported")

    rollback_subgroup = step_subgroup

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        dtypes = {param.dtype for param in param_group["params"]}
        if self.fp32_optimizer_states or not any(dtype.itemsize == 2 for dtype in dtypes):
            return
        if dtypes != {torch.bfloat16}:
            self.param_groups.pop()
            raise ValueError(
                "fp32_optimizer_states=False is supported only for groups that are all bfloat16, "
                "or have no 16-bit parameter"
            )
        param_group["state_dtype"] = torch.bfloat16


FusedLamb.__module__ = __name__  # which pickles then name
