"""Adam and AdamW, with their state beside the parameters or in host memory."""

import dataclasses
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options import offload
from .._options.common import KEYWORDS, Betas, CommonOptions, Params
from .._options.groups import check_betas_alike, decay_mode
from .._options.offload import Offload, StateDir
from .._options.rule_spec import RuleSpec
from .._options.signatures import keywords_of, spelling_out, with_defaults, without
from .base import FusedOptimizer

_OWN = ("lr", "betas", "eps", "weight_decay", "amsgrad", "decoupled_weight_decay")
_ADAM = RuleSpec(
    _C.ADAM,
    (*_OWN, "maximize", "foreach", "fused", "capturable", "differentiable"),
    saved_if_not={"bias_correction": True},
)
_ADAMW = dataclasses.replace(_ADAM, kept_on_load=("decoupled_weight_decay",))


class FusedAdam(FusedOptimizer, spec=_ADAM):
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
        master_weights: let 16-bit parameters follow an exact float32 trajectory. None is on under
            `offload`, and otherwise off, with a warning for bfloat16 parameters.
        stochastic_rounding: round bfloat16 parameters without bias, in place of a master.
        seed: of all stochastic rounding, which torch's own seed does not touch.
        state_dtype: torch.float32, torch.bfloat16 or torch.int8, or a name such as "bf16".
        ema_decay: keep a float32 average of the weights, which each update moves to
            ema_decay * average + (1 - ema_decay) * weights. See `ema_weights`.
        max_grad_norm: clip the gradients, in the step, to this global L2 norm. None or 0 is off;
            inf only measures `grad_norm`.
        norm_group: a process group, or "world", whose ranks hold different gradients. The norm
            and overflow then span them. DTensors use their mesh without it.
        skip_nonfinite: let a step with an inf or NaN gradient change nothing.
        fuse_grad_scaler: take torch.amp.GradScaler's scale and overflow flag in the kernel. None
            does so only if a parameter is float16.
        num_threads: for CPU parameters. None follows torch or, under a launcher that has set one
            thread, takes this rank's share of the cores.
        offload: "state" keeps the state and the masters in host memory. An Offload, or a mapping
            of its fields, gives finer control.
        foreach, fused, capturable: accepted as torch.optim's are, and change nothing.
    """

    @spelling_out(KEYWORDS)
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
        adamw_mode: bool | None = None,
        adam_w_mode: bool | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        check_betas_alike(betas)
        super().__init__(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decay_mode(decoupled_weight_decay, adamw_mode, adam_w_mode),
            bias_correction=bias_correction,
        )


class FusedAdamW(FusedAdam, spec=_ADAMW):
    """FusedAdam with torch.optim.AdamW's default, weight_decay=1e-2."""

    __init__ = with_defaults(FusedAdam.__init__, weight_decay=1e-2)


class HybridAdam(FusedAdam):
    """FusedAdam with `offload`, which keeps on each GPU as much state as a budget allows.

    `offload_compute`, `state_dir` and `gpu_state_bytes` are the fields of Offload, but here the
    budget has no limit by default. The other arguments are FusedAdam's.
    """

    @spelling_out(keywords_of(FusedAdam.__init__), first=True)
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        offload_compute: str = "auto",
        state_dir: StateDir = None,
        gpu_state_bytes: float | None = None,
        **options: Any,
    ) -> None:
        preset = Offload(False, offload_compute, state_dir, gpu_state_bytes)
        given = offload.parse(options.pop("offload", None))
        if given and preset not in (given, Offload(), Offload(gpu_state_bytes=None)):
            raise ValueError(
                "give either offload or offload_compute, state_dir and gpu_state_bytes"
            )
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, offload=given or preset, **options
        )


class CPUAdam(HybridAdam):
    """FusedAdam with offload="state": all its state is in host memory.

    It takes HybridAdam's arguments, but for `gpu_state_bytes`.
    """

    __init__ = without(HybridAdam.__init__, gpu_state_bytes=0)


class CPUAdamW(CPUAdam, spec=_ADAMW):
    """CPUAdam with torch.optim.AdamW's default, weight_decay=1e-2."""

    __init__ = with_defaults(CPUAdam.__init__, weight_decay=1e-2)
