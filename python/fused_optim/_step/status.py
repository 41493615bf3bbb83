"""How far an optimizer's steps have got, and what the last one reported."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .._runtime import cuda_graphs


class Outcome(NamedTuple):
    skipped: Tensor
    grad_norm: Tensor | None = None
    # If the rule has trust ratios: the parameters that had gradients, and the ratio of each.
    ratios: tuple[list[Tensor], Tensor] | None = None


class StepStatus:
    def __init__(self, unfinished: str | None = None) -> None:
        self._unfinished = unfinished
        self._is_in_backward = False
        self._outcome: Outcome | None = None
        # Outcomes that a capture made or replaced, where a later step could not safely free them.
        self._kept_for_graphs: list[Outcome | None] = []

    @property
    def unfinished(self) -> str | None:
        """Why the last step or load reached only some parameters; None if it reached all."""
        return self._unfinished

    @property
    def outcome(self) -> Outcome | None:
        return self._outcome

    def begin_step(self) -> None:
        """Raises once after an unfinished step or load."""
        self.refuse_in_backward("step_in_backward takes the step itself: take no other inside it")
        if reason := self._unfinished:
            self._unfinished = None
            raise RuntimeError(
                f"The optimizer is not whole: {reason}. Load a checkpoint, or step again to go on "
                "from here"
            )

    def refuse_in_backward(self, message: str) -> None:
        if self._is_in_backward:
            raise RuntimeError(message)

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        try:
            self._is_in_backward = True
            yield
        finally:
            self._is_in_backward = False

    def report(self, outcome: Outcome) -> None:
        if cuda_graphs.allocates_on_replay():
            self._kept_for_graphs += (self._outcome, outcome)
        self._outcome = outcome

    def mark_unfinished(self, reason: str) -> None:
        self._unfinished = reason

    def mark_whole(self) -> None:
        self._unfinished = None
