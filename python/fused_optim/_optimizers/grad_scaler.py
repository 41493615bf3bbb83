"""Loss scaling without a pass of its own over the gradients."""

from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from .._runtime.entry import never_compiled
from .._runtime.torch_internals import record_overflow
from .._step.request import Scaling
from .base import FusedOptimizer, overflowed, scaled_by


class GradScaler(torch.amp.GradScaler):
    """torch.amp.GradScaler, with the same arguments and state dict.

    An optimizer of this package finds overflow while it takes the gradients' norm, unscales in
    its update, and skips on the device, so `.grad` stays scaled and nothing waits for the GPU.
    Any other optimizer is stepped as torch does it.

    Args:
        device: "cuda" or "cpu".
        init_scale: the first factor by which losses are multiplied.
        growth_factor: multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: multiplies the scale after an overflow.
        growth_interval: how many steps without an overflow make the scale grow.
        enabled: if False, nothing is scaled and `step` only calls the optimizer.
    """

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Unscales the gradients and takes a step, unless a gradient has overflowed.

        Args:
            optimizer: any optimizer whose gradients come from a loss that this scaler has scaled.
            *args: passed on to the optimizer's `step`.
            **kwargs: passed on to the optimizer's `step`.
        """
        if not (self._enabled and isinstance(optimizer, FusedOptimizer)):
            return super().step(optimizer, *args, **kwargs)
        return self._step_fused(optimizer, *args, **kwargs)

    @never_compiled
    def _step_fused(self, optimizer: FusedOptimizer, *args: Any, **kwargs: Any) -> float | None:
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        scale, _ = self._check_scale_growth_tracker("step")
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")

        if record["stage"] is OptState.UNSCALED:
            flags = record["found_inf_per_device"].values()
            scaling = Scaling(overflow=sum(flag.to(scale.device) for flag in flags))
        else:
            scaling = Scaling(loss_scale=scale, find_overflow=True)
        with scaled_by(optimizer, scaling):
            loss: float | None = optimizer.step(*args, **kwargs)
        record["stage"] = OptState.STEPPED
        record_overflow(self, optimizer, overflowed(optimizer))
        return loss
