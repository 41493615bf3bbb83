"""Giving a new option to groups that already have a value for it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._options.groups import DECAY_ALIASES, Group


def overrule(groups: list[Group], defaults: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Replaces each option's usual value, and leaves any other that a group has.

    The usual value is the constructor's if a group has that, and otherwise the only one that the
    groups have. Zero is usual only if all have it, since it marks groups that must not be decayed.
    """
    if "lr" in options and any("initial_lr" in group for group in groups):
        raise ValueError(
            "`lr` cannot be changed, because this optimizer has a scheduler that would overwrite "
            "it. Give the rate to the optimizer before the scheduler is made"
        )
    for given, value in options.items():
        key = "decoupled_weight_decay" if given in DECAY_ALIASES else given
        held = [own for group in groups if (own := _comparable(group.get(key)))]
        default = _comparable(defaults.get(key))
        if default and default == _comparable(value) and key == "lr":
            continue  # a trainer has computed the groups' rates from this one
        if default not in held and any(own != held[0] for own in held):
            if _comparable(value) in held:
                continue
            raise ValueError(
                f"each group has its own `{key}`, so {given}={value!r} would apply to none. Change "
                "the groups instead"
            )
        for group in (group for group in groups if key in group):
            if not held or _comparable(group[key]) == (default if default in held else held[0]):
                group[key] = value


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    return tuple(map(_comparable, value)) if isinstance(value, list | tuple) else value
