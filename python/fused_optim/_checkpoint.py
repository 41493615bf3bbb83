"""Loading a state dict exactly. torch's own loader rounds state to the parameter's dtype."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import (
    _foreign_checkpoints,
    _formats,
    _groups,
    _peer_checkpoints,
    _placement,
    _precision,
    _settings,
    _state,
    _state_checks,
    _tensors,
)
from ._random_ids import RandomIds

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer


class Loader:
    """A pair of hooks that takes the state around `torch.optim.Optimizer.load_state_dict`."""

    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self._optimizer = optimizer
        self._entries: list[tuple[Tensor, _groups.Group, _formats.Format, _state.Entry]] = []
        self._random_ids = RandomIds(())
        self._others: dict[Any, Any] = {}
        self._old_state: dict[Any, Any] = {}

    def take(self, _: object, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Checks everything, keeps the state, and leaves torch only the groups."""
        if placement := self._optimizer._placement:
            placement.check_process()
            placement.check_directory()
        groups = self._optimizer.param_groups
        saved_groups, saved_state = _parts_of(state_dict, groups)
        merged = [self._merge(index, saved) for index, saved in enumerate(saved_groups)]

        others = dict(saved_state)
        saved = [[_own_dict(saved_state.get(key, {})) for key in g["params"]] for g in merged]
        started = [[entry for entry in each if entry and isinstance(entry, dict)] for each in saved]
        self._optimizer._import_counts(list(zip(merged, started, strict=True)))
        for group_index, (group, entries) in enumerate(zip(merged, saved, strict=True)):
            if any(_formats.RANDOM_ID in entry for entry in started[group_index]):
                _restore_unsaved(group, saved_groups[group_index], {"seed": 0})
            for index, (key, entry) in enumerate(zip(group["params"], entries, strict=True)):
                others.pop(key, None)
                if entry != {}:
                    what = _groups.describe(groups[group_index], group_index, index)
                    param = groups[group_index]["params"][index]
                    self._take_entry(param, group, entry, f"{what} in the checkpoint")
            self._optimizer._check_saved_rule(saved_groups[group_index], group_index)
        self._others = copy.deepcopy(others)
        self._random_ids = RandomIds([*(entry for *_, entry in self._entries), *others.values()])
        self._old_state = dict(self._optimizer.state)
        merged = copy.deepcopy(merged)  # torch will too, and must not be the one that fails
        # From here on, only a lack of memory or of disk can stop the load.
        self._optimizer._unfinished = "load_state_dict was stopped midway"
        return {**state_dict, "state": {}, "param_groups": merged}

    def install(self, _: object) -> None:
        """Copies parameter by parameter, each replacing its old state, to need little memory."""
        for param, group, format, saved in self._entries:
            self._optimizer.state[param] = self._own_entry(param, group, format, saved)
        self._optimizer.state.update(self._others)
        self._optimizer._unfinished = None

    def _take_entry(self, param: Tensor, group: _groups.Group, entry: Any, what: str) -> None:
        schema = self._optimizer._schema.for_group(group)
        if isinstance(entry, dict) and "master_param" not in schema.buffers:
            _peer_checkpoints.convert_master(entry, param, what)
        _state_checks.check_entry(entry, param, schema, self._optimizer._needs_count(group), what)
        own_buffers = self._optimizer._buffers_of_any_group()
        _foreign_checkpoints.check_entry(type(self._optimizer), entry, own_buffers, what)
        if entry.get("step") is not None:
            _state_checks.check_count(entry["step"], what)
        format = _formats.format_for(param, self._optimizer._precision_of(group), what)
        device = self._optimizer._home_of(param, group).device
        for key in entry.keys() - _formats.keys_of(schema.buffers):
            entry[key] = _copy_of_unknown(entry[key], device, f"{key!r} of {what}")
        self._entries.append((param, group, format, entry))

    def _merge(self, index: int, saved: Mapping[str, Any]) -> _groups.Group:
        optimizer = self._optimizer
        current = optimizer.param_groups[index]
        given = dict(saved)
        optimizer._read_saved_group(given, index)
        _settings.drop_from(given)
        for key in (given.keys() & _placement.KEYS) - optimizer.defaults.keys():
            del given[key]
        given.pop("differentiable", None)
        _groups.normalize(given, optimizer.defaults, is_edited=True)
        for key in (*_precision.KEYS, *optimizer._kept_on_load):
            given.pop(key, None)
        # A CUDA graph follows a learning rate only while that is on the GPU.
        if isinstance(given.get("lr"), Tensor) and isinstance(current["lr"], Tensor):
            given["lr"] = given["lr"].to(current["lr"].device)
        merged = {**current, **given}
        if self._has_every_option(saved):
            _restore_unsaved(merged, given, optimizer._unsaved_defaults)
        optimizer._schema.check(merged, optimizer.defaults, index)
        return merged

    def _has_every_option(self, saved: Mapping[str, Any]) -> bool:
        """False for the peers' groups, which leave some options to the constructor."""
        optional = {*self._optimizer._unsaved_defaults, *_precision.DEFAULTS}
        return self._optimizer.defaults.keys() - optional <= saved.keys() and (
            "max_grad_norm" not in saved
        )

    def _own_entry(
        self, param: Tensor, group: _groups.Group, format: _formats.Format, saved: _state.Entry
    ) -> _state.Entry:
        optimizer, schema = self._optimizer, self._optimizer._schema.for_group(group)
        old = self._old_state.pop(param, {})
        home = optimizer._home_of(param, group)
        builder = _state.Builder(param, saved, schema, lambda key: saved[key] is old.get(key), home)
        names = _formats.buffers_in(saved, schema.buffers)
        count = optimizer._loaded_step_count(saved, group)
        entry = builder.build(format, names, count, self._random_ids)
        optimizer._note_home(param, home, entry)

        ours = _formats.keys_of(schema.buffers)
        return entry | {key: value for key, value in saved.items() if key not in ours}


def _own_dict(entry: Any) -> Any:
    return dict(entry) if isinstance(entry, Mapping) else entry


def _restore_unsaved(
    group: _groups.Group, saved: Mapping[str, Any], unsaved: Mapping[str, Any]
) -> None:
    """An option that is saved only when it is not at its default was at that default."""
    group.update({key: unsaved[key] for key in (unsaved.keys() & group.keys()) - saved.keys()})


def _copy_of_unknown(value: Any, device: torch.device, what: str) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
        _tensors.check_readable(value, what, anywhere=True)
    return value.detach().to(device, copy=True)


def _parts_of(
    state_dict: dict[str, Any], groups: list[_groups.Group]
) -> tuple[Sequence[Mapping[str, Any]], Mapping[Any, Any]]:
    saved_groups, saved_state = state_dict.get("param_groups"), state_dict.get("state")
    if not isinstance(saved_groups, list | tuple) or not isinstance(saved_state, Mapping):
        raise ValueError("an optimizer's state dict has a 'state' dict and a 'param_groups' list")
    if len(saved_groups) != len(groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, not {len(groups)}"
        )
    for index, (saved, group) in enumerate(zip(saved_groups, groups, strict=True)):
        if not isinstance(saved, Mapping) or not isinstance(saved.get("params"), list | tuple):
            raise ValueError(f"the checkpoint's group {index} must be a dict with a 'params' list")
        if len(saved["params"]) != len(group["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {index} has {len(saved['params'])} parameters, "
                f"not {len(group['params'])}"
            )
    return saved_groups, saved_state
