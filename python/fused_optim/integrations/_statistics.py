"""Statistics for a framework's logger: collected on its logging steps only, and given by layer."""

import collections
import math
import weakref
from typing import Any

import torch
from torch.nn import Module

from .._optimizers.base import FusedOptimizer, core_of
from .._options.tables import Tables
from .._step import unclipped
from .._step.statistics import KEYS
from .._step.status import Outcome


class Logbook:
    def __init__(self) -> None:
        self._paused: list[FusedOptimizer] = []
        # The optimizers whose step is to be logged, each with the outcome of the step before.
        self._logged: dict[FusedOptimizer, Outcome | None] = {}

    def before_step(self, optimizer: FusedOptimizer, model: Module, is_logged: bool) -> None:
        core = core_of(optimizer)
        core.model, core.unclipped = weakref.ref(model), None
        self._logged.pop(optimizer, None)
        if is_logged:
            self._logged[optimizer] = core.status.outcome
        elif optimizer.collects_statistics:
            optimizer.collects_statistics = False
            self._paused.append(optimizer)

    @staticmethod
    def before_clipping(optimizer: FusedOptimizer, scaler: Any = None) -> None:
        """For a framework that may clip by itself. It is going to unscale with any `scaler`."""
        if optimizer.collects_statistics or optimizer.skip_spikes:
            first = next(Tables.of(optimizer).params())
            scale = scaler and scaler.scale(
                torch.ones((), dtype=torch.float32, device=first.device)
            )
            core = core_of(optimizer)
            core.unclipped = unclipped.measure(core, Tables.of(optimizer), scale)

    def after_steps(self) -> None:
        while self._paused:
            self._paused.pop().collects_statistics = True

    def take(self) -> dict[str, float]:
        """What is to be logged of the steps since the last call. It waits for the GPU."""
        values: dict[str, float] = {}
        for optimizer, before in self._logged.items():
            outcome = core_of(optimizer).status.outcome
            has_statistics = outcome and outcome is not before and outcome.squares is not None
            if has_statistics:
                values |= _by_layer(optimizer)
            if has_statistics or optimizer.skip_spikes:
                values["skipped_steps"] = values.get("skipped_steps", 0) + float(
                    optimizer.skipped_steps
                )
        self._logged.clear()
        return values


def _by_layer(optimizer: FusedOptimizer) -> dict[str, float]:
    table = optimizer.statistics()
    layers = list(map(_layer_of, table["name"]))
    norms = collections.defaultdict(list)
    for key in KEYS:
        for layer, norm in zip(layers, table[key].tolist(), strict=True):
            norms[f"{key}/{layer}"].append(norm)
    return {key: math.hypot(*each) for key, each in norms.items()}


def _layer_of(name: str) -> str:
    """The numbered block, as in "model.layers.3", or else the module that holds the parameter."""
    parts = [part for part in name.split(".") if not part.startswith("_")] or [name]
    ends = (at + 1 for at, part in enumerate(parts) if at > 0 and part.isdigit())
    return ".".join(parts[: next(ends, max(len(parts) - 1, 1))])
