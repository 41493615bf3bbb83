"""Adam and AdamW, with their state beside the parameters or in host memory."""

import dataclasses
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options import offload
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, Betas, CommonOptions, Params
from .._options.groups import Group, check_betas_alike, decay_mode
from .._options.offload import Offload, StateDir
from .._options.rule_spec import RuleSpec
from .._options.signatures import keywords_of, spelling_out, with_defaults, without
from .base import FusedOptimizer

_OWN = ("lr", "betas", "eps", "weight_decay", "amsgrad", "decoupled_weight_decay")


class _AdamSpec(RuleSpec):
    def check_group(self, group: Group, index: int) -> None:
        if group.get("cautious_weight_decay") and not group["decoupled_weight_decay"]:
            raise ValueError(
                f"group {index} has cautious_weight_decay, which needs decoupled_weight_decay=True"
            )


_ADAM = _AdamSpec(
    _C.ADAM,
    (*_OWN, "maximize", "foreach", "fused", "capturable", "differentiable"),
    saved_if_not={"bias_correction": True, "cautious_weight_decay": False},
    spellings={"cautious_wd": "cautious_weight_decay"},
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
        params: the tensors to update, or dicts that define groups of them.
        lr: the learning rate, as a number or a tensor of one element.
        betas: the decays of the gradients' running mean, and of the mean of their squares.
        eps: added to the root of that second mean, so that nothing is divided by zero.
        weight_decay: how strongly the weights are pulled towards zero.
        amsgrad: divide by the largest mean of squares so far, instead of the current one.
        decoupled_weight_decay: if False, add weight_decay * p to the gradient, as torch.optim.Adam
            does, instead of shrinking the weights directly.
        adamw_mode, adam_w_mode: another name for `decoupled_weight_decay`.
        bias_correction: if False, leave out the divisions by 1 - beta**t.
        cautious_weight_decay: decay only the weights that the update moves towards zero too.
        maximize: move up the gradient instead of down.
        master_weights: keep float32 precision for 16-bit parameters, so that no small update is
            lost. This is on unless `stochastic_rounding` is. False rounds as torch does.
        stochastic_rounding: round bfloat16 parameters without bias, instead of keeping masters.
        seed: the seed of all stochastic rounding. torch's own seed has no effect on that rounding.
        state_dtype: torch.float32, bfloat16, int8 or int4, or a name such as "bf16".
        ema_decay: keep a float32 average of the weights, which each update moves to
            ema_decay * average + (1 - ema_decay) * weights. See `ema_weights`.
        ema_warmup: at the t-th averaged update, let the decay be (1 + t) / (10 + t) at most, so
            that the average soon forgets the initial weights.
        max_grad_norm: clip the gradients to this global L2 norm, inside the step. None or 0 turns
            clipping off, and inf only measures `grad_norm`.
        norm_group: a process group, or "world", whose ranks hold different gradients. The norm
            and the check for overflow then span those ranks. DTensors and
            ZeroRedundancyOptimizer need none. A group with replicated=True counts only once.
        skip_nonfinite: skip a step in which any gradient is inf or NaN.
        skip_spikes: skip such a step too, and from the 65th on any whose gradient norm is more
            than this many standard deviations above the mean of the last 128 finite norms.
        statistics: measure each tensor's gradient, update and weights. See `statistics`.
        fuse_grad_scaler: let the kernel unscale and skip for torch.amp.GradScaler. By default this
            is on only when some parameter is float16, or with `norm_group`, `skip_nonfinite`,
            `skip_spikes` or `statistics`. It is off otherwise because Lightning refuses
            `gradient_clip_val` for an optimizer that unscales its own gradients.
        num_threads: the threads that update host memory. By default they are as many as torch
            has or, under a launcher that has set one thread, this rank's share of the cores.
        offload: "state" keeps the state and the masters in host memory, and "gradients" keeps the
            gradients there too. "auto" keeps there only the state for which the GPU has no room.
            An Offload, or a mapping of its fields, gives finer control.
        foreach, fused, capturable: kept in the groups as in torch.optim, and has no effect.
        differentiable: must be False.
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
        cautious_weight_decay: bool = False,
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
            cautious_weight_decay=cautious_weight_decay,
        )


@arguments_as_in(FusedAdam)
class FusedAdamW(FusedAdam, spec=_ADAMW):
    """FusedAdam with torch.optim.AdamW's default, weight_decay=1e-2."""

    __init__ = with_defaults(FusedAdam.__init__, weight_decay=1e-2)


@arguments_as_in(FusedAdam)
class HybridAdam(FusedAdam):
    """FusedAdam with `offload`, which keeps on each GPU as much state as a budget allows.

    It takes FusedAdam's arguments and three more.

    Args:
        offload_compute: "cpu", "gpu" or "auto": which device updates the state that is on the host.
        state_dir: a directory in which to keep host state, as memory-mapped files.
        gpu_state_bytes: how much state each GPU may keep. None is no limit.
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


@arguments_as_in(HybridAdam)
class CPUAdam(HybridAdam):
    """FusedAdam with offload="state": all its state is in host memory.

    It takes HybridAdam's arguments, except for `gpu_state_bytes`.
    """

    __init__ = without(HybridAdam.__init__, gpu_state_bytes=0)


@arguments_as_in(HybridAdam)
class CPUAdamW(CPUAdam, spec=_ADAMW):
    """CPUAdam with torch.optim.AdamW's default, weight_decay=1e-2."""

    __init__ = with_defaults(CPUAdam.__init__, weight_decay=1e-2)
