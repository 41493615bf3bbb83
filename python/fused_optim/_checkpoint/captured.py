"""Loading into the memory that a CUDA graph has captured, so that its replays follow the load."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from .._options.groups import Group
from .._tensors import shards


def changed_constants(live: Group, loaded: Group, keys: Collection[str]) -> Iterator[str]:
    """The options that a graph holds by value, and that the load would change."""
    return (key for key in keys if not _can_follow(live.get(key), loaded.get(key)))


def keep_memory(new: dict[str, Any], old: Mapping[str, Any]) -> None:
    """Moves the values of a new group or entry into the tensors of the old one."""
    for key, value in old.items():
        if key != "params" and _has_tensors(value):
            new[key] = _written_into(value, new.get(key, 0))


def _has_tensors(value: Any) -> bool:
    return any(map(_has_tensors, value)) if isinstance(value, tuple) else isinstance(value, Tensor)


def _can_follow(live: Any, loaded: Any) -> bool:
    if _has_tensors(live):
        return loaded is not None
    return not _has_tensors(loaded) and bool(live == loaded)


def _written_into(old: Any, new: Any) -> Any:
    if isinstance(old, tuple):
        return tuple(map(_written_into, old, new))
    target = shards.local_part(old).detach()
    if isinstance(new, Tensor):
        target.copy_(shards.local_part(new).reshape(target.shape))
    else:
        target.fill_(new)
    return old
