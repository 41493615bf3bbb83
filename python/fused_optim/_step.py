"""One step: plan and check it, take the norm if one is needed, then update."""

import contextlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from . import _C, _groups, _interrupts, _results, _tensors, _threads
from ._resolver import Resolved, Resolver

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer


class Scaling(NamedTuple):
    """What a GradScaler asks of a step."""

    loss_scale: Tensor | float = 1.0
    overflow: Tensor | float = 0.0
    find_overflow: bool = False


class Outcome(NamedTuple):
    skipped: Tensor
    grad_norm: Tensor | None = None
    # If the rule measures: the parameters that had gradients, and a ratio for each.
    ratios: tuple[list[Tensor], Tensor] | None = None


class Selection(NamedTuple):
    """Some of an optimizer's parameters."""

    places: dict[int, list[int]]  # by the index of their group
    random_ids: Mapping[int, int]  # see Resolver


def take_step(optimizer: "FusedOptimizer", scaling: Scaling) -> None:
    step = Step(optimizer, scaling)
    with contextlib.nullcontext() if step.is_one_call else _interrupts.deferred():
        try:
            step.launch()
            if not step.is_one_call:
                step.offload()
                step.finish()
        except BaseException as error:
            is_after_the_call = step.is_one_call and not isinstance(error, Exception)
            if step.has_started() and not is_after_the_call:
                optimizer._unfinished = f"{type(error).__name__} stopped it midway"
            raise


class Step:
    """Planned and checked on construction, which changes nothing.

    Then come `launch`, `offload` and `finish`. Only `offload` may run on another thread.
    """

    def __init__(
        self, optimizer: "FusedOptimizer", scaling: Scaling, selection: Selection | None = None
    ) -> None:
        settings = optimizer._settings
        self._optimizer, self._scaling = optimizer, scaling
        self._skip_nonfinite = bool(settings.skip_nonfinite or scaling.find_overflow)
        self._takes_norm = bool(settings.max_grad_norm) or self._skip_nonfinite
        random_ids = selection.random_ids if selection else {}
        self._resolver = Resolver(optimizer, self._takes_norm or optimizer._measures, random_ids)
        self._plan = _plan(optimizer, self._resolver, selection)
        self._devices = _results.devices_of(self._plan)

        routes = self._plan.routes() if optimizer._placement else []
        self._is_offloaded = [route != _C.Route.RESIDENT for route in routes]
        self.offloads = any(self._is_offloaded)
        if self.offloads:
            _tensors.refuse_capture("an update whose state is on the host")
        #: Whether `launch` does it all, with no Python in between for Ctrl-C to land in.
        self.is_one_call = not (
            self.offloads or self._resolver.has_changes or self._plan.calls_back()
        )

    def has_started(self) -> bool:
        return self._plan.has_started()

    def launch(self) -> None:
        """Updates the parameters whose state is beside them."""
        optimizer, plan, devices = self._optimizer, self._plan, self._devices
        loss_scale, overflow, _ = self._scaling
        if not devices:
            grad_norm = torch.zeros((), dtype=torch.float32) if self._takes_norm else None
            optimizer._outcome = Outcome(torch.as_tensor(overflow) != 0, grad_norm)
            return

        first = _results.CPU if self.offloads and self._is_offloaded[0] else devices[0]
        norm: Tensor | float = 0.0
        grad_norm = None
        if self._takes_norm:
            norm = _results.total_norm(plan, devices, 2.0, torch.float64)
            grad_norm = torch.empty((), dtype=torch.float32, device=first)
        skipped = torch.empty((), dtype=torch.bool, device=first)
        ratios = [
            torch.empty(plan.count(part), dtype=torch.float32, device=device)
            for part, device in enumerate(devices if optimizer._measures else ())
        ]
        guard = (loss_scale, overflow, optimizer._settings.max_grad_norm or math.inf)
        make_ring = optimizer._placement.staging.ring if optimizer._placement else None
        plan.apply(norm, *guard, self._skip_nonfinite, grad_norm, skipped, ratios, make_ring)

        params = plan.params()
        torch.autograd.graph.increment_version(params)
        measured = (params, _results.in_callers_order(plan, ratios)) if ratios else None
        optimizer._outcome = Outcome(skipped, grad_norm, measured)

    def offload(self) -> None:
        """Takes the others through the pipeline."""
        self._plan.offload()

    def finish(self) -> None:
        self._plan.wait()
        self._resolver.commit()


def _plan(optimizer: "FusedOptimizer", resolver: Resolver, selection: Selection | None) -> _C.Step:
    groups = optimizer.param_groups
    if selection is not None:
        places = list(selection.places.items())
        groups = [
            {**groups[at], "params": [groups[at]["params"][index] for index in indices]}
            for at, indices in places
        ]

        def resolve_selected(group_index: int, index: int, names: tuple[str, ...]) -> Resolved:
            at, indices = places[group_index]
            return resolver(at, indices[index], names)

    plan = _C.Step(
        optimizer._schema,
        groups,
        optimizer.defaults,
        optimizer.state,
        optimizer._master_by_default,
        optimizer._placement.homes if optimizer._placement else None,
        resolver if selection is None else resolve_selected,
        _threads.thread_count(optimizer._settings.num_threads),
    )
    if (pair := plan.overlap(with_inputs=False)) is not None:
        first, second = (plan.params()[at] for at in pair)
        is_listed_twice = first is second and pair[0] != pair[1]
        raise ValueError(
            f"{_groups.describe_among(optimizer.param_groups, first)} and "
            f"{_groups.describe_among(optimizer.param_groups, second, is_listed_twice)}, or their "
            "state, share memory; give each weight to the optimizer once"
        )
    return plan
