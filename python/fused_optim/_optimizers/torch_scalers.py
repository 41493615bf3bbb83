"""Keeping torch's GradScalers in agreement on all ranks.

Such a scaler looks only at its own rank's gradients, tells the optimizer what it found through an
attribute, and never asks what the step did. So the step must find the scaler that is calling it.
"""

from typing import Any

import torch

from .._runtime import callers
from .._sharding.ranks import add_over


def calling_scaler() -> torch.amp.GradScaler | None:
    """The scaler in whose `step` this thread is."""
    scaler: torch.amp.GradScaler | None = callers.instance_of(torch.amp.GradScaler, "step")
    return scaler


def is_sharded(scaler: object) -> bool:
    """Whether it is FSDP1's ShardedGradScaler, whose ranks have different gradients."""
    return hasattr(scaler, "process_group")


def overflow_of_all_ranks(scaler: Any, overflow: Any) -> torch.Tensor:
    """A sharded scaler adds up the flags itself only when it unscales the gradients itself."""
    return add_over(scaler.process_group, torch.as_tensor(overflow).float().reshape(1).clone())
