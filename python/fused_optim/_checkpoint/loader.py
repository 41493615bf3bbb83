"""Loading a state dict exactly. torch's own loader rounds state to the parameter's dtype."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._options import offload, settings
from .._options.common import PRECISION_KEYS
from .._options.groups import Group, describe, normalize
from .._options.tables import Tables
from .._state import checks, formats
from .._state.builder import Entry
from .._state.random_ids import RandomIds
from .._step.core import Core
from .._tensors import layouts
from . import bitsandbytes, deferred, foreign, peers


class Loader:
    """A pair of hooks that takes the state around `torch.optim.Optimizer.load_state_dict`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._entries: list[tuple[Tensor, Group, Entry]] = []
        self._others: dict[Any, Any] = {}
        self._old_state: dict[Any, Any] = {}

    def take(self, optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Checks everything, keeps the state, and leaves torch only the groups."""
        merged = self.check(Tables.of(optimizer), state_dict)
        # From here on, only a lack of memory or a fault of the disk can stop the load.
        self._core.status.mark_unfinished("load_state_dict was stopped midway")
        return {**state_dict, "state": {}, "param_groups": merged}

    def check(self, tables: Tables, state_dict: dict[str, Any]) -> list[Group]:
        """Raises unless the checkpoint fits, and returns the groups as they will be."""
        core = self._core
        core.placement.check_process()
        core.placement.check_directory()
        saved_groups, saved_state = _parts_of(state_dict, tables.groups)
        merged = [self._merge(tables, index, saved) for index, saved in enumerate(saved_groups)]

        others = dict(saved_state)
        saved = [[_own_dict(saved_state.get(key, {})) for key in g["params"]] for g in merged]
        started = [[entry for entry in each if entry and isinstance(entry, dict)] for each in saved]
        core.counts.import_saved(list(zip(merged, started, strict=True)))
        for at, (group, live) in enumerate(zip(merged, tables.groups, strict=True)):
            if any(formats.RANDOM_ID in entry for entry in started[at]):
                _restore_unsaved(group, saved_groups[at], {"seed": 0})
            for index, (key, entry) in enumerate(zip(group["params"], saved[at], strict=True)):
                others.pop(key, None)
                if entry != {}:
                    what = f"{describe(live, at, index)} in the checkpoint"
                    self._take_entry(tables, live["params"][index], group, entry, what)
            foreign.check_lookalikes(core, saved_groups[at], at)
        self._others, self._old_state = copy.deepcopy(others), dict(tables.state)
        return copy.deepcopy(merged)  # torch will too, and must not be the one that fails

    def install(self, optimizer: torch.optim.Optimizer) -> None:
        """Copies parameter by parameter, each replacing its old state, to need little memory."""
        core, tables = self._core, Tables.of(optimizer)
        core.counts.restore(tables)
        entries = [*(entry for *_, entry in self._entries), *self._others.values()]
        random_ids = RandomIds(entries, tables.params())
        for param, group, entry in self._entries:
            saved = {key: deferred.resolved(value) for key, value in entry.items()}
            if peers.KEY not in core.spec.buffers:
                peers.convert_master(saved, param)
            core.store.load(param, group, tables, random_ids, saved, self._old_state.pop(param, {}))
        core.store.load_others(tables, self._others)
        core.status.mark_whole()

    def _take_entry(
        self, tables: Tables, param: Tensor, group: Group, entry: Any, what: str
    ) -> None:
        core, schema = self._core, self._core.spec.schema.for_group(group)
        core.spec.check_param(param, group, tables.defaults, what)
        if isinstance(entry, dict):
            bitsandbytes.convert(entry, group, schema, what)
        shown = deferred.with_stand_ins(entry) if isinstance(entry, dict) else entry
        checks.check_entry(shown, param, schema, core.counts.is_needed(group), what)
        if peers.KEY not in core.spec.buffers:
            peers.check_master(shown, param, what)
        foreign.check_entry(core, entry, what)
        if entry.get("step") is not None:
            checks.check_count(entry["step"], what)
        formats.format_for(param, core.store.precision_of(group, tables), what)
        device = core.store.locate(param, group, tables).device
        for key in entry.keys() - formats.keys_of(schema.buffers) - {peers.KEY}:
            entry[key] = _copy_of_unknown(entry[key], device, f"{key!r} of {what}")
        self._entries.append((param, group, entry))

    def _merge(self, tables: Tables, index: int, saved: Mapping[str, Any]) -> Group:
        """The group after the load: the checkpoint's options, over those of the optimizer."""
        spec, defaults = self._core.spec, tables.defaults
        live, given = tables.groups[index], dict(saved)
        if spec.falls_back(given) != spec.falls_back(live):
            raise ValueError(f"group {index} uses Muon here or in the checkpoint, but not in both")
        foreign.check_group(self._core, given, {*live, *defaults}, index)
        spec.adapt_saved_group(given, index)
        for key in (*settings.KEYS, *(offload.KEYS - defaults.keys()), "differentiable"):
            given.pop(key, None)
        normalize(given, defaults, is_edited=True)
        for key in (*PRECISION_KEYS, *spec.kept_on_load):
            given.pop(key, None)
        # A CUDA graph follows a learning rate only while that is on the GPU.
        if isinstance(given.get("lr"), Tensor) and isinstance(live["lr"], Tensor):
            given["lr"] = given["lr"].to(live["lr"].device)
        merged = {k: v for k, v in live.items() if k not in self._core.counts.group_keys} | given

        # The peers' groups lack some of our keys or have this one, and never save certain options.
        if saved.keys() >= set(spec.always_saved) and "max_grad_norm" not in saved:
            kept = (*PRECISION_KEYS, "seed", "ema_decay")
            optional = {key: value for key, value in spec.optional.items() if key not in kept}
            _restore_unsaved(merged, given, optional)
        spec.schema.check(merged, defaults, index)
        return merged


def _own_dict(entry: Any) -> Any:
    return dict(entry) if isinstance(entry, Mapping) else entry


def _restore_unsaved(group: Group, saved: Mapping[str, Any], unsaved: Mapping[str, Any]) -> None:
    """An option that is saved only when it is not at its default was at that default."""
    group.update({key: unsaved[key] for key in (unsaved.keys() & group.keys()) - saved.keys()})


def _copy_of_unknown(value: Any, device: torch.device, what: str) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
        layouts.check_readable(value, what, anywhere=True)
    return value.detach().to(device, copy=True)


def _parts_of(
    state_dict: dict[str, Any], groups: list[Group]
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
