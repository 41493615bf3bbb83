"""The count that apex and ColossalAI keep in each group, beside ours for each parameter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _formats, _groups, _peer_checkpoints, _shards, _state, _state_checks
from .._optimizer import FusedOptimizer

# A checkpoint's group["step"] is the largest count of its parameters, so any other value is an edit
# that must reach them. These two keys hold the rest of the truth, and are left out when there is
# none. A format that drops them loses no count of a parameter.
_IDLE = "idle_steps"  # how far the group's own count was ahead
_WRITTEN = "step_was_written"  # whether the next step was going to give it to the parameters


class GroupStep(FusedOptimizer):
    """group["step"] counts the group's steps. Writing it sets each of its parameters' counts."""

    # Whether it is a tensor beside the parameters, so that a CUDA graph advances it.
    _counts_on_device = False

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(GroupStep._save_counts, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        written = [at for at, group in enumerate(self.param_groups) if self._was_written(group)]
        own = {"_counts_on_device": self._counts_on_device, "_written_groups": written}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Both unpickling and load_state_dict come here."""
        super().__setstate__(state)
        vars(self).pop("_known", None)
        self._note_counts()
        written = vars(self).pop("_written_groups", ())
        for index, group in enumerate(self.param_groups):
            if group.pop(_WRITTEN, False) or index in written:
                del vars(self)["_known"][id(group)]

    def _note_counts(self) -> None:
        known = vars(self).setdefault("_known", {})
        known.update((id(group), (group, _stamp(group))) for group in self.param_groups)

    def _was_written(self, group: _groups.Group) -> bool:
        _, stamp = vars(self._original).get("_known", {}).get(id(group), (None, None))
        return "step" in group and stamp != _stamp(group)

    def _begin_step(self) -> None:
        super()._begin_step()
        for index, group in enumerate(self.param_groups):
            if self._was_written(group):
                _check_count(group["step"], f"group {index}")
                entries = (self.state.get(param, {}) for param in group["params"])
                for entry in (entry for entry in entries if "step" in entry):
                    entry["step"] = float(group["step"])

    def _end_step(self) -> None:
        may_skip = self._scaling or self._settings.skip_nonfinite or hasattr(self, "found_inf")
        for group in (group for group in self.param_groups if group["params"]):
            if self._counts_on_device:
                device = group["params"][0].device
                group["step"] = _as_counter(group.get("step", 0), device)
                group["step"] += ~self.step_skipped.to(device)
            else:
                group["step"] = int(group.get("step", 0)) + (not (may_skip and self.step_skipped))
        self._note_counts()

    def _needs_count(self, group: _groups.Group) -> bool:
        return "step" not in group

    def _step_count(self, entry: Mapping[str, Any], group: _groups.Group) -> Tensor | float:
        """Megatron-LM makes the moments itself, and gives their count to the group."""
        if entry.get("step") is not None or "step" not in group:
            return super()._step_count(entry, group)
        has_moments = _formats.buffers_in(entry, self._schema.buffers)
        return float(group["step"]) if has_moments or self._was_written(group) else 0.0

    def _save_counts(self, saved: dict[str, Any]) -> None:
        for group, live in zip(saved["param_groups"], self.param_groups, strict=True):
            if self._was_written(live):
                group[_WRITTEN] = True
            elif "step" in group:
                count = int(group["step"])
                keys = [key for key in group["params"] if saved["state"].get(key)]
                for key in keys:  # as _step_count would
                    if saved["state"][key].get("step") is None:
                        saved["state"][key] = {
                            **saved["state"][key],
                            "step": torch.tensor(float(count)),
                        }
                largest = _largest_count([saved["state"][key] for key in keys])
                if largest != count:  # replays of a CUDA graph put the parameters ahead
                    is_tensor = isinstance(group["step"], Tensor)
                    group["step"] = (
                        torch.full_like(group["step"], largest) if is_tensor else largest
                    )
                if largest < count:
                    group[_IDLE] = count - largest

    def _read_saved_group(self, saved: _groups.Group, index: int) -> None:
        super()._read_saved_group(saved, index)
        saved.setdefault("step", None)  # the live count belongs to the state that is being replaced

    def _import_counts(self, groups: list[tuple[_groups.Group, list[_state.Entry]]]) -> None:
        # The groups whose count is one that their parameters have, or were given.
        confirmed = set()
        for group, entries in groups:
            if group["step"] is None:
                del group["step"]
            _peer_checkpoints.move_counts(group, entries)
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


def _check_count(count: Any, what: str) -> None:
    _state_checks.check_step(count, f"'step' of {what}")
    _state_checks.check_count(count, what)


def _largest_count(entries: list[_state.Entry]) -> int:
    counts = (_shards.local_part(entry.get("step")) for entry in entries)
    return max((int(count) for count in counts if count is not None), default=0)


def _stamp(group: _groups.Group) -> object:
    count = group.get("step")
    return (id(count), count._version) if isinstance(count, Tensor) else count


def _as_counter(count: Tensor | int, device: torch.device) -> Tensor:
    if isinstance(count, Tensor) and (count.device, count.dtype) == (device, torch.int32):
        return count
    return torch.full((1,), int(count), dtype=torch.int32, device=device)
