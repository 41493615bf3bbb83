"""Foreseeing the steps after which a Trainer logs."""

import math
from typing import Any


class LoggingSteps:
    def __init__(self) -> None:
        self._epoch: float | None = None
        self._stride = 0.0  # the largest share of an epoch that one step has taken

    def includes_next(self, args: Any, state: Any, control: Any) -> bool:
        """To be called once before each step."""
        step, epoch = state.global_step + 1, state.epoch or 0.0
        if self._epoch is not None:
            self._stride = max(self._stride, epoch - self._epoch)
        self._epoch = epoch
        if control.should_log or (step == 1 and args.logging_first_step):
            return True
        if args.logging_strategy == "epoch":
            ends_epoch = epoch + self._stride > math.floor(epoch) + 1 - 1e-9
            return bool(ends_epoch or not self._stride or step >= state.max_steps)
        return bool(args.logging_strategy == "steps" and step % state.logging_steps == 0)
