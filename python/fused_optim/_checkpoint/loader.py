"""Loading a state dict exactly. torch's own loader rounds state to the parameter's dtype."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._options import offload
from .._options.common import INERT_KEYS, PRECISION_KEYS
from .._options.groups import OPTIONAL, Group, describe, normalize
from .._options.plain_values import is_unsaved
from .._options.rule_spec import NAME_KEY
from .._options.tables import Tables
from .._state import checks, counts, formats, gpu_room
from .._state.builder import Entry
from .._state.random_ids import RandomIds
from .._step.core import Core
from .._tensors import layouts
from . import bitsandbytes, captured, deferred, foreign, matching, notes, peers

_TORCHS_LOADER = "torch.distributed.checkpoint.load"
_OUR_LOADER = "fused_optim.distributed.load_optimizer"


class Loader:
    """A pair of hooks that takes the state around `torch.optim.Optimizer.load_state_dict`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._entries: list[tuple[Tensor, Group, Entry]] = []
        self._others: dict[Any, Any] = {}
        self._old_state: dict[Any, Any] = {}
        self._old_groups: list[Group] = []
        self._unfinished: str | None = None
        self._skips: dict[str, Any] | None = None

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
        advice = core.spec.regrouping_advice
        saved_groups, saved_state = matching.parts_of(state_dict, tables.groups, advice)
        noted = [notes.take(group) for group in saved_groups]
        self._unfinished = next((each.unfinished for each in noted if each.unfinished), None)
        self._skips = next((each.skips for each in noted if each.skips), None)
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
            _check_averages(started[at], noted[at], at)
            self._check_optional_buffers(tables, group, started[at], at)
            entries = dict(zip(live["params"], saved[at], strict=True))
            core.store.keep_masters(group, tables, entries)
        if core.status.is_captured:
            self._check_graph(tables, merged)
        self._old_groups = tables.groups
        self._others, self._old_state = copy.deepcopy(others), dict(tables.state)
        return copy.deepcopy(merged)  # torch will too, and must not be the one that fails

    def install(self, optimizer: torch.optim.Optimizer) -> None:
        """Copies parameter by parameter, each replacing its old state, to need little memory."""
        core, tables = self._core, Tables.of(optimizer)
        in_place = core.status.is_captured
        for new, old in zip(tables.groups, self._old_groups if in_place else (), strict=False):
            captured.keep_memory(new, old)
        core.counts.restore(tables)
        core.skips.restore(tables, self._skips)
        core.prepare_for_capture(tables)
        entries = [*(entry for *_, entry in self._entries), *self._others.values()]
        random_ids = RandomIds(entries, tables.params())
        for param, group, entry in self._entries:
            self._install_entry(tables, param, group, entry, random_ids)
        if in_place:
            self._reset_the_rest(tables, random_ids)
        core.store.load_others(tables, self._others)
        core.status.mark_whole()
        if self._unfinished:
            core.status.mark_unfinished(f"the checkpoint was saved after {self._unfinished}")

    def _install_entry(
        self, tables: Tables, param: Tensor, group: Group, entry: Entry, random_ids: RandomIds
    ) -> None:
        core, old = self._core, self._old_state.pop(param, {})
        saved = {key: deferred.resolved(value) for key, value in entry.items()}
        if peers.KEY not in core.spec.buffers:
            peers.convert_master(saved, param)
        with gpu_room.explaining(core.store, tables, param):
            core.store.load(param, group, tables, random_ids, saved, old)
        if core.status.is_captured:
            captured.keep_memory(tables.state[param], self._arrays_in(old))

    def _check_optional_buffers(
        self, tables: Tables, group: Group, entries: list[Entry], index: int
    ) -> None:
        """Those of amsgrad and of SGD's momentum, which torch's loader reads only if asked to."""
        wanted, known = (
            self._core.store.precision_of(each, tables).buffers_for(2)
            for each in (group, tables.groups[index])
        )
        used = [entry for entry in entries if entry.get("step")]
        for name in set(wanted) - set(known):
            if used and not any(formats.encodings_in(entry, name) for entry in used):
                raise ValueError(
                    f"the options of the checkpoint's group {index} call for {name!r}, which has "
                    f"been left behind, as {_TORCHS_LOADER} does for an optimizer with other "
                    f"options. Build the optimizer with the saved options, or use {_OUR_LOADER}"
                )

    def _check_graph(self, tables: Tables, merged: list[Group]) -> None:
        """Raises once if a graph that has captured the optimizer could not follow the load."""
        core = self._core
        keys = {*tables.defaults, *core.spec.optional, *OPTIONAL} - {*INERT_KEYS}
        changed = [
            key
            for live, group in zip(tables.groups, merged, strict=True)
            for key in captured.changed_constants(live, group, keys)
        ]
        for param, group, entry in self._entries:
            if old := self._arrays_in(tables.state.get(param, {})):
                format = core.store.loaded_format(param, group, tables, entry)
                changed += old.keys() ^ {array.key for array in format.arrays}
        if changed:
            core.status.is_captured = False
            raise RuntimeError(
                f"a CUDA graph has captured this optimizer, and its replays would not follow the "
                f"checkpoint's {min(changed)!r}. Nothing was loaded. Discard the graph, load the "
                "checkpoint again, and capture a new graph"
            )

    def _reset_the_rest(self, tables: Tables, random_ids: RandomIds) -> None:
        """A graph goes on using the state of a parameter for which the checkpoint has none."""
        store = self._core.store
        for group in tables.groups:
            for param in (each for each in group["params"] if self._old_state.get(each)):
                store.commit(store.stage(param, group, tables, random_ids, "a parameter"), tables)
                captured.keep_memory(tables.state[param], self._arrays_in(self._old_state[param]))

    def _arrays_in(self, entry: Entry) -> Entry:
        return {key: entry[key] for key in entry.keys() & formats.keys_of(self._core.spec.buffers)}

    def _take_entry(
        self, tables: Tables, param: Tensor, group: Group, entry: Any, what: str
    ) -> None:
        core, schema = self._core, self._core.spec.schema.for_group(group)
        core.spec.check_param(param, group, tables.defaults, what)
        if isinstance(entry, dict):
            core.spec.adapt_saved_entry(entry, param, group)
            peers.drop_what_torch_has_cast(entry, param)
            bitsandbytes.convert(entry, param, group, schema, what)
        shown = deferred.with_stand_ins(entry) if isinstance(entry, dict) else entry
        precision = core.store.precision_of(group, tables)
        checks.check_entry(shown, param, schema, precision, core.counts.is_needed(group), what)
        if peers.KEY not in core.spec.buffers:
            peers.check_master(shown, param, what)
        foreign.check_entry(core, entry, what)
        if entry.get("step") is not None:
            checks.check_count(entry["step"], what)
        formats.format_for(param, precision, what)
        device = core.store.locate(param, group, tables).device
        for key in (
            entry.keys() - formats.keys_of(schema.buffers) - {peers.KEY, *core.spec.other_arrays}
        ):
            entry[key] = _copy_of_unknown(entry[key], device, f"{key!r} of {what}")
        self._entries.append((param, group, entry))

    def _merge(self, tables: Tables, index: int, saved: Mapping[str, Any]) -> Group:
        """The group after the load: the checkpoint's options, over those of the optimizer."""
        spec, defaults = self._core.spec, tables.defaults
        live = tables.groups[index]
        given = {
            key: value for key, value in saved.items() if key not in live or not is_unsaved(value)
        }
        spec.respell(given)
        if spec.falls_back(given) != spec.falls_back(live):
            raise ValueError(
                f"group {index} uses Muon here or in the checkpoint, but not in both"
                + spec.regrouping_advice
            )
        foreign.check_group(self._core, given, {*live, *defaults, *spec.saved_if_not}, index)
        spec.adapt_saved_group(given, index)
        for key in (
            *self._core.setting_keys,
            *(offload.KEYS - defaults.keys()),
            "differentiable",
            NAME_KEY,
            "replicated",
        ):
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
            kept = (*PRECISION_KEYS, *INERT_KEYS, "seed", "ema_decay", "ema_warmup")
            optional = {key: value for key, value in spec.optional.items() if key not in kept}
            _restore_unsaved(merged, given, optional)
        spec.schema.check(merged, defaults, index)
        spec.check_group(merged, index)
        return merged


def _own_dict(entry: Any) -> Any:
    return dict(entry) if isinstance(entry, Mapping) else entry


def _check_averages(entries: list[Entry], noted: notes.Notes, index: int) -> None:
    if not noted.has_averages:  # any average is from a release that wrote no notes
        for entry in entries:
            counts.upgrade_unstarted(entry)
    elif entries and not any(formats.AVERAGE in entry for entry in entries):
        raise ValueError(
            f"the checkpoint's group {index} was saved with averaged weights, but they have been "
            f"left behind, as {_TORCHS_LOADER} does for an optimizer without ema_decay. Give the "
            f"optimizer an ema_decay, or use {_OUR_LOADER}"
        )


def _restore_unsaved(group: Group, saved: Mapping[str, Any], unsaved: Mapping[str, Any]) -> None:
    """An option that is saved only when it is not at its default was at that default."""
    group.update({key: unsaved[key] for key in (unsaved.keys() & group.keys()) - saved.keys()})


def _copy_of_unknown(value: Any, device: torch.device, what: str) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
        layouts.check_readable(value, what, anywhere=True)
    return value.detach().to(device, copy=True)
