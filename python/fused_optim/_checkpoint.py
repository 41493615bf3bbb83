"""Loading a state dict exactly. torch's own loader rounds state to the parameter's dtype."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import (
    _formats,
    _groups,
    _peer_checkpoints,
    _precision,
    _settings,
    _state,
    _state_checks,
    _tensors,
)

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer

# Group keys that betray the optimizer that saved them, unless ours has them too.
_TELLTALES = {
    "amsgrad": "Adam",
    "centered": "RMSprop",
    "d": "Adafactor",
    "etas": "Rprop",
    "grad_averaging": "LAMB",
    "initial_accumulator_value": "Adagrad",
    "lambd": "ASGD",
    "line_search_fn": "LBFGS",
    "max_coeff": "DeepSpeed's FusedLamb",
    "momentum_decay": "NAdam",
    "ns_steps": "Muon",
    "dampening": "SGD",
    "nesterov": "SGD",
    "rho": "Adadelta",
    "betas": "an Adam-like optimizer",
}


def check_kinship(optimizer: "FusedOptimizer", saved: Mapping[str, Any], index: int) -> None:
    for key, owner in _TELLTALES.items():
        if (
            key in saved
            and key not in optimizer.param_groups[index]
            and key not in optimizer.defaults
        ):
            raise ValueError(
                f"the checkpoint's group {index} has {key!r}, so it is from {owner}; "
                f"{type(optimizer).__name__} cannot load it"
            )


class Loader:
    """A pair of hooks that takes the state around `torch.optim.Optimizer.load_state_dict`."""

    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self._optimizer = optimizer
        self._entries: list[tuple[Tensor, _groups.Group, _formats.Format, _state.Entry]] = []
        self._others: dict[Any, Any] = {}
        self._old_state: dict[Any, Any] = {}

    def take(self, _: object, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Checks everything, keeps the state, and leaves torch only the groups."""
        groups = self._optimizer.param_groups
        saved_groups, saved_state = _parts_of(state_dict, groups)
        merged = [self._merge(index, saved) for index, saved in enumerate(saved_groups)]

        others = dict(saved_state)
        for group_index, group in enumerate(merged):
            entries = [saved_state.get(key, {}) for key in group["params"]]
            entries = [dict(entry) if isinstance(entry, Mapping) else entry for entry in entries]
            self._optimizer._import_counts(group, [e for e in entries if e and isinstance(e, dict)])
            for index, (key, entry) in enumerate(zip(group["params"], entries, strict=True)):
                others.pop(key, None)
                if entry != {}:
                    what = _groups.describe(groups[group_index], group_index, index)
                    param = groups[group_index]["params"][index]
                    self._take_entry(param, group, entry, f"{what} in the checkpoint")
        self._others = copy.deepcopy(others)
        self._old_state = dict(self._optimizer.state)
        return {**state_dict, "state": {}, "param_groups": merged}

    def install(self, _: object) -> None:
        """Copies parameter by parameter, each replacing its old state, to need little memory."""
        ids = [int(saved.get(_formats.RANDOM_ID, -1)) for *_, saved in self._entries]
        self._optimizer._next_random_id = 1 + max(ids, default=-1)
        # Only a lack of memory or of disk, or Ctrl-C, can stop this.
        self._optimizer._unfinished = "load_state_dict was stopped midway"
        for param, group, format, saved in self._entries:
            self._optimizer.state[param] = self._own_entry(param, group, format, saved)
        self._optimizer.state.update(self._others)
        self._optimizer._unfinished = None

    def _take_entry(self, param: Tensor, group: _groups.Group, entry: Any, what: str) -> None:
        schema = self._optimizer._schema.for_group(group)
        if isinstance(entry, dict) and "master_param" not in schema.buffers:
            _peer_checkpoints.convert_master(entry, param, what)
        _state_checks.check_entry(entry, param, schema, self._optimizer._needs_count(group), what)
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
        optimizer._check_saved_group(saved, index)
        given = dict(saved)
        _settings.drop_from(given)
        given.pop("differentiable", None)
        _groups.normalize(given, optimizer.defaults)
        for key in (*_precision.KEYS, *optimizer._kept_on_load):
            given.pop(key, None)
        # A CUDA graph follows a learning rate only while that is on the GPU.
        if isinstance(given.get("lr"), Tensor) and isinstance(current["lr"], Tensor):
            given["lr"] = given["lr"].to(current["lr"].device)
        merged = {**current, **given}
        if "step" not in given:  # a count belongs to the state that is being replaced
            merged.pop("step", None)
        optimizer._schema.check(merged, optimizer.defaults, index)
        return merged

    def _own_entry(
        self, param: Tensor, group: _groups.Group, format: _formats.Format, saved: _state.Entry
    ) -> _state.Entry:
        optimizer, schema = self._optimizer, self._optimizer._schema.for_group(group)
        old = self._old_state.pop(param, {})
        home = optimizer._home_of(param, group)
        builder = _state.Builder(param, saved, schema, lambda key: saved[key] is old.get(key), home)
        names = _formats.buffers_in(saved, schema.buffers)
        count = optimizer._loaded_step_count(saved, group)
        entry = builder.build(format, names, count, optimizer._new_random_id)
        optimizer._note_home(param, home, entry)

        ours = _formats.keys_of(schema.buffers)
        return entry | {key: value for key, value in saved.items() if key not in ours}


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
