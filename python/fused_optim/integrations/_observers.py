"""Whether a trainer's clipping may wait for the optimizer's step."""

from .._optimizers.base import FusedOptimizer
from .._runtime import step_hooks
from .._runtime.overrides import definer_of


def step_is_observed(optimizer: FusedOptimizer) -> bool:
    """Whether a hook, a subclass or a patch could see gradients that are not yet clipped."""
    is_ours = definer_of(optimizer, "step").startswith("fused_optim.")
    return step_hooks.has_hooks(optimizer) or not is_ours
