"""colossalai.nn.optimizer, colossalai.utils.multi_tensor_applier, and the builders of its kernels.

Each class also takes the keywords of the class that it extends.
"""

import tempfile
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import required

import fused_optim

from .._optimizers.base import evaluate, update
from .._options.argument_docs import arguments_as_in
from .._options.common import Betas, Params
from .._options.offload import StateDir
from . import _ops
from ._arguments import OF_CLASSES, OF_OPS, OF_STEPS
from ._group_counts import GroupCounts
from ._mixins import PLAIN, ZeroGrad, divided_by, refuse
from ._ops import multi_tensor_applier
from .apex import FusedLAMB

__all__ = [
    "CPUAdam",
    "CPUAdamBuilder",
    "CPUAdamLoader",
    "CPUAdamOptimizer",
    "FusedAdam",
    "FusedLAMB",
    "FusedOptimBuilder",
    "FusedOptimizerLoader",
    "FusedSGD",
    "HybridAdam",
    "multi_tensor_applier",
]


@arguments_as_in(OF_CLASSES)
class FusedAdam(ZeroGrad, fused_optim.FusedAdam, counts=GroupCounts):
    """ColossalAI's FusedAdam."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adamw_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **options: Any,
    ) -> None:
        self.set_grad_none = set_grad_none
        options = {**PLAIN, **options, "bias_correction": bias_correction, "adamw_mode": adamw_mode}
        fused_optim.FusedAdam.__init__(
            self, params, lr, betas, eps, weight_decay, amsgrad, **options
        )

    @arguments_as_in(OF_STEPS)
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], float] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        div_scale: float = -1,
    ) -> float | None:
        """Takes a step."""
        refuse(grads=grads, output_params=output_params, scale=scale, grad_norms=grad_norms)
        loss = evaluate(closure)
        update(self, divided_by(div_scale))
        return loss


@arguments_as_in(fused_optim.FusedSGD, OF_CLASSES)
class FusedSGD(fused_optim.FusedSGD):
    """ColossalAI's FusedSGD."""

    def __init__(
        self,
        params: Params,
        lr: float = required,  # type: ignore[assignment]
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        **options: Any,
    ) -> None:
        options = {**PLAIN, **options, "wd_after_momentum": wd_after_momentum}
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, **options)


@arguments_as_in(OF_CLASSES)
class CPUAdam(fused_optim.CPUAdam):
    """ColossalAI's CPUAdam. As there, state stays on its parameter's device.

    Args:
        nvme_offload_fraction: if above 0, all host state is in memory-mapped files, and the
            operating system chooses how much of it stays in memory.
        nvme_offload_dir: the directory for those files; by default the temporary directory.
    """

    num_fp32_shards_per_param = 4

    def __init__(
        self,
        model_params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        adamw_mode: bool = True,
        nvme_offload_fraction: float = 0.0,
        nvme_offload_dir: StateDir = None,
        **options: Any,
    ) -> None:
        if not 0 <= nvme_offload_fraction <= 1:
            raise ValueError(f"nvme_offload_fraction must be from 0 to 1: {nvme_offload_fraction}")
        options = {**PLAIN, **options, "bias_correction": bias_correction, "adamw_mode": adamw_mode}
        if nvme_offload_fraction > 0:
            options["state_dir"] = nvme_offload_dir or tempfile.gettempdir()
        fused_optim.HybridAdam.__init__(self, model_params, lr, betas, eps, weight_decay, **options)

    @arguments_as_in(OF_STEPS)
    def step(  # type: ignore[override]
        self, closure: Callable[[], float] | None = None, div_scale: float = -1
    ) -> float | None:
        """Takes a step."""
        loss = evaluate(closure)
        update(self, divided_by(div_scale))
        return loss


@arguments_as_in(CPUAdam)
class HybridAdam(CPUAdam):
    """CPUAdam, which takes parameters on either device already."""


@arguments_as_in(OF_OPS)
class CPUAdamOptimizer:
    """ColossalAI's CPU kernel. It keeps only `adamw_mode`, since each step is given the rest."""

    def __init__(
        self,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        adamw_mode: bool,
    ) -> None:
        self._mode = int(adamw_mode)

    @arguments_as_in(OF_OPS)
    def step(
        self,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        loss_scale: float,
    ) -> None:
        """Updates one tensor and its moments in place.

        Args:
            param: the weights.
            grad: their gradient.
            exp_avg: the gradient's running mean.
            exp_avg_sq: the mean of its squares.
            loss_scale: the gradient is divided by this number, if it is positive.
        """
        lists = [[grad], [param], [exp_avg], [exp_avg_sq]]
        options = (lr, beta1, beta2, eps, step, self._mode, bias_correction, weight_decay)
        _ops.multi_tensor_adam(0, None, lists, *options, loss_scale)


class FusedOptimBuilder:
    """Stands in for the builder of ColossalAI's CUDA kernels, and compiles nothing."""

    def load(self, verbose: bool | None = None) -> types.ModuleType:
        """A module with multi_tensor_adam, _sgd, _lamb, _l2norm and _scale.

        Args:
            verbose: accepted, and has no effect.
        """
        return _ops


class CPUAdamBuilder:
    """Stands in for the builder of ColossalAI's CPU kernel, and compiles nothing."""

    def load(self, verbose: bool | None = None) -> types.SimpleNamespace:
        """A namespace with CPUAdamOptimizer.

        Args:
            verbose: accepted, and has no effect.
        """
        return types.SimpleNamespace(CPUAdamOptimizer=CPUAdamOptimizer)


class FusedOptimizerLoader:
    """What later releases of ColossalAI call FusedOptimBuilder."""

    def load(self, ext_name: str | None = None) -> types.ModuleType:
        """A module with multi_tensor_adam, _sgd, _lamb, _l2norm and _scale.

        Args:
            ext_name: accepted, and has no effect.
        """
        return FusedOptimBuilder().load()


class CPUAdamLoader:
    """What later releases of ColossalAI call CPUAdamBuilder."""

    def load(self, ext_name: str | None = None) -> types.SimpleNamespace:
        """A namespace with CPUAdamOptimizer.

        Args:
            ext_name: accepted, and has no effect.
        """
        return CPUAdamBuilder().load()
