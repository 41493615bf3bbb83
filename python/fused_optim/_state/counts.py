"""Where each parameter's step count comes from, when its state is made, mended or loaded."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._options.groups import Group
from .._options.rule_spec import RuleSpec
from .._options.tables import Tables
from .._tensors import shards
from . import checks, formats
from .builder import Entry

# A checkpoint's groups, each with those of its entries that are not empty. All are copies.
SavedGroups = list[tuple[Group, list[Entry]]]


class StepCounts:
    """Each parameter has its own count, as in torch.optim. Other policies override this."""

    #: Keys of a group that belong to its state, and so do not outlive a load.
    group_keys: tuple[str, ...] = ()

    def __init__(self, spec: RuleSpec) -> None:
        self.spec = spec

    def is_needed(self, group: Group) -> bool:
        """Whether buffers without a count are an error."""
        return self.spec.uses_count or self.spec.falls_back(group)

    def current(self, entry: Mapping[str, Any], group: Group) -> Tensor | float:
        """The count to go on from."""
        count: Tensor | float | None = entry.get("step")
        if count is not None:
            return count
        has_buffers = formats.buffers_in(entry, self.spec.schema.buffers)
        return 1.0 if has_buffers and not self.is_needed(group) else 0.0

    def loaded(self, entry: Mapping[str, Any], group: Group) -> Tensor | float:
        """The same, for an entry of a checkpoint."""
        return self.current(entry, group)

    def import_saved(self, groups: SavedGroups) -> None:
        """Puts a checkpoint's counts where `loaded` looks for them."""
        for group, entries in groups:
            if self.is_needed(group):
                move_to_entries(group, entries)

    def export(self, entry: Entry) -> Entry:
        """A copy of an entry, as torch.optim's class of the same rule would have it."""
        return entry

    def overridden(self, tables: Tables) -> Sequence[tuple[Group, float]]:
        """The groups whose parameters must all be given a count before this step."""
        return ()

    def after_step(self, tables: Tables, skipped: Tensor | None) -> None:
        """`skipped` is None if the step could not have been."""

    def complete_saved(self, saved: dict[str, Any], tables: Tables) -> None:
        """May change a new state dict."""

    def pickled(self, tables: Tables) -> Any:
        """Plain data for `restore`."""

    def restore(self, tables: Tables, pickled: Any = None) -> None:
        """After a load or unpickling has replaced the groups."""


# The count of a parameter whose average has yet to start, from the weights before its first update.
# The kernels take it for 0 in all else. A count that is reset is +0, and the average goes on.
UNSTARTED = -0.0


def is_unstarted(count: Tensor | float | None) -> bool:
    """It waits for the GPU if the count is there."""
    return count is not None and math.copysign(1, shards.local_part(count)) < 0


def upgrade_unstarted(entry: Entry) -> None:
    """Up to release 0.2.0, the two zeros had each other's meaning."""
    if formats.AVERAGE in entry and entry.get("step") is not None and entry["step"] == 0:
        entry["step"] = count_on_cpu(0.0 if is_unstarted(entry["step"]) else UNSTARTED)


def count_on_cpu(count: Tensor | float) -> Tensor:
    """A count as torch.optim keeps it, whatever torch's default dtype and device are."""
    return torch.tensor(float(count), dtype=torch.float32, device="cpu")


def move_to_entries(group: Group, entries: list[Entry]) -> None:
    """Gives each entry the count that apex keeps in the group, and takes that out of the group.

    Only DeepSpeed's FusedAdam has both: the group's stays 0, and it advances just the last
    parameter's, as an int. Beside any other counts, a group's `step` is the user's own key.
    """
    counts = [entry["step"] for entry in entries if entry.get("step") is not None]
    if not entries or "step" not in group:
        return
    are_ints = all(type(count) is int for count in [*counts, group["step"]])
    if not counts or (are_ints and group["step"] == 0):
        checks.check_step(group["step"], "the checkpoint's group's 'step'")
        latest = max([float(group.pop("step")), *counts])
        for entry in entries:
            entry["step"] = latest
