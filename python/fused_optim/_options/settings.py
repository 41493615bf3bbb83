"""The options that belong to a whole optimizer, not to a group."""

import contextlib
import dataclasses
import numbers
from collections.abc import Set
from typing import Any, Literal

from torch.distributed import ProcessGroup

from .plain_values import is_unsaved, unsaved

RankGroup = ProcessGroup | Literal["world"] | None
# The settings that may hold a process group, which no checkpoint or pickle can.
RANK_GROUP_KEYS = ("norm_group", "replica_group")
_FLAGS = {"true": True, "false": False, "none": None, "null": None}


@dataclasses.dataclass(frozen=True)
class Settings:
    max_grad_norm: float | None
    skip_nonfinite: bool
    fuse_grad_scaler: bool | None
    num_threads: int | None
    norm_group: RankGroup = None
    replica_group: RankGroup = None  # only a rule that iterates on matrices has a use for it
    statistics: bool = False
    skip_spikes: float | None = None

    def __post_init__(self) -> None:
        if isinstance(text := self.statistics, str):
            object.__setattr__(self, "statistics", _FLAGS.get(text.strip().lower(), text))
        object.__setattr__(self, "skip_spikes", _deviations(self.skip_spikes))
        limit, threads = self.max_grad_norm, self.num_threads
        if limit is not None and not isinstance(limit, numbers.Real):
            raise TypeError(f"max_grad_norm must be a number or None, not {limit!r}")
        if limit is not None and not limit >= 0:
            raise ValueError(f"Invalid max_grad_norm: {limit}; it must be at least 0")
        if threads is not None and not (isinstance(threads, numbers.Integral) and threads >= 1):
            raise ValueError(f"Invalid num_threads: {threads!r}; it must be an integer from 1")
        for name in ("skip_nonfinite", "fuse_grad_scaler", "statistics"):
            if (value := getattr(self, name)) not in (None, False, True):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        for name in RANK_GROUP_KEYS:
            if isinstance(value := getattr(self, name), str) and value.strip().lower() == "world":
                object.__setattr__(self, name, "world")
            elif not (value is None or isinstance(value, ProcessGroup)):
                raise ValueError(
                    f"Invalid {name}: {value!r}; expected None, 'world', or a process group that "
                    "has this rank"
                )

    @property
    def looks_at_the_norm(self) -> bool:
        """Whether the gradients' norm decides if a step is skipped."""
        return bool(self.skip_nonfinite or self.skip_spikes)

    def adopt_from(self, groups: list[dict[str, Any]], keys: Set[str]) -> "Settings":
        """These settings, changed by any that all the groups give, which then leave the groups."""
        if all(group.keys().isdisjoint(keys) for group in groups):
            return self
        changes = {}
        for key in sorted(keys):
            values = [self._value_in(group, key) for group in groups]
            self._require_agreement(key, values)
            changes[key] = values[0]
        adopted = dataclasses.replace(self, **changes)
        for group in groups:
            given = {key: group.pop(key, None) for key in keys}
            # ZeroRedundancyOptimizer copies our groups over its own, which it saves.
            group |= {k: unsaved() for k in RANK_GROUP_KEYS if isinstance(given[k], ProcessGroup)}
        return adopted

    def check_new_group(self, group: dict[str, Any], keys: Set[str]) -> None:
        for key in group.keys() & keys:
            self._require_agreement(key, [getattr(self, key), self._value_in(group, key)])

    def _value_in(self, group: dict[str, Any], key: str) -> Any:
        value = group.get(key, unsaved())
        return getattr(self, key) if is_unsaved(value) else value

    @staticmethod
    def _require_agreement(key: str, values: list[Any]) -> None:
        for value in values:
            if value is not values[0] and value != values[0]:
                raise ValueError(
                    f"{key} applies to the whole optimizer, but its groups have both "
                    f"{values[0]!r} and {value!r}"
                )


def _deviations(given: Any) -> float | None:
    if isinstance(given, str):
        given = _FLAGS.get(given.strip().lower(), given)
    if given is None or given is False:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if given is not True and float(given) >= 0:
            return float(given) or None
    raise ValueError(
        f"Invalid skip_spikes: {given!r}; expected a number of standard deviations, such as 6.0, "
        "or None"
    )


KEYS = tuple(field.name for field in dataclasses.fields(Settings))
