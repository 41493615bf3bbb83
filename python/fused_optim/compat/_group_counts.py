"""The count that apex and ColossalAI keep in each group, beside ours for each parameter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._options.groups import Group
from .._options.rule_spec import RuleSpec
from .._options.tables import Tables
from .._runtime.torch_internals import version_of
from .._state import checks, formats
from .._state.builder import Entry
from .._state.counts import SavedGroups, StepCounts, count_on_cpu, move_to_entries
from .._tensors import shards

# A checkpoint's group["step"] is the largest count of its parameters, so any other value is an edit
# that must reach them. These two keys hold the rest of the truth, and are left out when there is
# none. A format that drops them loses no count of a parameter.
_IDLE = "idle_steps"  # how far the group's own count was ahead
_WRITTEN = "step_was_written"  # whether the next step was going to give it to the parameters


class GroupCounts(StepCounts):
    """group["step"] counts the group's steps. Writing it sets each of its parameters' counts."""

    group_keys = ("step", _IDLE, _WRITTEN)

    def __init__(self, spec: RuleSpec) -> None:
        super().__init__(spec)
        # By id(group): the group, so that the id stays its own, and its count as we last left it.
        self._known: dict[int, tuple[Group, object]] = {}

    def is_needed(self, group: Group) -> bool:
        return "step" not in group

    def current(self, entry: Mapping[str, Any], group: Group) -> Tensor | float:
        """Megatron-LM makes the moments itself, and gives their count to the group."""
        if entry.get("step") is not None or "step" not in group:
            return super().current(entry, group)
        has_moments = formats.buffers_in(entry, self.spec.schema.buffers)
        return float(group["step"]) if has_moments or self._was_written(group) else 0.0

    def overridden(self, tables: Tables) -> list[tuple[Group, float]]:
        written = [
            (at, group) for at, group in enumerate(tables.groups) if self._was_written(group)
        ]
        for index, group in written:
            _check_count(group["step"], f"group {index}")
        return [(group, float(group["step"])) for _, group in written]

    def after_step(self, tables: Tables, skipped: Tensor | None) -> None:
        for group in tables.groups:
            if group["params"]:
                self.advance(group, tables, skipped)
            self._known[id(group)] = (group, _stamp(group))

    def advance(self, group: Group, tables: Tables, skipped: Tensor | None) -> None:
        group["step"] = int(group.get("step", 0)) + (not skipped)

    def pickled(self, tables: Tables) -> list[int]:
        return [index for index, group in enumerate(tables.groups) if self._was_written(group)]

    def restore(self, tables: Tables, pickled: list[int] | None = None) -> None:
        self._known = {
            id(group): (group, _stamp(group))
            for index, group in enumerate(tables.groups)
            if not (group.pop(_WRITTEN, False) or index in (pickled or ()))
        }

    def complete_saved(self, saved: dict[str, Any], tables: Tables) -> None:
        state = saved["state"]
        for group, live in zip(saved["param_groups"], tables.groups, strict=True):
            if self._was_written(live):
                group[_WRITTEN] = True
            elif "step" in group:
                count, keys = int(group["step"]), [k for k in group["params"] if state.get(k)]
                for key in (key for key in keys if state[key].get("step") is None):
                    state[key] = {**state[key], "step": count_on_cpu(count)}  # as `current`
                largest = _largest_count([state[key] for key in keys])
                if largest != count:  # replays of a CUDA graph put the parameters ahead
                    group["step"] = group["step"] * 0 + largest  # a tensor stays one
                if largest < count:
                    group[_IDLE] = count - largest

    def import_saved(self, groups: SavedGroups) -> None:
        confirmed = set()  # the counts of groups that agree with their parameters
        for group, entries in groups:
            move_to_entries(group, entries)
            if "step" in group:
                _check_count(group["step"], "the checkpoint's group")
            elif entries:
                group["step"] = _largest_count(entries)
            if entries and group["step"] == _largest_count(entries):
                confirmed.add(int(group["step"]))

        for group, entries in (pair for pair in groups if "step" in pair[0]):
            count, idle = int(group["step"]), group.pop(_IDLE, None)
            # apex, and older checkpoints of ours, give an idle group the count of the others.
            kept_pace = idle is None and count in confirmed
            if group.get(_WRITTEN) or not (count == _largest_count(entries) or kept_pace):
                group.update({"step": count, _WRITTEN: True})
                for entry in entries:
                    entry["step"] = float(count)
            else:
                group["step"] = count + (idle or 0)

    def _was_written(self, group: Group) -> bool:
        return "step" in group and self._known.get(id(group), (None, None))[1] != _stamp(group)


class CapturableGroupCounts(GroupCounts):
    """With `capturable`, the count is a tensor beside the parameters, which a graph advances."""

    def advance(self, group: Group, tables: Tables, skipped: Tensor | None) -> None:
        if not tables.defaults["capturable"]:
            return super().advance(group, tables, skipped)
        device = group["params"][0].device
        group["step"] = _as_counter(group.get("step", 0), device)
        group["step"] += 1 if skipped is None else ~skipped.to(device)

    def restore(self, tables: Tables, pickled: list[int] | None = None) -> None:
        for group in tables.groups if tables.defaults["capturable"] else ():
            if "step" in group and group["params"]:
                group["step"] = _as_counter(group["step"], group["params"][0].device)
        super().restore(tables, pickled)


def _check_count(count: Any, what: str) -> None:
    checks.check_step(count, f"'step' of {what}")
    checks.check_count(count, what)


def _largest_count(entries: list[Entry]) -> int:
    counts = (shards.local_part(entry.get("step")) for entry in entries)
    return max((int(count) for count in counts if count is not None), default=0)


def _stamp(group: Group) -> object:
    count = group.get("step")
    return (id(count), version_of(count)) if isinstance(count, Tensor) else count


def _as_counter(count: Tensor | int, device: torch.device) -> Tensor:
    if isinstance(count, Tensor) and (count.device, count.dtype) == (device, torch.int32):
        return count
    return torch.full((1,), int(count), dtype=torch.int32, device=device)
