"""How far an optimizer's steps have got, and what the last one reported."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from .. import _C
from .._runtime import cuda_graphs
from .._tensors.results import Columns


class Outcome(NamedTuple):
    skipped: Tensor
    grad_norm: Tensor | None = None
    ratios: Sequence[Columns] = ()  # if the rule has trust ratios
    squares: Sequence[Columns] | None = None  # if the step has collected statistics
    verdict: Tensor | None = None  # if it has looked for a spike, or at unclipped gradients

    @property
    def overflowed(self) -> Tensor:
        """Whether it was skipped for a reason that a smaller loss scale could remove."""
        if self.verdict is None:
            return self.skipped
        return self.skipped & (self.verdict.to(self.skipped.device) != _C.SPIKE)


class StepStatus:
    def __init__(self, unfinished: str | None = None) -> None:
        self._unfinished = unfinished
        self._block: str | None = None  # the `with` block that is open, as messages name it
        self._outcome: Outcome | None = None
        # Outcomes that a capture made or replaced, where a later step could not safely free them.
        self._kept_for_graphs: list[Outcome | None] = []
        #: Whether a CUDA graph may hold the addresses of the state.
        self.is_captured = False
        #: Whether the last step was taken by step_in_backward.
        self.was_in_backward = False

    @property
    def unfinished(self) -> str | None:
        """Why the last step or load reached only some parameters; None if it reached all."""
        return self._unfinished

    @property
    def is_inside_block(self) -> bool:
        return self._block is not None

    @property
    def outcome(self) -> Outcome | None:
        return self._outcome

    def begin_step(self) -> None:
        """Raises once after an unfinished step or load."""
        self.refuse_inside_backward("take no other")
        self.refuse_inside_block("step")
        self.was_in_backward = False
        if reason := self._unfinished:
            self._unfinished = None
            raise RuntimeError(
                f"The optimizer is not whole: {reason}. Load a checkpoint, or step again to go on "
                "from here"
            )

    def refuse_inside_backward(self, rule: str) -> None:
        if self._block == "step_in_backward":
            raise RuntimeError(f"step_in_backward takes the step itself: {rule} inside it")

    def refuse_inside_block(self, caller: str) -> None:
        if self._block:
            raise RuntimeError(f"{caller} cannot be called inside {self._block}")

    def in_backward(self) -> contextlib.AbstractContextManager[None]:
        self._outcome = self._outcome and self._outcome._replace(ratios=(), squares=None)
        self.was_in_backward = True
        return self._inside("step_in_backward")

    def lending_averages(self) -> contextlib.AbstractContextManager[None]:
        return self._inside("ema_weights, where the model holds the averaged weights")

    @contextlib.contextmanager
    def _inside(self, block: str) -> Iterator[None]:
        try:
            self._block = block
            yield
        finally:
            self._block = None

    def report(self, outcome: Outcome) -> None:
        if cuda_graphs.is_running():
            self.is_captured = True
            if cuda_graphs.has_async_allocator():
                self._kept_for_graphs += (self._outcome, outcome)
        if self._block and (earlier := self._outcome):  # of other buckets of a step in backward
            squares = outcome.squares and [*(earlier.squares or ()), *outcome.squares]
            outcome = outcome._replace(ratios=[*earlier.ratios, *outcome.ratios], squares=squares)
        self._outcome = outcome

    def mark_unfinished(self, reason: str) -> None:
        self._unfinished = reason

    def mark_whole(self) -> None:
        self._unfinished = None
