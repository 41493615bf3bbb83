"""The torch.optim.Optimizer behaviour that every optimizer here shares."""

import contextlib
import contextvars
import copy
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import required

from .._backward import block, checks
from .._checkpoint import export, pickles, zero
from .._checkpoint.loader import Loader
from .._options import common, offload, settings
from .._options.groups import normalize
from .._options.plain_values import plain
from .._options.rule_spec import RuleSpec
from .._options.tables import Tables
from .._runtime import interrupts, step_hooks, torch_internals
from .._runtime.entry import entry_point
from .._state import report, traffic
from .._state.counts import StepCounts
from .._step import averages, by_hand
from .._step.core import Core
from .._step.request import Scaling, StepRequest
from .._step.statistics import Statistics
from .._step.statistics import read as read_statistics
from .._step.step import take_step
from . import accelerate_wrapper, predecessor, torch_scalers

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Self = TypeVar("_Self", bound="FusedOptimizer")
_PLAIN_REQUEST = StepRequest()

# What our GradScaler asks of the step that it is calling. It cannot be an argument, because
# hooks, schedulers and subclasses stand between the scaler and the step.
_scaled: contextvars.ContextVar[tuple[Core, Scaling] | None] = contextvars.ContextVar(
    "scaled", default=None
)


def _setting(key: str) -> property:
    def read(optimizer: "FusedOptimizer") -> Any:
        return getattr(optimizer._core.settings, key)

    def write(optimizer: "FusedOptimizer", value: Any) -> None:
        optimizer._core.status.refuse_inside_backward(f"{key} cannot be set")
        optimizer._core.change_setting(Tables.of(optimizer), key, plain(value))

    return property(read, write, doc=f"The keyword `{key}`, which may be set between steps.")


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass is declared with its rule's `spec`, and perhaps a policy for its `counts`."""

    _spec: ClassVar[RuleSpec]
    _counts: ClassVar[type[StepCounts]] = StepCounts
    # The class has no default for this, so that wrappers which take our class forward it.
    _core: Core

    max_grad_norm = _setting("max_grad_norm")
    skip_nonfinite = _setting("skip_nonfinite")
    skip_spikes = _setting("skip_spikes")
    collects_statistics = _setting("statistics")
    norm_group = _setting("norm_group")
    fuse_grad_scaler = _setting("fuse_grad_scaler")
    num_threads = _setting("num_threads")

    def __init_subclass__(
        cls, spec: RuleSpec | None = None, counts: type[StepCounts] | None = None, **others: Any
    ) -> None:
        super().__init_subclass__(**others)
        if spec:
            cls._spec = spec
        if counts:
            cls._counts = counts

    def __init__(self, params: common.Params, options: Mapping[str, Any], /, **own: Any) -> None:
        """`own` has the rule's hyperparameters, and `options` the keywords that were left over."""
        spec, name = self._spec, type(self).__name__
        known = {*common.DEFAULTS, *spec.always_saved, *spec.saved_if_not, *spec.own_settings}
        if unknown := options.keys() - known:
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
        shared = {**common.DEFAULTS, **options}
        defaults = common.group_defaults({**shared, **own}, spec.always_saved, spec.optional)
        normalize(defaults, defaults)
        given = {key: 0.0 if value is required else value for key, value in defaults.items()}
        spec.schema.check(given, given, 0)

        chosen = settings.Settings(**{key: shared[key] for key in settings.KEYS if key in shared})
        self._core = Core(name, self._counts(spec), chosen, offload.parse(shared["offload"]))
        self._core.placement.check_directory()
        super().__init__(params, defaults)
        self._core.is_constructed = True
        self._core.adopt_group_keys(tables := Tables.of(self))
        self._core.welcome(tables.params(), tables)
        if self._core.partition:
            zero.keep_skips(self._core.partition.outer(), self, self._core.skips)

    @property
    def grad_norm(self) -> Tensor | None:
        """The L2 norm of the last step's gradients, unscaled and unclipped; None if not taken."""
        outcome = self._core.status.outcome
        return outcome.grad_norm if outcome else None

    @property
    def step_skipped(self) -> Tensor:
        """A 0-d bool tensor: whether the last step changed nothing, for an overflow or a spike."""
        outcome = self._core.status.outcome
        return outcome.skipped if outcome else torch.zeros((), dtype=torch.bool)

    @property
    def skipped_steps(self) -> Tensor:
        """A 0-d integer tensor: how many steps have been skipped. Checkpoints keep it."""
        return self._core.skips.total

    @entry_point
    def statistics(self) -> Statistics:
        """The last step's norms of each parameter's gradient, update and new weights.

        The step must have had `statistics=True`. Each tensor has an entry for each parameter, in
        the groups' order. The gradient is unscaled and unclipped, and the weights are the master's
        if there is one. A parameter that has no name is called "group.index".

        >>> from fused_optim import FusedSGD
        >>> weight = torch.tensor([6.0, 8.0], requires_grad=True)
        >>> optimizer = FusedSGD([("weight", weight)], lr=0.25, statistics=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> table = optimizer.statistics()
        >>> table["name"], table["grad_norm"], table["update_norm"], table["weight_norm"]
        (['weight'], tensor([5.]), tensor([1.2500]), tensor([8.7500]))
        """
        return read_statistics(self._core, Tables.of(self))

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient, and returns the closure's result.

        Args:
            closure: a function that computes the loss and its gradients, called before the update.
        """
        loss = evaluate(closure)
        update(self)
        return loss

    def step_in_backward(self) -> contextlib.AbstractContextManager[None]:
        """A block in which backward takes the step, and frees each gradient once it is used.

        The block gives exactly the weights of `step()`, and hooks and schedulers treat it as one
        call of `step()`. Run earlier micro-batches before the block.
        Options that need all gradients at once are refused.

        >>> from fused_optim import FusedSGD
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = FusedSGD([weight], lr=0.25)
        >>> with optimizer.step_in_backward():
        ...     weight.sum().backward()
        >>> weight.detach(), weight.grad
        (tensor([0.7500, 0.7500]), None)
        """
        return interrupts.Shielded(block.step_in_backward(self, self._core))

    @staticmethod
    def profile_hook_step(func: Callable[_P, _R]) -> Callable[_P, _R]:
        return step_hooks.around(func)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, which start with no state.

        Args:
            param_group: a dict with "params", and any options that differ from the constructor's.
        """
        if isinstance(param_group, dict):
            self._spec.translate(param_group)
            self._spec.complete(param_group, self.defaults, self._core.partition is not None)
            normalize(param_group, self.defaults)
            given = dict(param_group)
            self._spec.restart(param_group)
            param_group.update(given)
        # Hide the existing groups from torch, whose duplicate check is quadratic; ours runs below.
        without_groups: Any = types.SimpleNamespace(param_groups=[], defaults=self.defaults)
        torch.optim.Optimizer.add_param_group(without_groups, param_group)
        param_group.update(self._spec.constant_keys | param_group)
        self._core.check_new_group(param_group, Tables.of(self))
        if self._core.is_constructed:
            self._core.welcome(param_group["params"], Tables.of(self))
        self.param_groups.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, as tensors and plain values, in the formats that they have."""
        predecessor.follow(self)
        self._core.check_access("state_dict")
        if reason := self._core.status.unfinished:
            warnings.warn(f"This state is not whole: {reason}", stacklevel=2)

        def complete(_: object, saved: dict[str, Any]) -> None:
            export.complete(saved, self._core, Tables.of(self))

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy, unrounded. A checkpoint that does not fit raises and changes nothing.

        Args:
            state_dict: a checkpoint of this optimizer in any precision, or of a peer's with the
                same rule.
        """
        self._core.finish_hidden()
        self._core.status.refuse_inside_block("load_state_dict")
        loader = Loader(self._core)
        with (
            interrupts.deferred(),
            self.register_load_state_dict_pre_hook(loader.take),
            self.register_load_state_dict_post_hook(loader.install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @entry_point
    def torch_state_dict(self, device: torch.device | str | None = None) -> dict[str, Any]:
        """A state dict for torch.optim: a copy with float32 buffers, and no masters or averages.

        Args:
            device: where to put the buffers, one by one. By default each stays on its device.
        """
        return export.for_torch(self.state_dict(), self._core, Tables.of(self), device)

    @entry_point
    def state_of(self, param: Tensor) -> dict[str, Tensor]:
        """Float32 copies of the parameter's buffers under torch's names, whatever their format.

        They are wider if `param` is. A parameter that has no state yet has no buffers.

        Args:
            param: one of this optimizer's parameters.

        >>> from fused_optim import FusedLion
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = FusedLion([weight], betas=(0.9, 0.75), state_dtype="bfloat16")
        >>> weight.grad = torch.tensor([2.0, -1.0])
        >>> optimizer.step()
        >>> optimizer.state_of(weight)
        {'exp_avg': tensor([ 0.5000, -0.2500])}
        """
        return by_hand.state_of(self._core, Tables.of(self), param)

    @entry_point
    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of the weights that the next step starts from; wider if `param` is.

        Args:
            param: one of this optimizer's parameters.
        """
        self._core.check_access("master_weight")
        return by_hand.master_weight(self._core, Tables.of(self), param)

    @entry_point
    def set_master_weight(self, param: Tensor, value: Tensor) -> None:
        """Sets the parameter, and its master if its group keeps one, from float32 weights.

        If a master is needed and there is none yet, this calls `init_state` first.

        Args:
            param: one of this optimizer's parameters.
            value: the new weights. For a DTensor it has the same placements, or is the whole
                tensor.

        >>> from fused_optim import FusedAdamW
        >>> weight = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
        >>> optimizer = FusedAdamW([weight], master_weights=True)
        >>> optimizer.set_master_weight(weight, torch.tensor([1.001]))
        >>> weight.item(), optimizer.master_weight(weight)
        (1.0, tensor([1.0010]))
        """
        by_hand.set_master_weight(self._core, Tables.of(self), param, value)

    @entry_point
    def ema_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of the parameter's average under `ema_decay`; wider if `param` is.

        Args:
            param: one of this optimizer's parameters.
        """
        return averages.ema_weight(self._core, Tables.of(self), param)

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the parameters hold their averages, and after which they are restored.

        Stepping, saving or loading the optimizer inside the block raises. The model's buffers, such
        as BatchNorm's, are not averaged.

        >>> from fused_optim import FusedSGD
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = FusedSGD([weight], lr=1.0, ema_decay=0.75)
        >>> weight.grad = torch.ones(1)
        >>> optimizer.step()
        >>> with optimizer.ema_weights():
        ...     weight.item()
        0.75
        >>> weight.item()
        0.0
        """
        return interrupts.Shielded(averages.ema_weights(self._core, Tables.of(self)))

    @entry_point
    def init_state(self) -> None:
        """Makes the state of every trainable parameter, and counts no step.

        State that exists keeps its values.
        """
        by_hand.init_state(self._core, Tables.of(self))

    def memory_report(self) -> report.MemoryReport:
        """The bytes of state that this process holds: in all, per element, and by place and key.

        Gradients that are offloaded count too, under the key "grad".
        """
        core = self._core
        gradients = core.gradients.memories() if core.gradients else {}
        staging = core.placement.staging
        return report.memory_report(self.state, gradients, staging.host_bytes if staging else 0)

    def cost_report(self) -> traffic.CostReport:
        """How many passes over the elements a step makes, and how many bytes those read and write.

        It counts every trainable parameter, and the pass that takes the gradients' norm if there is
        one. It leaves out state for rows and columns, and Muon's matrix products.

        >>> from fused_optim import FusedAdamW
        >>> FusedAdamW([torch.ones(10, requires_grad=True)], max_grad_norm=1.0).cost_report()
        {'passes': 2, 'bytes': 320, 'bytes_per_element': 32.0}
        """
        chosen = self._core.settings
        takes_norm = bool(chosen.max_grad_norm or chosen.looks_at_the_norm)
        return traffic.cost_report(self._core.store, Tables.of(self), takes_norm, chosen.statistics)

    if not TYPE_CHECKING:  # which would then allow any attribute

        def __setattr__(self, name: str, value: object) -> None:
            if name == "statistics" and isinstance(value, bool):
                raise AttributeError("statistics is a method. Set collects_statistics instead")
            is_table = name in predecessor.TABLES
            if is_table:
                predecessor.follow(self)
            super().__setattr__(name, value)
            if is_table:
                predecessor.pass_on(self)

    def __getstate__(self) -> dict[str, Any]:
        self._core.check_access("pickle or copy")
        return {**super().__getstate__(), **pickles.pickled(self._core, Tables.of(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, counts = dict(state), functools.partial(self._counts, self._spec)
        if core := pickles.take_core(state, type(self).__name__, counts):
            self._core = core
        super().__setstate__(state)
        predecessor.pass_on(self)
        if self._core.gradients:  # load_state_dict comes here too, with new tables
            self._core.gradients.follow(Tables.of(self))

    def __copy__(self: _Self) -> _Self:
        return self._copy_into(type(self).__new__(type(self)), self.__getstate__())

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        return self._copy_into(twin, copy.deepcopy(self.__getstate__(), memo))

    def _copy_into(self, twin: _Self, state: dict[str, Any]) -> _Self:
        """Unlike a pickle, a copy keeps the process group."""
        twin.__setstate__(state)
        twin._core.settings = self._core.settings
        twin._core.lacks_norm_group = self._core.lacks_norm_group
        return twin

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """What torch.amp.GradScaler looks for."""
        chosen = self._core.settings
        # Without the step's help, a scaler would keep a rank that overflows out of the collectives,
        # and would not say why it finds no gradients after step_in_backward.
        needs_help = chosen.norm_group is not None or _has_no_gradients_left(self)
        if chosen.fuse_grad_scaler is None:  # nor would it let us count or measure a step it skips
            needs_help |= bool(
                chosen.looks_at_the_norm or chosen.statistics or self._core.has_paused_statistics
            )
        if needs_help and torch_scalers.calling_scaler():
            return True
        if chosen.fuse_grad_scaler is not None:
            return chosen.fuse_grad_scaler
        return any(param.dtype == torch.float16 for param in Tables.of(self).params())


def core_of(optimizer: FusedOptimizer) -> Core:
    """For subclasses that report or ask for more than the base class does."""
    return optimizer._core


def spec_of(cls: type[FusedOptimizer]) -> RuleSpec:
    return cls._spec


def overflowed(optimizer: FusedOptimizer) -> Tensor:
    """For a GradScaler, whose scale must not shrink for a spike."""
    outcome = optimizer._core.status.outcome
    return outcome.overflowed if outcome else optimizer.step_skipped


def evaluate(closure: Callable[[], float] | None) -> float | None:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


@entry_point
def update(optimizer: FusedOptimizer, request: StepRequest = _PLAIN_REQUEST) -> None:
    """Takes a step, with the scaling of any GradScaler that is calling it."""
    core, scaled, attributes = optimizer._core, _scaled.get(), vars(optimizer)
    if predecessor.KEY in attributes:
        predecessor.follow(optimizer)
    if _may_only_make_state(optimizer) and torch_internals.is_stepping_only_to_make_state():
        optimizer.init_state()
        return
    if core.trainers_limit is not None:
        request, core.trainers_limit = request._replace(trainers_limit=core.trainers_limit), None
    if core.unclipped is not None:
        request, core.unclipped = request._replace(unclipped=core.unclipped), None
    scaler = None
    if scaled and scaled[0] is core:
        request = request._replace(scaling=scaled[1])
    elif "found_inf" in attributes or "grad_scale" in attributes:  # torch's scaler sets these
        scale, overflow = attributes.get("grad_scale"), attributes.get("found_inf")
        if torch_scalers.is_sharded(scaler := torch_scalers.calling_scaler()):
            overflow = torch_scalers.overflow_of_all_ranks(scaler, overflow)
        request = request._replace(scaling=Scaling(1.0 if scale is None else scale, overflow))
    try:
        if request.scaling is not _PLAIN_REQUEST.scaling and _has_no_gradients_left(optimizer):
            core.status.mark_unfinished("step_in_backward took a step on scaled gradients")
            checks.refuse(f"{checks.SCALED}. The block has used the scaled gradients already")
        take_step(core, Tables.of(optimizer), request)
    except BaseException:
        # torch's scaler would leave these behind, and multiply the next scale by this one.
        for name in ("grad_scale", "found_inf"):
            attributes.pop(name, None)
        raise
    if scaler and (core.settings.norm_group is not None or torch_scalers.is_sharded(scaler)):
        torch_internals.record_overflow(scaler, optimizer, overflowed(optimizer))
    may_skip = core.settings.looks_at_the_norm or request.scaling is not _PLAIN_REQUEST.scaling
    outcome = core.status.outcome
    if outcome and (may_skip or outcome.grad_norm is not None or core.has_told_a_wrapper):
        core.has_told_a_wrapper = accelerate_wrapper.report(optimizer, outcome, may_skip)


def _may_only_make_state(optimizer: FusedOptimizer) -> bool:
    """Reading the stack to find out would take too long for every step."""
    rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
    return not optimizer.state or (type(rate) is float and rate == 0)


def _has_no_gradients_left(optimizer: FusedOptimizer) -> bool:
    """Whether step_in_backward has freed them all."""
    was_in_backward = optimizer._core.status.was_in_backward
    return was_in_backward and all(param.grad is None for param in Tables.of(optimizer).params())


@contextlib.contextmanager
def scaled_by(optimizer: FusedOptimizer, scaling: Scaling) -> Iterator[None]:
    """Any step of this optimizer inside the block takes that scaling."""
    token = _scaled.set((optimizer._core, scaling))
    try:
        yield
    finally:
        _scaled.reset(token)
