"""Whether a trainer's clipping may wait for the optimizer's step."""

import inspect

from .._optimizers.base import FusedOptimizer
from .._runtime import step_hooks


def step_is_observed(optimizer: FusedOptimizer) -> bool:
    """Whether a hook or a subclass could see, or change, gradients that are not yet clipped."""
    step = inspect.unwrap(type(optimizer).step)
    return step_hooks.has_hooks(optimizer) or not step.__module__.startswith("fused_optim.")
