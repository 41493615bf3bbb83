"""Giving a new option to groups that already have a value for it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._options.groups import DECAY_ALIASES, Group


def overrule(groups: list[Group], defaults: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Replaces each option's usual value, and leaves any other that a group has.

    The usual value is the constructor's if a group has that, and otherwise the first group's. Zero
    is usual only if all have it, since it marks the groups that must not be decayed.
    """
    if "lr" in options and any("initial_lr" in group for group in groups):
        raise ValueError(
            "`lr` cannot be changed, because this optimizer has a scheduler that would overwrite "
            "it. Give the rate to the optimizer before the scheduler is made"
        )
    for given, value in options.items():
        key = "decoupled_weight_decay" if given in DECAY_ALIASES else given
        held = [own for group in groups if (own := _comparable(group.get(key)))]
        usual = default if (default := _comparable(defaults.get(key))) in held else None
        for group in (group for group in groups if key in group):
            if not held or _comparable(group[key]) == (usual or held[0]):
                group[key] = value


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    return tuple(map(_comparable, value)) if isinstance(value, list | tuple) else value
