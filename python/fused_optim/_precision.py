"""A group's choice of master weights, stochastic rounding and state dtype."""

from typing import Any, NamedTuple

import torch

from . import _C, _groups

# These stay the constructor's when a checkpoint is loaded.
KEYS = ("master_weights", "stochastic_rounding", "state_dtype")
DEFAULTS = {
    "master_weights": None,
    "stochastic_rounding": False,
    "seed": 0,
    "state_dtype": torch.float32,
}

LOST_UPDATES = (
    "Updates under 1/256 of a bfloat16 weight are lost to rounding. Pass master_weights=True or "
    "stochastic_rounding=True to keep them, or master_weights=False to silence this warning."
)


class Precision(NamedTuple):
    master: bool | None  # None: nobody chose, and the class has none by default
    stochastic: bool
    state_dtype: torch.dtype

    def loses_updates_unasked(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16 and self.master is None and not self.stochastic


def options(
    master_weights: bool | None, stochastic_rounding: bool, seed: int, state_dtype: Any
) -> _groups.Group:
    return _groups.unless_default(
        DEFAULTS,
        master_weights=master_weights,
        stochastic_rounding=stochastic_rounding,
        seed=seed,
        state_dtype=_as_dtype(state_dtype),
    )


def of_group(group: _groups.Group, defaults: _groups.Group, master_by_default: bool) -> Precision:
    """The schema has checked the values."""
    master, stochastic, state_dtype = (group.get(key, defaults.get(key)) for key in KEYS)
    if master is None and master_by_default:
        master = not stochastic
    return Precision(master, bool(stochastic), _as_dtype(state_dtype))


def _as_dtype(value: Any) -> Any:
    """Anything but a dtype that state may have is left for the schema to refuse."""
    name = _C.state_dtype_name(value)
    return getattr(torch, name) if name else value
