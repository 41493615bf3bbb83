"""Telling `offload="auto"` what a Trainer is about to ask of the GPU."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._offload.automatic import Automatic
from ..._offload.budget import Budget
from ..._optimizers.base import FusedOptimizer, core_of
from ..._options.tables import Tables
from ..._runtime.entry import entry_point


class Batches:
    """The largest batch so far, as the most elements that each of its tensors has had."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer = optimizer
        # By whether an earlier batch's gradients took up memory at the same time.
        self._largest: dict[bool, Counter[Any]] = {False: Counter(), True: Counter()}

    def announce(self, inputs: Any) -> None:
        items = inputs.items() if isinstance(inputs, Mapping) else ()
        sizes = Counter({key: value.numel() for key, value in items if torch.is_tensor(value)})
        if not (sizes := +sizes):
            return
        accumulates = any(param.grad is not None for param in Tables.of(self._optimizer).params())
        largest = self._largest[accumulates]
        growth = max(size / (largest[key] or size) for key, size in sizes.items())
        if torch.is_grad_enabled():  # an evaluation needs less for a batch of the same size
            largest |= sizes
            self._largest[False] |= sizes
        self._tell(lambda budget, held: budget.announce_batch(growth, held))

    def announce_predictions(self) -> None:
        self._tell(Budget.announce_predictions)

    @entry_point
    def _tell(self, news: Callable[[Budget, int], None]) -> None:
        core = core_of(self._optimizer)
        if isinstance(core.placement, Automatic):
            with torch.inference_mode(False):  # state that is made here must stay writable
                core.placement.announce(Tables.of(self._optimizer), core.move_state, news)
