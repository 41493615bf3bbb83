"""Showing a framework the weights that it should evaluate and keep."""

import contextlib

from .._optimizers.base import FusedOptimizer, core_of
from .._optimizers.published import ScheduleFree


def set_mode(optimizer: FusedOptimizer | None, trains: bool) -> None:
    """Of a schedule-free optimizer. Inside ema_weights, the model has the user's choice already."""
    if isinstance(optimizer, ScheduleFree) and not core_of(optimizer).status.is_inside_block:
        (optimizer.train if trains else optimizer.eval)()


def has_averages(optimizer: FusedOptimizer) -> bool:
    return any(group.get("ema_decay") is not None for group in optimizer.param_groups)


def averages_of(optimizer: FusedOptimizer) -> contextlib.AbstractContextManager[None]:
    """ema_weights, unless that block is open already."""
    is_open = core_of(optimizer).status.is_inside_block
    return contextlib.nullcontext() if is_open else optimizer.ema_weights()
