"""Adam and AdamW, with their state beside the parameters or in host memory."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from . import _C, _groups, _precision
from ._optimizer import Betas, FusedOptimizer, Params
from ._placement import Placement, StateDir
from ._settings import NormGroup, Settings
from ._signatures import with_defaults, without


class FusedAdam(FusedOptimizer):
    """Adam, on CUDA and CPU parameters. At a parameter's step t, with gradient g::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= lr * (m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p)

    Unlike in torch.optim.Adam, weight decay is decoupled by default.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = FusedAdam([weight], lr=0.25)
    >>> weight.grad = torch.tensor([3.0, -0.1])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 1.2500])

    Args:
        amsgrad: divide by the largest v so far.
        decoupled_weight_decay: if False, add weight_decay * p to g instead, as torch.optim.Adam
            does. `adamw_mode` and `adam_w_mode` are other names for it.
        bias_correction: if False, leave out the divisions by 1 - beta**t.
        maximize: negate g.
        master_weights: let 16-bit parameters follow an exact float32 trajectory. None is off, with
            a warning for bfloat16 parameters.
        stochastic_rounding: round bfloat16 parameters without bias, in place of a master.
        seed: of all stochastic rounding, which torch's own seed does not touch.
        state_dtype: torch.float32, torch.bfloat16 or torch.int8, or a name such as "bf16".
        max_grad_norm: clip the gradients, in the step, to this global L2 norm. None or 0 is off;
            inf only measures `grad_norm`.
        norm_group: a process group, or "world", whose ranks hold different gradients. The norm
            and overflow then span them. DTensors use their mesh without it.
        skip_nonfinite: let a step with an inf or NaN gradient change nothing.
        fuse_grad_scaler: take torch.amp.GradScaler's scale and overflow flag in the kernel. None
            does so only if a parameter is float16.
        num_threads: for CPU parameters. None follows torch or, under a launcher that has set one
            thread, takes this rank's share of the cores.
        foreach, fused, capturable: accepted as torch.optim's are, and change nothing.
    """

    _schema = _C.ADAM
    _unsaved_defaults = MappingProxyType({"bias_correction": True})

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = True,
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
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled,
            "foreach": foreach,
            "fused": fused,
            "capturable": capturable,
            "differentiable": differentiable,
            **_precision.options(master_weights, stochastic_rounding, seed, state_dtype),
            **self._unless_default(bias_correction=bias_correction),
        }
        settings = Settings(
            max_grad_norm, skip_nonfinite, fuse_grad_scaler, num_threads, norm_group
        )
        super().__init__(params, defaults, settings)


class FusedAdamW(FusedAdam):
    """FusedAdam with torch.optim.AdamW's default, weight_decay=1e-2."""

    _kept_on_load = ("decoupled_weight_decay",)
    __init__ = with_defaults(FusedAdam.__init__, weight_decay=1e-2)


class HybridAdam(FusedAdam):
    """FusedAdam, with as much state on each GPU as a budget allows and the rest in host memory.

    It gives the bits of FusedAdam. master_weights=None means on, unless stochastic_rounding is.

    Args:
        offload_compute: who updates host state of CUDA parameters. "cpu" brings gradients and
            weights to it; "gpu" brings it, pinned, to them; "auto" picks by the state's bytes
            and this rank's cores.
        state_dir: a directory in which to keep host state, as memory-mapped files.
        gpu_state_bytes: the budget of each GPU, given out in the parameters' order. None is
            no limit.

    The other arguments are FusedAdam's.
    """

    _master_by_default = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = True,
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
        adamw_mode: bool | None = None,
        adam_w_mode: bool | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        offload_compute: str = "auto",
        state_dir: StateDir = None,
        gpu_state_bytes: float | None = None,
    ) -> None:
        self._placement = Placement(offload_compute, state_dir, gpu_state_bytes)
        self._placement.check_directory()
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
            bias_correction=bias_correction,
            maximize=maximize,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
            seed=seed,
            state_dtype=state_dtype,
            max_grad_norm=max_grad_norm,
            norm_group=norm_group,
            skip_nonfinite=skip_nonfinite,
            fuse_grad_scaler=fuse_grad_scaler,
            num_threads=num_threads,
            adamw_mode=adamw_mode,
            adam_w_mode=adam_w_mode,
            foreach=foreach,
            fused=fused,
            capturable=capturable,
            differentiable=differentiable,
        )


class CPUAdam(HybridAdam):
    """FusedAdam with all its state in host memory, wherever the parameters are.

    It takes HybridAdam's arguments, but for `gpu_state_bytes`.
    """

    __init__ = without(HybridAdam.__init__, gpu_state_bytes=0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._placement = self._placement or Placement("auto", None, 0)  # older pickles have none


class CPUAdamW(CPUAdam):
    """CPUAdam with torch.optim.AdamW's default, weight_decay=1e-2."""

    _kept_on_load = ("decoupled_weight_decay",)
    __init__ = with_defaults(CPUAdam.__init__, weight_decay=1e-2)
