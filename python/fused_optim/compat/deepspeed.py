"""deepspeed.ops.adam, lamb, lion and adagrad.

Each class also takes the keywords of the class that it extends.
"""

import dataclasses
from typing import Any

import torch

import fused_optim

from .. import _C
from .._optimizers import lion
from .._optimizers.base import FusedOptimizer
from .._options.argument_docs import arguments_as_in
from .._options.common import Betas, Params
from .._options.rule_spec import RuleSpec
from .._state.counts import SavedGroups, StepCounts
from ._arguments import OF_CLASSES
from ._deepspeed_lamb import FusedLamb
from ._mixins import PLAIN, OldArguments, ZeroGrad

__all__ = [
    "DeepSpeedCPUAdagrad",
    "DeepSpeedCPUAdam",
    "DeepSpeedCPULion",
    "FusedAdam",
    "FusedLamb",
    "FusedLion",
]

_ON_HOST = {**PLAIN, "offload": "state"}


@arguments_as_in(OF_CLASSES)
class FusedAdam(OldArguments, ZeroGrad, fused_optim.FusedAdam):
    """DeepSpeed's FusedAdam."""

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


class _StatePrecision(FusedOptimizer):
    """With fp32_optimizer_states=False, a group of bfloat16 parameters has bfloat16 state."""

    fp32_optimizer_states: bool

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "fp32_optimizer_states": self.fp32_optimizer_states}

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


@arguments_as_in(OF_CLASSES)
class DeepSpeedCPUAdam(_StatePrecision, fused_optim.CPUAdam):
    """DeepSpeed's Adam with its state in host memory."""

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
        fused_optim.CPUAdam.__init__(
            self, model_params, lr, betas, eps, weight_decay, amsgrad, **options
        )

    def step_subgroup(self, *args: Any, **kwargs: Any) -> None:
        """Is not supported, and raises.

        Args:
            *args: ignored.
            **kwargs: ignored.
        """
        raise NotImplementedError("step_subgroup and rollback_subgroup are not supported")

    rollback_subgroup = step_subgroup


@arguments_as_in(fused_optim.FusedLion, OF_CLASSES)
class FusedLion(OldArguments, ZeroGrad, fused_optim.FusedLion):
    """DeepSpeed's FusedLion."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        **options: Any,
    ) -> None:
        self.set_grad_none = set_grad_none
        options = {**PLAIN, **options}
        fused_optim.FusedLion.__init__(self, params, lr, betas, weight_decay, **options)


class _CpuLionCounts(StepCounts):
    def import_saved(self, groups: SavedGroups) -> None:
        """DeepSpeed also saves a second buffer, which it never writes."""
        for entry in (entry for _, entries in groups for entry in entries):
            if torch.is_tensor(unused := entry.get("exp_avg_sq")) and not unused.any():
                del entry["exp_avg_sq"]


# DeepSpeed gives its groups this key when it loads them.
_CPU_LION = dataclasses.replace(lion.SPEC, proving_key="amsgrad")


@arguments_as_in(fused_optim.FusedLion, OF_CLASSES)
class DeepSpeedCPULion(
    _StatePrecision, fused_optim.FusedLion, spec=_CPU_LION, counts=_CpuLionCounts
):
    """DeepSpeed's Lion with its state in host memory."""

    def __init__(
        self,
        model_params: Params,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
        **options: Any,
    ) -> None:
        self.fp32_optimizer_states = fp32_optimizer_states
        options = {**_ON_HOST, **options}
        fused_optim.FusedLion.__init__(self, model_params, lr, betas, weight_decay, **options)


_CPU_ADAGRAD = RuleSpec(
    _C.DEEPSPEED_ADAGRAD,
    ("lr", "eps", "weight_decay", "amsgrad"),
    fixed={"amsgrad": False, "lr_decay": 0, "initial_accumulator_value": 0},
    uses_count=False,
)


@arguments_as_in(fused_optim.FusedAdagrad, OF_CLASSES)
class DeepSpeedCPUAdagrad(_StatePrecision, fused_optim.FusedAdagrad, spec=_CPU_ADAGRAD):
    """DeepSpeed's Adagrad with its state in host memory.

    Args:
        amsgrad: must be False.
    """

    def __init__(
        self,
        model_params: Params,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        **options: Any,
    ) -> None:
        self.fp32_optimizer_states = fp32_optimizer_states
        own = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        FusedOptimizer.__init__(self, model_params, {**_ON_HOST, **options}, **own)


FusedLamb.__module__ = __name__  # which pickles then name
