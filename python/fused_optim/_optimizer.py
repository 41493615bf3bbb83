"""The torch.optim.Optimizer behaviour that every optimizer here shares."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import required

from . import (
    _C,
    _export,
    _foreign_checkpoints,
    _formats,
    _groups,
    _hooks,
    _in_backward,
    _interrupts,
    _peer_checkpoints,
    _placement,
    _precision,
    _settings,
    _shards,
    _state,
    _tensors,
)
from ._checkpoint import Loader
from ._entry import entry_point
from ._home import Home
from ._param_index import ParamIndex
from ._placement import Placement
from ._step import Outcome, Scaling, take_step

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Betas = tuple[float, float] | tuple[Tensor, Tensor]

_P = ParamSpec("_P")
_R = TypeVar("_R")


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule's schema, and turns its arguments into defaults and settings."""

    _schema: ClassVar[_C.Schema]
    # Whether the rule takes norms of each tensor, and so reports a ratio for each.
    _measures: ClassVar[bool] = False
    # Whether each element's update depends on nothing but that element.
    _is_elementwise: ClassVar[bool] = True
    # What master_weights=None means.
    _master_by_default: ClassVar[bool] = False
    # Group keys that a checkpoint does not overrule.
    _kept_on_load: ClassVar[tuple[str, ...]] = ()
    # Options that the groups have, and so save, only when they differ from these values.
    _unsaved_defaults: ClassVar[Mapping[str, Any]] = MappingProxyType(
        {"maximize": False, "differentiable": False}
    )

    # None if all state stays beside its parameters.
    _placement: Placement | None = None
    _outcome: Outcome | None = None
    # Outcomes that a capture made or replaced, where a later step could not safely free them.
    _kept_for_graphs: tuple[Outcome | None, ...] = ()
    _scaling: Scaling | None = None
    _has_warned = False
    _is_in_backward = False
    # Why the last step or load reached only some parameters; None if it reached all.
    _unfinished: str | None = None
    _is_constructed = False

    def __init__(
        self, params: Params, defaults: _groups.Group, settings: _settings.Settings
    ) -> None:
        _groups.normalize(defaults, defaults)
        given = {key: 0.0 if value is required else value for key, value in defaults.items()}
        self._schema.check(given, given, 0)
        self._itself = weakref.ref(self)
        self._settings = settings
        self._param_index = ParamIndex()
        super().__init__(params, defaults)
        self._is_constructed = True
        self._adopt_group_keys()

    @property
    def grad_norm(self) -> Tensor | None:
        """The L2 norm of the last step's gradients, unscaled and unclipped; None if not taken."""
        outcome = self._original._outcome
        return outcome.grad_norm if outcome else None

    @property
    def step_skipped(self) -> Tensor:
        """A 0-d bool tensor: whether the last step changed nothing because of an overflow."""
        outcome = self._original._outcome
        return outcome.skipped if outcome else torch.zeros((), dtype=torch.bool)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient, and returns the closure's result."""
        loss = self._evaluate(closure)
        self._update()
        return loss

    def step_in_backward(self) -> contextlib.AbstractContextManager[None]:
        """A block in which backward takes the step, and frees each gradient once it is used.

        It gives the bits of `step()`, and counts as one for hooks and schedulers. Earlier
        micro-batches run before the block. Options that need all gradients at once are refused.

        >>> from fused_optim import FusedSGD
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = FusedSGD([weight], lr=0.25)
        >>> with optimizer.step_in_backward():
        ...     weight.sum().backward()
        >>> weight.detach(), weight.grad
        (tensor([0.7500, 0.7500]), None)
        """
        return _in_backward.step_in_backward(self._original)

    @staticmethod
    def profile_hook_step(func: Callable[_P, _R]) -> Callable[_P, _R]:
        return _hooks.around(func)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self = self._original
        if isinstance(param_group, dict):
            _groups.normalize(param_group, self.defaults)
        # Hide the existing groups from torch, whose duplicate check is quadratic; ours runs below.
        groups = self.param_groups
        try:
            self.param_groups = []
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        self._check_new_group(param_group)
        groups.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        self = self._original
        if self._unfinished:
            warnings.warn(f"This state is not whole: {self._unfinished}", stacklevel=2)
        with self.register_state_dict_post_hook(_export.make_plain, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy, unrounded. A checkpoint that does not fit raises and changes nothing."""
        self = self._original
        if self._is_in_backward:
            raise RuntimeError("load_state_dict cannot be called inside step_in_backward")
        loader = Loader(self)
        with (
            _interrupts.deferred(),
            self.register_load_state_dict_pre_hook(loader.take),
            self.register_load_state_dict_post_hook(loader.install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @entry_point
    def torch_state_dict(self, device: torch.device | str | None = None) -> dict[str, Any]:
        """A state dict for torch.optim: a copy with plain float32 buffers, and no masters.

        The buffers stay on their devices, or go one by one to `device`.
        """
        return _export.torch_state_dict(self._original, device)

    @entry_point
    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of the weights that the next step starts from; wider if `param` is."""
        entry = self.state.get(param, {})
        group = self._param_index.group_of(param, self.param_groups)
        if group is None and not entry:
            raise ValueError("master_weight was given a tensor that this optimizer does not have")
        _tensors.check_readable(_shards.local_part(param), "the parameter", anywhere=True)
        has_master = bool(self._precision_of(group or {}).master)
        builder = _state.Builder(param, entry, self._schema, lambda _: True, Home.beside(param))
        return builder.master_weight(has_master)

    def memory_report(self) -> _export.MemoryReport:
        """The bytes of state that this process holds: in all, per element, and by place and key."""
        return _export.memory_report(self._original)

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_settings", "_placement", "_has_warned", "_unfinished")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in ours}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("_next_random_id", None)  # pickles of 0.1.0 have it
        self._itself = weakref.ref(self)
        self._param_index, self._is_constructed = ParamIndex(), True

    @property
    def _original(self) -> "FusedOptimizer":
        """Fabric's wrapper takes our class, and hands on only reads of what the class lacks."""
        return self._itself() or self

    @staticmethod
    def _evaluate(closure: Callable[[], float] | None) -> float | None:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """What torch.amp.GradScaler looks for."""
        if self._settings.fuse_grad_scaler is not None:
            return self._settings.fuse_grad_scaler
        return any(p.dtype == torch.float16 for g in self.param_groups for p in g["params"])

    def _step_count(self, entry: Mapping[str, Any], group: _groups.Group) -> Tensor | float:
        """The count to go on from, when a parameter's state is made or mended."""
        step: Tensor | float | None = entry.get("step")
        if step is not None:
            return step
        is_imported = _formats.buffers_in(entry, self._schema.buffers) and not self._needs_count(
            group
        )
        return 1.0 if is_imported else 0.0

    def _needs_count(self, group: _groups.Group) -> bool:
        """Whether buffers mean nothing without their step count."""
        return True

    def _initial_values(self, group: _groups.Group) -> dict[str, float]:
        """Of the buffers that do not start at zero."""
        return {}

    def _check_param(self, param: Tensor, group: _groups.Group, what: str) -> None:
        """Raises if the rule cannot take it."""

    def _fixed_options(self, group: _groups.Group) -> _groups.Group:
        """Other optimizers' options that this rule does not read, and the values it acts by."""
        return {}

    def _buffers_of_any_group(self) -> tuple[str, ...]:
        return self._schema.buffers

    def _read_saved_group(self, saved: _groups.Group, index: int) -> None:
        """Raises if a key shows another optimizer. It may change the group, which is a copy."""
        own = {*self.param_groups[index], *self.defaults}
        _foreign_checkpoints.check_group(type(self), saved, own, index)

    def _check_saved_rule(self, saved: Mapping[str, Any], index: int) -> None:
        """Raises for another optimizer that no single key of its groups or state has shown."""
        _foreign_checkpoints.check_is_not_radam(type(self), saved, index)

    def _import_counts(self, groups: list[tuple[_groups.Group, list[_state.Entry]]]) -> None:
        """May change a checkpoint's groups and their entries, which are copies."""
        for group, entries in groups:
            if self._needs_count(group):
                _peer_checkpoints.move_counts(group, entries)

    def _loaded_step_count(self, entry: Mapping[str, Any], group: _groups.Group) -> Tensor | float:
        return self._step_count(entry, group)

    def _as_torch_keeps_it(self, entry: _state.Entry) -> _state.Entry:
        return entry

    def _unless_default(self, **options: Any) -> _groups.Group:
        return _groups.unless_default(self._unsaved_defaults, **options)

    def _precision_of(self, group: _groups.Group) -> _precision.Precision:
        return _precision.of_group(group, self.defaults, self._master_by_default)

    def _warn_if_updates_are_lost(
        self, precision: _precision.Precision, dtype: torch.dtype
    ) -> None:
        if not self._has_warned and precision.loses_updates_unasked(dtype):
            warnings.warn(f"{type(self).__name__}: {_precision.LOST_UPDATES}", stacklevel=1)
            self._has_warned = True

    def _check_new_group(self, group: _groups.Group) -> None:
        groups = self.param_groups
        self._schema.check(group, self.defaults, len(groups))
        named = "param_names" in group
        if groups and named != ("param_names" in groups[0]):
            raise ValueError(
                "all optimizer param groups should be with/without names. cannot add param group "
                f"{'with' if named else 'without'} names to the optimizer"
            )
        if self._is_constructed:
            self._settings.check_new_group(group)
        self._check_placement_keys(group, len(groups))
        for key, value in self._fixed_options(group).items():
            has_no_effect = key == "decoupled_weight_decay" and not group["weight_decay"]
            if group.get(key, value) != value and not has_no_effect:
                raise ValueError(
                    f"group {len(groups)} has {key}={group[key]!r}, but {type(self).__name__} "
                    f"can only do {key}={value}"
                )
        if self._param_index.has_any(group["params"], groups):
            raise ValueError("some parameters appear in more than one parameter group")

        precision = self._precision_of(group)
        for index, param in enumerate(group["params"]):
            if param.requires_grad:
                _formats.format_for(param, precision, _groups.describe(group, len(groups), index))
                self._warn_if_updates_are_lost(precision, param.dtype)

    def _check_placement_keys(self, group: _groups.Group, index: int) -> None:
        """ZeroRedundancyOptimizer repeats the constructor's keywords in each group."""
        keys = sorted((group.keys() & _placement.KEYS) - self.defaults.keys())
        if keys and not (self._placement and self._placement.has_options_of(group)):
            raise ValueError(
                f"group {index} has {' and '.join(keys)}, which a group cannot choose: give that "
                "to the constructor of CPUAdam, CPUAdamW or HybridAdam"
            )

    def _adopt_group_keys(self) -> None:
        for index, group in enumerate(self.param_groups):
            self._check_placement_keys(group, index)
            if not group.keys().isdisjoint(_groups.DECAY_ALIASES):
                _groups.normalize(group, self.defaults, is_edited=True)
        self._settings = self._settings.adopt_from(self.param_groups)

    def _home_of(self, param: Tensor, group: _groups.Group) -> Home:
        placement = self._placement
        return placement.home_of(self, param, group) if placement else Home.beside(param)

    def _note_home(self, param: Tensor, home: Home, built: Mapping[str, Tensor]) -> None:
        if self._placement:
            self._placement.record(param, home, built)

    def _begin_step(self) -> None:
        if self._is_in_backward:
            raise RuntimeError("step_in_backward takes the step itself: take no other inside it")
        if reason := self._unfinished:
            self._unfinished = None
            raise RuntimeError(
                f"The optimizer is not whole: {reason}. Load a checkpoint, or step again to go on "
                "from here"
            )
        if self._placement:
            self._placement.check_process()

    def _end_step(self) -> None:
        """After a whole step, in backward or not."""

    @entry_point
    def _update(self, divisor: float | None = None) -> None:
        """The gradients are divided by `divisor` as well as by a GradScaler's scale."""
        try:
            self._begin_step()
            scaling = self._scaling or self._scaling_from_torch()
            take_step(self, scaling if divisor is None else scaling.divided_by(divisor))
            self._end_step()
        except BaseException:
            # torch's GradScaler would leave these behind, and multiply the next scale by this one.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise

    def _scaling_from_torch(self) -> Scaling:
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return Scaling(1.0 if scale is None else scale, found_inf)
