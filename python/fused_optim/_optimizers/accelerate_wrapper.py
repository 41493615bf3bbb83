"""Telling accelerate's wrapper of an optimizer what a step did.

That wrapper forwards no attribute of ours, and takes any step that was called for one that was
taken. Its schedulers, and those of the Hugging Face Trainer, would advance on a skipped step.
"""

import sys

import torch

from .._runtime import callers, cuda_graphs
from .._step.status import Outcome


def report(optimizer: torch.optim.Optimizer, outcome: Outcome, may_skip: bool) -> bool:
    """Does nothing, and returns False, unless such a wrapper is calling the optimizer's step."""
    cls = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    wrapper = cls and callers.instance_of(cls, "step")
    if wrapper is None or wrapper.optimizer is not optimizer:
        return False
    told = vars(wrapper)
    told.update(grad_norm=outcome.grad_norm, step_skipped=outcome.skipped)
    was_skipped = may_skip and not cuda_graphs.is_running() and bool(outcome.skipped)
    # With a GradScaler, the wrapper goes on to compute the first of these from the second.
    told.update(_is_overflow=was_skipped, _accelerate_step_called=not was_skipped)
    return True
