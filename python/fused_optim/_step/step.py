"""One step: plan and check it, take the norm if one is needed, then update."""

import contextlib
import math

import torch
from torch import Tensor

from .. import _C
from .._options.tables import Tables
from .._runtime import cuda_graphs, interrupts
from .._sharding.ranks import REFUSAL, REFUSALS, Ranks
from .._sharding.totals import TotalExchange
from .._tensors import host_gradient, results, shards
from .._weights import weight
from .core import Core
from .exchanges import Exchange, exchanges_of
from .hidden import HiddenUpdate
from .planning import plan_step, selected
from .request import StepRequest
from .resolver import Resolver
from .skips import too_many_error
from .statistics import StatisticsExchange
from .status import Outcome

_NO_SHIELD = contextlib.nullcontext()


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
    is_atomic = step.is_one_call and not (step.hides or core.spec.shared)
    with _NO_SHIELD if is_atomic else interrupts.deferred():
        try:
            step.launch()
            if not step.is_one_call:
                step.offload()
                step.finish()
            if core.spec.shared:
                core.advance_shared_state(tables, step.may_skip, step.totals_for)
        except BaseException as error:
            is_after_the_call = step.is_one_call and not isinstance(error, Exception)
            if step.has_started() and not is_after_the_call:
                core.status.mark_unfinished(f"{type(error).__name__} stopped the last step midway")
            raise
    outcome = core.status.outcome
    skipped = outcome.skipped if outcome and step.may_skip else None
    core.counts.after_step(tables, skipped)
    if not step.may_skip:
        core.skips.end_the_row()
    elif core.skips.are_too_many():
        raise too_many_error(tables, core.names(tables), request, bool(core.settings.skip_spikes))


class Step:
    """Planned and checked on construction, which changes nothing.

    Then come `launch`, `offload` and `finish`. Only `offload` may run on another thread.
    """

    def __init__(
        self, core: Core, tables: Tables, request: StepRequest, resolver: Resolver
    ) -> None:
        self._core, self._request, self._resolver = core, request, resolver
        tables = selected(tables, request)
        self._tables, on_host = tables, weight.among(tables)
        self._known_norm = weight.settle(on_host, tables) if on_host else None
        self._plan = plan = plan_step(core, tables, request, resolver, on_host)
        self._devices = results.devices_of(plan)

        settings, scaling = core.settings, request.scaling  # planning may have changed the settings
        self._max_norm = _max_norm(core, request)
        self._skip_nonfinite = settings.looks_at_the_norm or scaling.find_overflow
        self._takes_norm = _takes_norm(core, request)
        core.check_partition(self._takes_norm)
        self.may_skip = self._skip_nonfinite or scaling.overflow is not None
        if self.may_skip:
            core.skips.prepare(tables, bool(settings.skip_spikes))

        self.offloads = self._reports_on_host = False
        if core.placement.locations is not None:
            is_offloaded = [route != _C.Route.RESIDENT for route in plan.routes()]
            self.offloads, self._reports_on_host = any(is_offloaded), any(is_offloaded[:1])
        if self.offloads:
            cuda_graphs.refuse("an update whose state is on the host")

        has_shards = plan.has_shards()
        self._exchanges = exchanges_of(
            core, tables, request, has_shards, bool(on_host or plan.inseparable())
        )
        for exchange in self._exchanges:
            exchange.attach(plan)
        self._ranks = None
        if self._exchanges or has_shards or core.norm_group is not None:
            self._ranks = _ranks(core, tables, request, plan.params(), has_shards, self._exchanges)

        #: Whether `launch` does it all, with no Python in between for Ctrl-C to land in.
        self.is_one_call = not (
            self.offloads or self._exchanges or self._resolver.has_changes or plan.calls_back()
        )
        #: Whether the weights on the host are updated after `launch` has returned.
        self.hides = bool(on_host) and self.is_one_call and request.selection is None

    @property
    def has_collectives(self) -> bool:
        return self._ranks is not None

    def has_started(self) -> bool:
        return self._plan.has_started()

    def totals_for(self, group: int) -> list[Tensor]:
        """The rule's sums over parameters, once the step has finished."""
        found = [each for each in self._exchanges if isinstance(each, TotalExchange)]
        found.sort(key=lambda each: each.slots.start)
        return [total for each in found for total in each.totals_for(group)]

    def launch(self) -> None:
        """Takes the norm, advances the counts, and updates the parameters with resident state."""
        norm, overflow = self._norm_and_overflow()
        core, request = self._core, self._request
        judged = verdict = skipped = grad_norm = None
        if self.may_skip:
            deviations = core.settings.skip_spikes if self._devices or self._ranks else None
            judged, verdict = core.skips.to_judge(request, norm, deviations, self._skip_nonfinite)
        if self._devices:
            device = results.CPU if self._reports_on_host else self._devices[0]
            skipped = torch.empty((), dtype=torch.bool, device=device)
            if self._takes_norm:
                grad_norm = torch.empty((), dtype=torch.float32, device=device)
        scaling = norm, request.loss_scale, overflow, self._max_norm or math.inf
        flags = self._skip_nonfinite, bool(core.settings.statistics), self.hides
        staging = core.placement.staging
        self._plan.start(_C.StepInputs(*scaling, *flags, grad_norm, skipped, staging, judged))
        if skipped is None:
            skipped, grad_norm = self._without_gradients(
                norm, overflow if verdict is None else verdict
            )
        _C.increment_versions(self._plan.params())
        self._outcome = Outcome(skipped, grad_norm, verdict=verdict)
        if self.is_one_call:
            self._report()
        if self.hides:
            core.hidden = HiddenUpdate(self._plan, self._tables, core.status, core.pace)

    def offload(self) -> None:
        """Takes the other parameters through the pipeline."""
        self._plan.start_offloaded()

    def finish(self) -> None:
        """Runs what had to wait for other ranks, waits for the copies, and commits new state."""
        if self.is_one_call:
            return
        for exchange in self._exchanges:
            exchange.run(self._plan)
        self._plan.wait()
        self._resolver.commit()
        self._report()

    def _report(self) -> None:
        outcome = self._outcome
        if (slot := self._core.spec.ratio_slot) is not None:
            outcome = outcome._replace(ratios=self._plan.tensor_sums(slot, 1))
        if self._exchanges and isinstance(last := self._exchanges[-1], StatisticsExchange):
            outcome = outcome._replace(squares=last.squares)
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
            for exchange in self._exchanges:
                exchange.join_with_nothing()
            raise RuntimeError(reason)
        return 0.0 if norm is None else norm, overflow

    def _total_norm(self) -> Tensor:
        if self._known_norm is not None and self._request.gradients is None:
            return self._known_norm
        if not (self.offloads and any(self._plan.host_gradients())):
            return results.total_norm(self._plan, self._devices, 2.0, torch.float64)
        total: Tensor = torch.linalg.vector_norm(self._norm_of_each())
        return total

    def _norm_of_each(self) -> Tensor:
        """Each gradient that is on the host was measured on its way there."""
        known = {
            worklist: torch.stack([host_gradient.sum_of(each).settle()[1] for each in gradients])
            for worklist, gradients in enumerate(self._plan.host_gradients())
            if gradients
        }
        return results.norm_of_each(self._plan, self._devices, 2.0, torch.float64, known)

    def _without_gradients(
        self, norm: Tensor | float, overflow: Tensor | float
    ) -> tuple[Tensor, Tensor | None]:
        """Whether the step is skipped, and the norm. Other ranks may have had gradients."""
        skipped = torch.as_tensor(overflow) != 0
        if not isinstance(norm, Tensor):
            return skipped, None
        scale = torch.as_tensor(self._request.loss_scale).to(skipped.device)
        norm = norm.to(skipped.device) / scale
        return skipped | (~norm.isfinite() & self._skip_nonfinite), norm.float()


def _max_norm(core: Core, request: StepRequest) -> float | None:
    own, trainers = core.settings.max_grad_norm if request.clips else None, request.trainers_limit
    return min(own, trainers) if own and trainers else own or trainers


def _takes_norm(core: Core, request: StepRequest) -> bool:
    looks_for_overflow = core.settings.looks_at_the_norm or request.scaling.find_overflow
    return bool(_max_norm(core, request) or looks_for_overflow)


def _ranks(
    core: Core,
    tables: Tables,
    request: StepRequest,
    updated: list[Tensor],
    has_shards: bool,
    exchanges: list[Exchange],
) -> Ranks | None:
    """None unless the step needs other ranks. No gradient and no state has a say in that."""
    norm_group = core.norm_group
    is_shared = any(exchange.is_shared for exchange in exchanges)
    if has_shards or norm_group is not None:
        is_shared |= request.scaling.overflow is not None or _takes_norm(core, request)
        is_shared |= _C.Exchange.SUMS in core.spec.exchanges
        is_shared |= bool(core.settings.statistics) and request.selection is None
    if not is_shared:
        return None
    replicas = [group for exchange in exchanges for group in exchange.replicas]
    return Ranks(tables.groups, updated, norm_group, replicas)


def _refuse_to_other_ranks(
    core: Core, tables: Tables, request: StepRequest, resolver: Resolver
) -> None:
    """Joins the collectives that the other ranks would wait in, so that they do not step either."""
    with contextlib.suppress(Exception):  # the error that brought us here is the one to report
        if has_shards := any(map(shards.is_sharded, tables.params())):
            resolver.join_remaining_collectives()
        exchanges = exchanges_of(core, tables, request, has_shards)
        if ranks := _ranks(core, tables, request, [], has_shards, exchanges):
            flag = torch.tensor([REFUSAL], dtype=torch.float64, device=results.CPU)
            ranks.agree(flag.new_empty(0) if _takes_norm(core, request) else None, flag)
            for exchange in exchanges:
                exchange.join_with_nothing()
