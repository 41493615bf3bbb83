"""Statistics for a framework's logger: collected on its logging steps only, and given by layer."""

import collections
import itertools
import math
import weakref
from typing import Any

import torch
from torch.nn import Module, ModuleList, Sequential

from .._optimizers.base import FusedOptimizer, core_of
from .._options.tables import Tables
from .._step import unclipped
from .._step.statistics import KEYS, Statistics
from .._step.status import Outcome

# What torch.compile and activation checkpointing add to a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class Logbook:
    def __init__(self) -> None:
        self._paused: list[FusedOptimizer] = []
        # The optimizers whose step is to be logged, each with the outcome of the step before.
        self._logged: dict[FusedOptimizer, Outcome | None] = {}

    def before_step(self, optimizer: FusedOptimizer, model: Module, is_logged: bool) -> None:
        core = core_of(optimizer)
        core.model = weakref.ref(model)
        self._logged.pop(optimizer, None)
        if is_logged:
            self._logged[optimizer] = core.status.outcome
        elif optimizer.collects_statistics:
            optimizer.collects_statistics, core.has_paused_statistics = False, True
            self._paused.append(optimizer)

    @staticmethod
    def before_clipping(optimizer: FusedOptimizer, scaler: Any = None) -> None:
        """For a framework that may clip by itself. It is going to unscale with any `scaler`."""
        if optimizer.collects_statistics or core_of(optimizer).settings.looks_at_the_norm:
            first = next(Tables.of(optimizer).params())
            scale = scaler and scaler.scale(
                torch.ones((), dtype=torch.float32, device=first.device)
            )
            core = core_of(optimizer)
            core.unclipped = unclipped.measure(core, Tables.of(optimizer), scale)

    def after_steps(self) -> None:
        while self._paused:
            optimizer = self._paused.pop()
            optimizer.collects_statistics, core_of(optimizer).has_paused_statistics = True, False

    def take(self, model: Module) -> dict[str, float]:
        """What is to be logged of the steps since the last call. It waits for the GPU."""
        tables, skipped = [], []
        for optimizer, before in self._logged.items():
            core = core_of(optimizer)
            outcome = core.status.outcome
            if outcome and outcome is not before and outcome.squares is not None:
                tables.append(optimizer.statistics())
            if core.settings.statistics or core.settings.looks_at_the_norm:
                skipped.append(float(optimizer.skipped_steps))
        self._logged.clear()
        values = _by_layer(tables, model) if tables else {}
        return values | {"skipped_steps": max(skipped)} if skipped else values


def _by_layer(tables: list[Statistics], model: Module) -> dict[str, float]:
    blocks, norms = _blocks_of(model), collections.defaultdict(list)
    for table in tables:
        layers = [_layer_of(name, blocks) for name in table["name"]]
        for key in KEYS:
            for layer, norm in zip(layers, table[key].tolist(), strict=True):
                norms[f"{key}/{layer}"].append(norm)
    return {key: math.hypot(*each) for key, each in norms.items()}


def _blocks_of(model: Module) -> set[str]:
    """The names of the members of each ModuleList, and of each Sequential of one kind of module."""
    return {
        f"{name}.{index}".lstrip(".")
        for name, module in model.named_modules()
        if isinstance(module, ModuleList)
        or (isinstance(module, Sequential) and len(module) > 1 and len(set(map(type, module))) == 1)
        for index, _ in module.named_children()
    }


def _layer_of(name: str, blocks: set[str]) -> str:
    """The outermost block that has the parameter, or else the module that holds it."""
    owners = list(itertools.accumulate(name.split(".")[:-1], "{}.{}".format)) or [name]
    layer = next((each for each in owners if each in blocks), owners[-1])
    return ".".join(part for part in layer.split(".") if part not in _WRAPPERS) or layer
