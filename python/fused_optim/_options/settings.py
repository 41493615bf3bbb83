"""The options that belong to a whole optimizer, not to a group."""

import dataclasses
import numbers
from typing import Any, Literal

from torch.distributed import ProcessGroup

NormGroup = ProcessGroup | Literal["world"] | None


@dataclasses.dataclass(frozen=True)
class Settings:
    max_grad_norm: float | None
    skip_nonfinite: bool
    fuse_grad_scaler: bool | None
    num_threads: int | None
    norm_group: NormGroup = None

    def __post_init__(self) -> None:
        limit, threads = self.max_grad_norm, self.num_threads
        if limit is not None and not isinstance(limit, numbers.Real):
            raise TypeError(f"max_grad_norm must be a number or None, not {limit!r}")
        if limit is not None and not limit >= 0:
            raise ValueError(f"Invalid max_grad_norm: {limit}; it must be at least 0")
        if threads is not None and not (isinstance(threads, numbers.Integral) and threads >= 1):
            raise ValueError(f"Invalid num_threads: {threads!r}; it must be an integer from 1")
        for name in ("skip_nonfinite", "fuse_grad_scaler"):
            if (value := getattr(self, name)) not in (None, False, True):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if not (self.norm_group in (None, "world") or isinstance(self.norm_group, ProcessGroup)):
            raise ValueError(
                f"Invalid norm_group: {self.norm_group!r}; expected None, 'world', or a process "
                "group that has this rank"
            )

    def adopt_from(self, groups: list[dict[str, Any]]) -> "Settings":
        """These settings, changed by any that all the groups give, which then leave the groups."""
        if all(group.keys().isdisjoint(KEYS) for group in groups):
            return self
        changes = {}
        for key in KEYS:
            values = [group.get(key, getattr(self, key)) for group in groups]
            self._require_agreement(key, values)
            changes[key] = values[0]
        adopted = dataclasses.replace(self, **changes)
        for group in groups:
            drop_from(group)
        return adopted

    def check_new_group(self, group: dict[str, Any]) -> None:
        for key in group.keys() & KEYS:
            self._require_agreement(key, [getattr(self, key), group[key]])

    @staticmethod
    def _require_agreement(key: str, values: list[Any]) -> None:
        for value in values:
            if value is not values[0] and value != values[0]:
                raise ValueError(
                    f"{key} applies to the whole optimizer, but its groups have both "
                    f"{values[0]!r} and {value!r}"
                )


KEYS = tuple(field.name for field in dataclasses.fields(Settings))


def drop_from(group: dict[str, Any]) -> None:
    for key in KEYS:
        group.pop(key, None)
