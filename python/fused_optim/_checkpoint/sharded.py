"""Presenting the optimizer in a distributed checkpoint as a state dict with deferred arrays."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._options.groups import Group, describe
from .._options.rule_spec import RuleSpec
from .._runtime.torch_internals import checkpoint_names
from .._state import formats, geometry
from .._tensors import shards
from . import matching, peers
from .deferred import Deferred
from .folder import Folder

# For each owner, which is a parameter or a group, the names in the folder of its items by key.
_Items = dict[str, dict[str, str]]


def state_dict_of(
    folder: Folder, key: str, model: torch.nn.Module, groups: list[Group], spec: RuleSpec
) -> dict[str, Any]:
    """Has the order of `groups`, and each parameter's position as its key. Raises if they misfit.

    It takes what get_optimizer_state_dict gave, flattened or not, and what state_dict() gave.
    """
    names = [name for name in folder.names() if name.startswith(f"{key}.")]
    if not any(name.startswith(f"{key}.param_groups.") for name in names):
        suffix = ".param_groups."
        others = sorted({name.partition(suffix)[0] for name in folder.names() if suffix in name})
        raise ValueError(f"{folder.path} has no optimizer under key={key!r}; it has {others}")
    folder.check_files(set(names))

    aliases, prefix = _aliases(model, groups), f"{key}.param_groups."
    if f"{key}.param_groups.0.params" in names:
        saved_groups = _nested_groups(folder, prefix, names, aliases, spec.regrouping_advice)
    else:
        saved_groups = _flattened_groups(folder, prefix, names, aliases, groups)

    owners = [str(name) for group in saved_groups for name in group["params"]]
    items = _by_owner(names, f"{key}.state.", set(owners))
    params = [param for group in groups for param in group["params"]]
    # State for rows or columns is small, so each rank reads all of it.
    buffers = tuple(
        name for name in (*spec.buffers, *spec.other_arrays) if name not in spec.schema.side_spaces
    )
    entries = _entries(folder, [items.get(owner, {}) for owner in owners], params, buffers)
    positions = iter(range(len(params)))
    for group in saved_groups:
        group["params"] = [next(positions) for _ in group["params"]]
    return {"state": dict(enumerate(entries)), "param_groups": saved_groups}


def _aliases(model: torch.nn.Module, groups: list[Group]) -> list[list[list[str]]]:
    """For each parameter of each group, its names. A tied weight has several."""
    names: dict[int, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(param), []).extend(checkpoint_names(model, name))
    for at, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            if id(param) not in names:
                raise ValueError(f"{describe(group, at, index)} is not a parameter of the model")
    return [[names[id(param)] for param in group["params"]] for group in groups]


def _by_owner(names: list[str], prefix: str, owners: set[str]) -> _Items:
    """Names hold dots, and so may keys. The longest owner that fits is the right one."""
    items: _Items = {}
    for name in (name for name in names if name.startswith(prefix)):
        owner, _, key = name.removeprefix(prefix).rpartition(".")
        while owner and owner not in owners:
            owner, _, outer = owner.rpartition(".")
            key = f"{outer}.{key}"
        items.setdefault(owner, {})[key] = name
    return items


def _values(names: Mapping[str, str], read: Mapping[str, Any]) -> dict[str, Any]:
    """A key with dots was an item of an inner dict."""
    values: dict[str, Any] = {}
    for key, name in names.items():
        *outer, last = key.split(".")
        functools.reduce(lambda inner, part: inner.setdefault(part, {}), outer, values)[last] = (
            read[name]
        )
    return values


def _nested_groups(
    folder: Folder, prefix: str, names: list[str], aliases: list[list[list[str]]], advice: str
) -> list[Group]:
    names = [name for name in names if name.startswith(prefix)]
    count = len({name.removeprefix(prefix).partition(".")[0] for name in names})
    items, read = _by_owner(names, prefix, set(map(str, range(count)))), folder.read_whole(names)
    saved = [_values(items[str(index)], read) for index in range(count)]
    if count != len(aliases):
        raise ValueError(f"the checkpoint has {count} parameter groups, not {len(aliases)}{advice}")
    is_by_position = any(isinstance(name, int) for group in saved for name in group["params"])
    for index, (group, own) in enumerate(zip(saved, aliases, strict=True)):
        what, names = f"the checkpoint's group {index}", group.pop("param_names", None)
        if is_by_position and not _are_among(names or [], aliases):
            if len(group["params"]) != len(own):
                raise ValueError(
                    f"{what} has {len(group['params'])} parameters, not {len(own)}{advice}"
                )
            continue
        given = map(matching.unwrapped, names) if is_by_position else group["params"]
        keys = dict(zip(given, group["params"], strict=True))
        ordered = list(_names_among(own, set(keys), what, advice))
        if extra := keys.keys() - ordered:
            raise ValueError(
                f"{what} has {min(extra)!r}, which the optimizer's group lacks{advice}"
            )
        group["params"] = [keys[name] for name in ordered]
    return saved


def _are_among(names: list[str], aliases: list[list[list[str]]]) -> bool:
    """Whether a group's `param_names` are the model's, and not those of a part of it."""
    known = {name for group in aliases for each in group for name in each}
    given = set(map(matching.unwrapped, names))
    return 0 < len(given) == len(names) and given <= known


def _flattened_groups(
    folder: Folder, prefix: str, names: list[str], aliases: list[list[list[str]]], live: list[Group]
) -> list[Group]:
    """Each parameter has its group's options. Other parameters may be another pipeline stage's."""
    items = _by_owner(names, prefix, {name for own in aliases for each in own for name in each})
    owners = [list(_names_among(own, set(items), "the checkpoint")) for own in aliases]
    read = folder.read_whole([name for own in owners for o in own for name in items[o].values()])
    saved = []
    for index, (own, group) in enumerate(zip(owners, live, strict=True)):
        first, *others = [_values(items[owner], read) for owner in own] or [dict(group)]
        if not all(_are_equal(other, first) for other in others):
            raise ValueError(f"the parameters of group {index} were saved with different options")
        first.pop("param_names", None)  # they are in the saved order
        saved.append({**first, "params": own})
    return saved


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return repr(first) == repr(second)  # for tensors and NaN


def _names_among(
    aliases: list[list[str]], saved: set[str], what: str, advice: str = ""
) -> Iterator[str]:
    for names in aliases:
        if saved.isdisjoint(names):
            raise ValueError(f"{what} has no parameter {names[0]!r}{advice}")
        yield next(name for name in names if name in saved)


def _entries(
    folder: Folder, items: list[dict[str, str]], params: list[Tensor], buffers: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Counts, random ids and whatever else is no array of the state are read at once."""
    read: dict[str, Any] = {}
    arrays = formats.keys_of(buffers) - formats.COUNTERS | {peers.KEY}
    for names, param in zip(items, params, strict=True):
        for key, name in names.items():
            found = folder.describe(name)
            # Another library may store a buffer in another shape, which is adapted as a whole.
            if (
                found
                and found[0]
                and key in arrays
                and (key not in buffers or found[0] == param.shape)
            ):
                shape = _sharded_shape(key, found[0], param, buffers)
                read[name] = Deferred(
                    *found, functools.partial(_read, folder, name, found[1], param, shape)
                )
    read |= folder.read_whole([n for names in items for n in names.values() if n not in read])
    return [_values(names, read) for names in items]


def _sharded_shape(
    key: str, saved: torch.Size, param: Tensor, buffers: tuple[str, ...]
) -> torch.Size | None:
    """`saved` if this rank needs only its own part of the array, and None if it needs all."""
    if not shards.is_sharded(param):
        return None
    shape: tuple[int, ...] = param.shape
    for array in (a for name in buffers for each in formats.encodings_of(name) for a in each):
        if array.key == key and array.blocks != _C.BlockOrder.NONE:
            if not geometry.has_whole_blocks(param, array.blocks):
                return None
            if array.extent == _C.Extent.EACH_BLOCK:
                shape = geometry.shape_by_blocks(param, array)
    return saved if saved == shape else None


def _read(
    folder: Folder, name: str, dtype: torch.dtype, param: Tensor, shape: torch.Size | None
) -> Tensor:
    if shape is None:
        whole: Tensor = folder.read_whole([name])[name]
        return whole
    local = torch.empty(geometry.own_shape(param, shape), dtype=dtype, device="cpu")
    return folder.read_into(name, shards.spread_like(param, local, shape))
