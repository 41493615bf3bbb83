"""One step: plan and check it, take the norm if one is needed, then update."""

import contextlib
import math
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from . import (
    _C,
    _capture,
    _groups,
    _interrupts,
    _overlap,
    _placement,
    _results,
    _settings,
    _shards,
    _threads,
)
from ._random_ids import RandomIds
from ._ranks import Ranks
from ._resolver import Resolved, Resolver

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer


# Keys of a group that the kernels would not see: another spelling, or an option of the whole.
_KEYS_TO_ADOPT = frozenset([*_settings.KEYS, *_placement.KEYS, *_groups.DECAY_ALIASES])


class Scaling(NamedTuple):
    """What a GradScaler asks of a step."""

    loss_scale: Tensor | float = 1.0
    overflow: Tensor | float | None = None  # None: nobody has looked
    find_overflow: bool = False

    def divided_by(self, divisor: Tensor | float) -> "Scaling":
        """With a second scale, such as the one that a peer's step() is given."""
        return self._replace(loss_scale=self.loss_scale * divisor)


class Outcome(NamedTuple):
    skipped: Tensor
    grad_norm: Tensor | None = None
    # If the rule measures: the parameters that had gradients, and a ratio for each.
    ratios: tuple[list[Tensor], Tensor] | None = None


class Selection(NamedTuple):
    """Some of an optimizer's parameters."""

    places: dict[int, list[int]]  # by the index of their group
    random_ids: RandomIds  # shared with the other selections of the same step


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
                optimizer._unfinished = f"{type(error).__name__} stopped the last step midway"
            raise


class Step:
    """Planned and checked on construction, which changes nothing.

    Then come `launch`, `offload` and `finish`. Only `offload` may run on another thread.
    """

    def __init__(
        self, optimizer: "FusedOptimizer", scaling: Scaling, selection: Selection | None = None
    ) -> None:
        self._optimizer, self._scaling = optimizer, scaling
        random_ids = selection.random_ids if selection else RandomIds(optimizer.state.values())
        self._resolver = Resolver(optimizer, random_ids)
        self._plan = _plan(optimizer, self._resolver, selection)
        settings = optimizer._settings  # which planning may have adopted from the groups
        self._skip_nonfinite = bool(settings.skip_nonfinite or scaling.find_overflow)
        self._takes_norm = bool(settings.max_grad_norm) or self._skip_nonfinite
        self._devices = _results.devices_of(self._plan)

        routes = self._plan.routes() if optimizer._placement else []
        self._is_offloaded = [route != _C.Route.RESIDENT for route in routes]
        self.offloads = any(self._is_offloaded)
        if self.offloads:
            _capture.refuse("an update whose state is on the host")

        self._ranks = None
        has_shards = self._plan.has_shards()
        needs_sums = self._takes_norm or optimizer._measures or scaling.overflow is not None
        if needs_sums and (has_shards or settings.norm_group is not None):
            self._ranks = Ranks(optimizer.param_groups, self._plan.params(), settings.norm_group)
        self._measures_shards = optimizer._measures and has_shards

        #: Whether `launch` does it all, with no Python in between for Ctrl-C to land in.
        self.is_one_call = not (
            self.offloads
            or self._measures_shards
            or self._resolver.has_changes
            or self._plan.calls_back()
        )

    def has_started(self) -> bool:
        return self._plan.has_started()

    def launch(self) -> None:
        """Updates the parameters whose state is beside them."""
        optimizer, plan, devices = self._optimizer, self._plan, self._devices
        norm, overflow = self._norm(), self._overflow()
        if not devices:
            self._add_up_shards([])
            self._report(self._outcome_elsewhere(norm, overflow))
            return

        first = _results.CPU if self.offloads and self._is_offloaded[0] else devices[0]
        grad_norm = torch.empty((), dtype=torch.float32, device=first) if self._takes_norm else None
        skipped = torch.empty((), dtype=torch.bool, device=first)
        ratios = self._for_each_tensor((), torch.float32) if optimizer._measures else []
        sums = self._for_each_tensor((2,), torch.float64) if self._measures_shards else []
        max_norm = optimizer._settings.max_grad_norm or math.inf
        guard = (norm, self._scaling.loss_scale, overflow, max_norm, self._skip_nonfinite)
        make_ring = optimizer._placement.staging.ring if optimizer._placement else None
        plan.apply(*guard, grad_norm, skipped, ratios, sums, make_ring)
        if sums:
            self._add_up_shards(sums)
            plan.resume()

        params = plan.params()
        torch.autograd.graph.increment_version(params)
        measured = (params, _results.in_callers_order(plan, ratios)) if ratios else None
        self._report(Outcome(skipped, grad_norm, measured))

    def offload(self) -> None:
        """Takes the others through the pipeline."""
        self._plan.offload()

    def finish(self) -> None:
        self._plan.wait()
        self._resolver.commit()

    def _report(self, outcome: Outcome) -> None:
        optimizer = self._optimizer
        if _capture.allocates_on_replay():
            optimizer._kept_for_graphs += (optimizer._outcome, outcome)
        optimizer._outcome = outcome

    def _norm(self) -> Tensor | float:
        arguments = (self._plan, self._devices, 2.0, torch.float64)
        if not self._takes_norm:
            return 0.0
        if self._ranks is None:
            return _results.total_norm(*arguments)
        return self._ranks.norm(_results.norm_of_each(*arguments))

    def _overflow(self) -> Tensor | float:
        overflow = self._scaling.overflow
        if overflow is None or self._ranks is None:
            return 0.0 if overflow is None else overflow
        return self._ranks.over_norm_group(torch.as_tensor(overflow).reshape(()).float().clone())

    def _for_each_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
        return [
            torch.empty((self._plan.count(part), *shape), dtype=dtype, device=device)
            for part, device in enumerate(self._devices)
        ]

    def _add_up_shards(self, sums: list[Tensor]) -> None:
        if self._ranks and self._measures_shards:
            none = torch.empty((0, 2), dtype=torch.float64, device=_results.CPU)
            rows = _results.in_callers_order(self._plan, sums or [none])
            _results.deal_out(self._plan, self._ranks.add_up(rows), sums)

    def _outcome_elsewhere(self, norm: Tensor | float, overflow: Tensor | float) -> Outcome:
        """Of a step that has no gradients on this rank."""
        skipped = torch.as_tensor(overflow) != 0
        if not isinstance(norm, Tensor):
            return Outcome(skipped)
        norm = norm.to(skipped.device) / torch.as_tensor(self._scaling.loss_scale).to(
            skipped.device
        )
        return Outcome(skipped | (~norm.isfinite() & self._skip_nonfinite), norm.float())


def _plan(optimizer: "FusedOptimizer", resolver: Resolver, selection: Selection | None) -> _C.Step:
    groups, state = optimizer.param_groups, optimizer.state
    if selection is not None:
        places = list(selection.places.items())
        groups = [
            {**groups[at], "params": [groups[at]["params"][index] for index in indices]}
            for at, indices in places
        ]
        # Planning would otherwise go through the state of all parameters for each selection.
        selected = (param for group in groups for param in group["params"])
        state = defaultdict(dict, {param: state[param] for param in selected if param in state})

        def resolve_selected(group_index: int, index: int, names: tuple[str, ...]) -> Resolved:
            at, indices = places[group_index]
            return resolver(at, indices[index], names)

    plan = _C.Step(
        optimizer._schema,
        groups,
        optimizer.defaults,
        state,
        optimizer._master_by_default,
        optimizer._placement.homes if optimizer._placement else None,
        _shards.sharded_type(),
        resolver if selection is None else resolve_selected,
        _KEYS_TO_ADOPT,
        optimizer._adopt_group_keys,
        _threads.thread_count(optimizer._settings.num_threads),
    )
    params, pair = plan.params(), plan.overlap(with_inputs=False)
    if pair is None and resolver.has_stand_ins:  # the plan has seen only their copies
        pair = _overlap.find_pair([_shards.local_part(param) for param in params])
    if pair is not None:
        first, second = (params[at] for at in pair)
        is_listed_twice = first is second and pair[0] != pair[1]
        raise _groups.shared_memory_error(optimizer.param_groups, first, second, is_listed_twice)
    return plan
