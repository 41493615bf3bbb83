"""A step taken from autograd's hooks."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import _backward_checks, _formats, _groups, _hooks, _reducers, _scaled_losses, _shards
from ._buckets import Buckets
from ._entry import entry_point

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer

# The parameters of all the blocks that are open, by id.
_claimed: set[int] = set()


@contextlib.contextmanager
def step_in_backward(optimizer: "FusedOptimizer") -> Iterator[None]:
    optimizer._begin_step()
    optimizer._adopt_group_keys()
    _backward_checks.check_options(optimizer)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    trained = list({id(p): p for p in params if _groups.may_get_gradient(p)}.values())
    _backward_checks.check_params(optimizer.param_groups, trained)

    with _claiming(trained), _scaled_losses.watching() as scaling:
        _hooks.call_before_step(optimizer)
        step = _BackwardStep(optimizer, trained, scaling)
        optimizer._is_in_backward = True
        try:
            with contextlib.ExitStack() as handles:
                for param in step.params:
                    if param.requires_grad:
                        handles.enter_context(param.register_post_accumulate_grad_hook(step.take))
                yield
            step.take_the_rest()
        except BaseException as error:
            step.abandon(error)
            raise
        finally:
            optimizer._is_in_backward = False

    optimizer._end_step()
    vars(optimizer)["_opt_called"] = True  # what schedulers look for
    _hooks.call_after_step(optimizer)


@contextlib.contextmanager
def _claiming(params: list[Tensor]) -> Iterator[None]:
    ids = set(map(id, params))
    if not _claimed.isdisjoint(ids):
        _backward_checks.refuse(
            "another optimizer's block is open on the same parameters, and frees their gradients"
        )
    try:
        _claimed.update(ids)
        yield
    finally:
        _claimed.difference_update(ids)


class _BackwardStep:
    def __init__(
        self, optimizer: "FusedOptimizer", trained: list[Tensor], scaling: _scaled_losses.Watch
    ) -> None:
        self._optimizer, self._scaling = optimizer, scaling
        self._find_params()
        self._buckets = Buckets(optimizer, sum(_shards.local_part(p).nbytes for p in trained))
        self._taken: set[int] = set()
        self._is_running = False  # whether a backward pass has come here and not yet ended
        self._node_outside = torch._C._current_autograd_node()
        self._lock = threading.RLock()  # autograd has a thread for each device

    @entry_point
    def take(self, param: Tensor) -> None:
        """Called when the parameter's gradient is final."""
        with self._lock:
            if param.grad is None:
                return
            if self._scaling.is_scaled:
                _backward_checks.refuse(_backward_checks.SCALED)
            self._check_is_first(param)
            if not self._is_running:
                self._is_running = True
                self._await_the_end()
            if self._taken:
                self._add(param)
            else:
                _reducers.after_other_hooks(param, functools.partial(self._take_the_first, param))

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
        try:
            self._buckets.drain()
        finally:
            updated = self._buckets.updated
            is_left = any(p.grad is not None and id(p) not in self._taken for p in self.params)
            is_cut_short = self._is_running or self._buckets.has_failed
            if updated and (is_cut_short or is_left or updated < len(self._taken)):
                self._optimizer._unfinished = (
                    f"{type(error).__name__} stopped the last step after {updated} of "
                    f"{len(self.params)} parameters"
                )

    def _find_params(self) -> None:
        self.params: list[Tensor] = []
        self._places: dict[int, tuple[int, int]] = {}
        for group_index, group in enumerate(self._optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                if self._places.setdefault(id(param), (group_index, index)) != (group_index, index):
                    what = _groups.describe(group, group_index, index)
                    raise ValueError(f"{what} is listed twice; give each weight once")
                self.params.append(param)

    @entry_point
    def _take_the_first(self, param: Tensor, is_reduced_later: bool) -> None:
        if is_reduced_later:
            _backward_checks.refuse(_backward_checks.REDUCED)
        with self._lock:
            self._reserve_random_ids()
            self._add(param)

    def _add(self, param: Tensor) -> None:
        self._taken.add(id(param))
        self._buckets.add(param, *self._places[id(param)])

    def _await_the_end(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._end_of_backward)

    @entry_point
    def _end_of_backward(self) -> None:
        node = torch._C._current_autograd_node()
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
        optimizer = self._optimizer
        for group_index, group in enumerate(optimizer.param_groups):
            precision = optimizer._precision_of(group)
            if not precision.stochastic and precision.state_dtype == torch.float32:
                continue
            buffers = len(optimizer._schema.buffers_for(group, optimizer.defaults))
            for index, param in enumerate(group["params"]):
                if _formats.RANDOM_ID in optimizer.state.get(param, ()) or not _is_reached(param):
                    continue
                what = _groups.describe(group, group_index, index)
                if _formats.format_for(param, precision, what).is_random(buffers):
                    self._buckets.random_ids.of(param)

    def _check_is_first(self, param: Tensor) -> None:
        if id(param) not in self._taken:
            return
        raise RuntimeError(
            f"{_groups.describe_among(self._optimizer.param_groups, param)} got a second gradient "
            "inside step_in_backward, after its update. Run earlier micro-batches outside the "
            "block, and checkpoint activations with use_reentrant=False"
        )


def _is_reached(param: Tensor) -> bool:
    """Whether it has a gradient, or the running backward pass will give it one."""
    if param.grad is not None or not param.requires_grad:
        return param.grad is not None
    if _shards.is_sharded(param):  # FSDP's shards are outside the graph
        return True
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    return bool(torch._C._will_engine_execute_node(node))
