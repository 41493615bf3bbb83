"""A step taken from autograd's hooks."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from .._options.groups import describe, describe_among, may_get_gradient
from .._options.tables import Tables
from .._runtime import step_hooks, torch_internals
from .._runtime.entry import entry_point
from .._state import formats
from .._step import statistics
from .._step.core import Core
from .._step.status import Outcome
from .._tensors import shards
from . import checks, reducers, scaled_losses
from .buckets import Buckets, bytes_on_a_rank

# The parameters of all the blocks that are open, by id.
_claimed: set[int] = set()


@contextlib.contextmanager
def step_in_backward(optimizer: torch.optim.Optimizer, core: Core) -> Iterator[None]:
    tables = Tables.of(optimizer)
    core.begin_step(tables, is_after_backward=False)
    core.adopt_group_keys(tables)
    checks.check_options(core)
    core.check_partition(takes_norm=False)
    trained = list({id(p): p for p in tables.params() if may_get_gradient(p)}.values())
    checks.check_params(tables.groups, trained)

    with _claiming(trained), scaled_losses.watching() as scaling:
        step_hooks.call_before_step(optimizer)
        step = _BackwardStep(core, tables := Tables.of(optimizer), trained, scaling)
        try:
            with core.status.in_backward(), contextlib.ExitStack() as handles:
                if core.gradients:  # a gradient that is used at once need not make the trip
                    handles.enter_context(core.gradients.paused())
                for param in step.params:
                    if param.requires_grad:
                        handles.enter_context(param.register_post_accumulate_grad_hook(step.take))
                yield
            step.take_the_rest()
        except BaseException as error:
            step.abandon(error)
            raise

    if core.settings.statistics:
        _complete_statistics(core, tables)
    core.advance_shared_state(tables, may_skip=False)
    core.counts.after_step(tables, None)
    core.skips.end_the_row()
    step_hooks.note_step_for_schedulers(optimizer)
    step_hooks.call_after_step(optimizer)


def _complete_statistics(core: Core, tables: Tables) -> None:
    outcome = core.status.outcome or Outcome(torch.zeros((), dtype=torch.bool, device="cpu"))
    squares = outcome.squares or ()
    if statistics.has_parts(core, any(map(shards.is_sharded, tables.params()))):
        squares = statistics.of_whole_tensors(core, tables, squares)
    core.status.report(outcome._replace(squares=squares))


@contextlib.contextmanager
def _claiming(params: list[Tensor]) -> Iterator[None]:
    ids = set(map(id, params))
    if not _claimed.isdisjoint(ids):
        checks.refuse(
            "another optimizer's block is open on the same parameters, and frees their gradients"
        )
    try:
        _claimed.update(ids)
        yield
    finally:
        _claimed.difference_update(ids)


class _BackwardStep:
    def __init__(
        self, core: Core, tables: Tables, trained: list[Tensor], scaling: scaled_losses.Watch
    ) -> None:
        self._core, self._tables, self._scaling = core, tables, scaling
        self._find_params()
        self._buckets = Buckets(core, tables, sum(map(bytes_on_a_rank, trained)))
        self._taken: set[int] = set()
        self._is_running = False  # whether a backward pass has come here and not yet ended
        self._node_outside = torch_internals.running_autograd_node()
        self._lock = threading.RLock()  # autograd has a thread for each device

    @entry_point
    def take(self, param: Tensor) -> None:
        """Called when the parameter's gradient is final."""
        with self._lock:
            if param.grad is None:
                return
            if self._scaling.is_scaled:
                checks.refuse(checks.SCALED)
            self._check_is_first(param)
            if not self._is_running:
                self._is_running = True
                self._await_the_end()
            if self._taken:
                self._add(param)
            else:
                reducers.after_other_hooks(param, functools.partial(self._take_the_first, param))

    @entry_point
    def take_the_rest(self) -> None:
        """Parameters whose gradients are older than the block, or that were added inside it."""
        if self._is_running:
            raise RuntimeError("a backward pass inside step_in_backward did not reach its end")
        self._find_params()
        for param in self.params:
            if param.grad is not None:
                self._check_is_first(param)
                self._add(param)
        self._buckets.flush()

    def abandon(self, error: BaseException) -> None:
        """Completes the copies in flight, and notes it if the error has left half a step."""
        try:
            self._buckets.drain()
        finally:
            updated = self._buckets.updated
            is_left = any(p.grad is not None and id(p) not in self._taken for p in self.params)
            is_cut_short = self._is_running or self._buckets.has_failed
            if updated and (is_cut_short or is_left or updated < len(self._taken)):
                self._core.status.mark_unfinished(
                    f"{type(error).__name__} stopped the last step after {updated} of "
                    f"{len(self.params)} parameters"
                )

    def _find_params(self) -> None:
        self.params: list[Tensor] = []
        self._places: dict[int, tuple[int, int]] = {}
        for group_index, group in enumerate(self._tables.groups):
            for index, param in enumerate(group["params"]):
                if self._places.setdefault(id(param), (group_index, index)) != (group_index, index):
                    what = describe(group, group_index, index)
                    raise ValueError(f"{what} is listed twice; give each weight once")
                self.params.append(param)

    @entry_point
    def _take_the_first(self, param: Tensor, is_reduced_later: bool) -> None:
        if is_reduced_later:
            checks.refuse(checks.REDUCED)
        with self._lock:
            self._reserve_random_ids()
            self._add(param)

    def _add(self, param: Tensor) -> None:
        self._taken.add(id(param))
        self._buckets.add(param, *self._places[id(param)])

    def _await_the_end(self) -> None:
        torch_internals.after_this_backward(self._end_of_backward)

    @entry_point
    def _end_of_backward(self) -> None:
        node = torch_internals.running_autograd_node()
        if node is None or node is self._node_outside:
            with self._lock:
                self._buckets.flush()
                self._is_running = False
            return

        # This pass was a reentrant checkpoint's, inside a node of the pass that we must wait for.
        def after_the_node(*_: object) -> None:
            handle.remove()
            self._await_the_end()

        handle = node.register_hook(after_the_node)

    def _reserve_random_ids(self) -> None:
        """Numbers the streams of random rounding in the groups' order, as `step` would."""
        tables = self._tables
        for group_index, group in enumerate(tables.groups):
            precision = self._core.store.precision_of(group, tables, group_index)
            for index, param in enumerate(group["params"] if precision.may_be_random else ()):
                if formats.RANDOM_ID in tables.state.get(param, ()) or not _is_reached(param):
                    continue
                format = formats.format_for(param, precision, describe(group, group_index, index))
                if any(array.key == formats.RANDOM_ID for array in format.others):
                    self._buckets.random_ids.of(param)

    def _check_is_first(self, param: Tensor) -> None:
        if id(param) not in self._taken:
            return
        raise RuntimeError(
            f"{describe_among(self._tables.groups, param)} got a second gradient "
            "inside step_in_backward, after its update. Run earlier micro-batches outside the "
            "block, and checkpoint activations with use_reentrant=False"
        )


def _is_reached(param: Tensor) -> bool:
    """Whether it has a gradient, or the running backward pass will give it one."""
    if param.grad is not None or not param.requires_grad:
        return param.grad is not None
    if shards.is_sharded(param):  # FSDP's shards are outside the graph
        return True
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    return torch_internals.will_backward_run(node)
