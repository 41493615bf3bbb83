"""One step: plan and check it, take the norm if one is needed, then update."""

import contextlib
import functools
import math

import torch
from torch import Tensor

from .. import _C
from .._options.groups import shared_memory_error
from .._options.tables import Tables
from .._runtime import cuda_graphs, interrupts
from .._runtime.threads import thread_count
from .._sharding.ranks import REFUSAL, REFUSALS, Ranks
from .._sharding.side_sums import Places, SideSums
from .._tensors import host_gradient, overlap, results, shards
from .core import Core
from .delegation import Delegation
from .request import StepRequest
from .resolver import Resolved, Resolver
from .status import Outcome


def take_step(core: Core, tables: Tables, request: StepRequest) -> None:
    """Takes a whole step, or else notes in the status that only some of it was taken."""
    resolver = Resolver(core, tables, request)
    try:
        core.begin_step(tables)
        step = Step(core, tables, request, resolver)
    except Exception:
        resolver.discard()
        _refuse_to_other_ranks(core, tables, request, resolver)
        raise
    with contextlib.nullcontext() if step.is_one_call else interrupts.deferred():
        try:
            step.launch()
            if not step.is_one_call:
                step.offload()
                step.finish()
        except BaseException as error:
            is_after_the_call = step.is_one_call and not isinstance(error, Exception)
            if step.has_started() and not is_after_the_call:
                core.status.mark_unfinished(f"{type(error).__name__} stopped the last step midway")
            raise
    outcome = core.status.outcome
    core.counts.after_step(tables, outcome.skipped if outcome and step.may_skip else None)


class Step:
    """Planned and checked on construction, which changes nothing.

    Then come `launch`, `offload` and `finish`. Only `offload` may run on another thread.
    """

    def __init__(
        self, core: Core, tables: Tables, request: StepRequest, resolver: Resolver
    ) -> None:
        self._core, self._request, self._resolver = core, request, resolver
        tables = _selected(tables, request)
        self._plan = plan = _plan(core, tables, request, resolver)
        self._devices = results.devices_of(plan)

        settings, scaling = core.settings, request.scaling  # planning may have changed the settings
        self._max_norm = _max_norm(core, request)
        self._skip_nonfinite = bool(settings.skip_nonfinite or scaling.find_overflow)
        self._takes_norm = _takes_norm(core, request)
        core.check_partition(self._takes_norm)
        self.may_skip = self._skip_nonfinite or scaling.overflow is not None

        # For each part of the plan, the device of its state and so of its results.
        self._state_devices = self._devices
        self.offloads = False
        if core.placement.locations is not None:
            resident = [route == _C.Route.RESIDENT for route in plan.routes()]
            pairs = zip(self._devices, resident, strict=True)
            self._state_devices = [device if stays else results.CPU for device, stays in pairs]
            self.offloads = not all(resident)
        if self.offloads:
            cuda_graphs.refuse("an update whose state is on the host")

        has_shards = plan.has_shards()
        self._has_ratios = core.spec.schema.exchanges_sums
        self._exchanges = self._has_ratios and has_shards
        self._side_sums = _side_sums(core, tables, has_shards)
        self._delegation = _delegation(core, tables, has_shards or bool(plan.inseparable()))
        if self._delegation:
            self._delegation.attach(plan)
        self._ranks = _ranks(core, tables, request, plan.params(), has_shards, self._delegation)

        #: Whether `launch` does it all, with no Python in between for Ctrl-C to land in.
        has_later_turns = self._exchanges or self._side_sums or self._delegation
        self.is_one_call = not (
            self.offloads or has_later_turns or self._resolver.has_changes or plan.calls_back()
        )

    @property
    def has_collectives(self) -> bool:
        return self._ranks is not None

    def has_started(self) -> bool:
        return self._plan.has_started()

    def launch(self) -> None:
        """Takes the norm, advances the counts, and updates the parameters with resident state."""
        norm, overflow = self._norm_and_overflow()
        self._ratios = self._for_each_tensor((), torch.float32) if self._has_ratios else []
        self._sums = self._for_each_tensor((_C.MAX_SUMS,), torch.float64) if self._exchanges else []
        self._flat_sums = [
            torch.empty(self._plan.side_sum_count(part) + 1, dtype=torch.float64, device=device)
            for part, device in enumerate(self._state_devices if self._side_sums else ())
        ]
        if self._devices:
            first = self._state_devices[0]
            grad_norm = (
                torch.empty((), dtype=torch.float32, device=first) if self._takes_norm else None
            )
            self._outcome = Outcome(torch.empty((), dtype=torch.bool, device=first), grad_norm)
            limit, loss_scale = self._max_norm or math.inf, self._request.loss_scale
            self._plan.prepare_and_update_resident(
                _C.ScalingInputs(norm, loss_scale, overflow, limit, self._skip_nonfinite),
                _C.StepOutputs(
                    grad_norm, self._outcome.skipped, self._ratios, self._sums, self._flat_sums
                ),
                self._core.placement.make_ring,
            )
            torch.autograd.graph.increment_version(self._plan.params())
        else:
            self._outcome = self._outcome_without_gradients(norm, overflow)
        if self.is_one_call:
            self._report()

    def offload(self) -> None:
        """Takes the other parameters through the pipeline."""
        self._plan.update_offloaded(0)

    def finish(self) -> None:
        """Runs what had to wait for other ranks, waits for the copies, and commits new state."""
        if self._exchanges and self._ranks:
            none = torch.empty((0, _C.MAX_SUMS), dtype=torch.float64, device=results.CPU)
            rows = results.in_callers_order(self._plan, self._sums or [none])
            results.deal_out(self._plan, self._ranks.add_up(rows), self._sums)
            self._take_turn(1)
        if self._side_sums:
            for turn in range(self._core.spec.schema.last_sweep_turn):
                self._side_sums.add_up(turn, self._flat_sums, self._places_of_sums(turn))
                self._take_turn(turn + 1)
        if self._delegation:
            self._delegation.run(self._take_turn)
        self._plan.wait()
        self._resolver.commit()
        self._report()

    def _take_turn(self, turn: int) -> None:
        self._plan.update_resident(turn)
        self._plan.update_offloaded(turn)

    def _places_of_sums(self, turn: int) -> dict[int, Places]:
        plan, params = self._plan, self._plan.params()
        return {
            id(params[origin]): (part, places)
            for part in range(len(self._devices))
            for origin, places in zip(plan.origins(part), plan.side_sums(part, turn), strict=True)
        }

    def _report(self) -> None:
        outcome = self._outcome
        if self._ratios:
            ratios = results.in_callers_order(self._plan, self._ratios)
            outcome = outcome._replace(ratios=(self._plan.params(), ratios))
        self._core.status.report(outcome)

    def _norm_and_overflow(self) -> tuple[Tensor | float, Tensor | float]:
        overflow = self._request.scaling.overflow
        overflow = 0.0 if overflow is None else overflow
        if self._ranks is None:
            return self._total_norm() if self._takes_norm else 0.0, overflow

        norms = self._norm_of_each() if self._takes_norm else None
        device = self._devices[0] if self._devices else results.CPU
        flag = torch.empty(1, dtype=torch.float64, device=device)
        flag = flag.copy_(overflow) if isinstance(overflow, Tensor) else flag.fill_(overflow)
        norm, overflow = self._ranks.agree(norms, flag)
        # On a GPU, reading the flag would wait. There the flag makes the kernels skip the step, and
        # only a rank that may be the cause waits to find out.
        may_wait = overflow.is_cpu or self._ranks.lacks_a_replicated_gradient()
        if may_wait and (reason := REFUSALS.get(float(overflow))):
            # The ranks that cannot read the flag go on to the later collectives.
            _join_later_collectives(self._ranks, self._exchanges, self._side_sums, self._delegation)
            raise RuntimeError(reason)
        return 0.0 if norm is None else norm, overflow

    def _total_norm(self) -> Tensor:
        if not (self.offloads and any(self._plan.host_gradients())):
            return results.total_norm(self._plan, self._devices, 2.0, torch.float64)
        total: Tensor = torch.linalg.vector_norm(self._norm_of_each())
        return total

    def _norm_of_each(self) -> Tensor:
        """Each gradient that is on the host was measured on its way there."""
        known = {
            part: torch.stack([host_gradient.sum_of(each).settle()[1] for each in gradients])
            for part, gradients in enumerate(self._plan.host_gradients())
            if gradients
        }
        return results.norm_of_each(self._plan, self._devices, 2.0, torch.float64, known)

    def _for_each_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
        return [
            torch.empty((self._plan.count(part), *shape), dtype=dtype, device=device)
            for part, device in enumerate(self._state_devices)
        ]

    def _outcome_without_gradients(self, norm: Tensor | float, overflow: Tensor | float) -> Outcome:
        """Other ranks may have had some."""
        skipped = torch.as_tensor(overflow) != 0
        if not isinstance(norm, Tensor):
            return Outcome(skipped)
        scale = torch.as_tensor(self._request.loss_scale).to(skipped.device)
        norm = norm.to(skipped.device) / scale
        return Outcome(skipped | (~norm.isfinite() & self._skip_nonfinite), norm.float())


def _max_norm(core: Core, request: StepRequest) -> float | None:
    own, trainers = core.settings.max_grad_norm if request.clips else None, request.trainers_limit
    return min(own, trainers) if own and trainers else own or trainers


def _takes_norm(core: Core, request: StepRequest) -> bool:
    looks_for_overflow = core.settings.skip_nonfinite or request.scaling.find_overflow
    return bool(_max_norm(core, request) or looks_for_overflow)


def _delegation(core: Core, tables: Tables, has_candidates: bool) -> Delegation | None:
    may_delegate = has_candidates or core.settings.replica_group is not None
    return Delegation(core, tables) if may_delegate and core.spec.schema.iterates else None


def _side_sums(core: Core, tables: Tables, has_shards: bool) -> SideSums | None:
    schema = core.spec.schema
    return SideSums(schema, tables.params()) if has_shards and schema.last_sweep_turn else None


def _ranks(
    core: Core,
    tables: Tables,
    request: StepRequest,
    updated: list[Tensor],
    has_shards: bool,
    delegation: Delegation | None,
) -> Ranks | None:
    """None unless the step needs other ranks. No gradient and no state has a say in that."""
    norm_group = core.norm_group
    if delegation and delegation.is_shared:
        return Ranks(tables.groups, updated, norm_group, delegation.replica_groups())
    if not has_shards and norm_group is None:
        return None
    has_flag = request.scaling.overflow is not None
    has_sums = core.spec.schema.exchanges_sums or core.spec.schema.last_sweep_turn > 0
    is_shared = has_flag or _takes_norm(core, request) or has_sums
    return Ranks(tables.groups, updated, norm_group) if is_shared else None


def _join_later_collectives(
    ranks: Ranks, has_sums: bool, side_sums: SideSums | None, delegation: Delegation | None
) -> None:
    if has_sums:
        ranks.add_up_nothing()
    if side_sums:
        side_sums.add_up_nothing()
    if delegation:
        delegation.join_with_nothing()


def _refuse_to_other_ranks(
    core: Core, tables: Tables, request: StepRequest, resolver: Resolver
) -> None:
    """Joins the collectives that the other ranks would wait in, so that they do not step either."""
    with contextlib.suppress(Exception):  # the error that brought us here is the one to report
        if has_shards := any(map(shards.is_sharded, tables.params())):
            resolver.join_remaining_collectives()
        delegation = _delegation(core, tables, has_shards)
        if ranks := _ranks(core, tables, request, [], has_shards, delegation):
            flag = torch.tensor([REFUSAL], dtype=torch.float64, device=results.CPU)
            ranks.agree(flag.new_empty(0) if _takes_norm(core, request) else None, flag)
            has_sums = has_shards and core.spec.schema.exchanges_sums
            _join_later_collectives(
                ranks, has_sums, _side_sums(core, tables, has_shards), delegation
            )


def _selected(tables: Tables, request: StepRequest) -> Tables:
    """With only the selected parameters, so that a bucket's cost does not grow with the model."""
    if request.selection is None:
        return tables
    groups = [
        {**tables.groups[at], "params": [tables.groups[at]["params"][index] for index in indices]}
        for at, indices in request.selection.places.items()
    ]
    for group, indices in zip(groups, request.selection.places.values(), strict=True):
        if names := group.get("param_names"):
            group["param_names"] = [names[index] for index in indices]
    selected = (param for group in groups for param in group["params"])
    state = {param: tables.state[param] for param in selected if param in tables.state}
    return Tables(groups, state, tables.defaults)


def _plan(core: Core, tables: Tables, request: StepRequest, resolver: Resolver) -> _C.Step:
    """`tables` are the selected ones, and the resolver's are whole."""
    places = list(request.selection.places.items()) if request.selection else []

    def resolve_selected(group_index: int, index: int) -> Resolved:
        at, indices = places[group_index]
        return resolver(at, indices[index])

    plan = _C.Step(
        _C.PlanInputs(
            core.spec.schema,
            tables.groups,
            tables.defaults,
            tables.state,
            request.gradients,
            host_gradient.memory_of,
            core.placement.locations,
            shards.sharded_type(),
            core.geometries,
            resolve_selected if request.selection else resolver,
            core.keys_to_adopt,
            functools.partial(core.adopt_group_keys, resolver.tables),
            thread_count(core.settings.num_threads),
        )
    )
    params, pair = plan.params(), plan.overlap(with_inputs=False)
    if pair is None and resolver.has_stand_ins:  # the plan has seen only their copies
        pair = overlap.find_pair([shards.local_part(param) for param in params])
    if pair is not None:
        first, second = (params[at] for at in pair)
        is_listed_twice = first is second and pair[0] != pair[1]
        raise shared_memory_error(resolver.tables.groups, first, second, is_listed_twice)
    return plan
