"""What a user may do to the state between steps: make it, read it, and set a master."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._options.groups import Group, describe
from .._options.tables import Tables
from .._runtime import interrupts
from .._state import checks, formats, gpu_room, masters
from .._state.builder import Builder
from .._state.location import Location
from .._state.random_ids import RandomIds
from .._tensors import layouts, shards
from .core import Core


def init_state(core: Core, tables: Tables) -> None:
    _make_state(core, tables, "init_state", lambda param: param.requires_grad)


def state_of(core: Core, tables: Tables, param: Tensor) -> dict[str, Tensor]:
    if (group := core.index.group_of(param, tables.groups)) is None:
        raise ValueError("state_of was given a tensor that this optimizer does not have")
    schema = core.spec.schema.for_group(group)
    entry = formats.without_replaced(tables.state.get(param, {}), schema.buffers)
    checks.check_entry(
        entry, param, schema, core.store.precision_of(group, tables), False, "the parameter"
    )
    return plain_buffers(core, tables, param, group, entry)


def plain_buffers(
    core: Core,
    tables: Tables,
    param: Tensor,
    group: Group,
    entry: dict[str, Tensor],
    device: torch.device | str | None = None,
) -> dict[str, Tensor]:
    """Decoded copies. By default each is on the device of the state."""
    schema = core.spec.schema.for_group(group)
    location = Location(core.store.locate(param, group, tables).device)
    precision = core.store.precision_of(group, tables)
    builder = Builder(param, entry, schema, precision, lambda _: False, location)
    return {
        name: buffer if device is None else buffer.to(device)
        for name in formats.buffers_in(entry, schema.buffers)
        for buffer in builder.buffer(name, formats.encodings_of(name)[0]).values()
    }


def master_weight(core: Core, tables: Tables, param: Tensor) -> Tensor:
    group = core.index.group_of(param, tables.groups)
    entry = tables.state.get(param, {})
    if group is None and not entry:
        raise ValueError("master_weight was given a tensor that this optimizer does not have")
    layouts.check_readable(shards.local_part(param), "the parameter", anywhere=True)
    key = core.store.master_key(param, group or tables.groups[0], tables)
    return masters.read(param, entry.get(key))


def set_master_weight(core: Core, tables: Tables, param: Tensor, value: Tensor) -> None:
    core.check_access("set_master_weight")
    group = core.index.group_of(param, tables.groups)
    if group is None:
        raise ValueError("set_master_weight was given a tensor that this optimizer does not have")
    layouts.check_writable(shards.local_part(param), "the parameter", anywhere=True)
    checks.check_like_param(value, param, what := "the value given to set_master_weight")
    checks.check_dtype(value, formats.plain_dtype(param), what)

    key = core.store.master_key(param, group, tables)
    if key and key not in tables.state.get(param, ()):
        _make_state(core, tables, "set_master_weight", lambda p: p.requires_grad or p is param)
    elif key:  # the master may have been replaced by one that does not fit
        _make_entry(core, tables, param, group, RandomIds.of_tables(tables), "the parameter")
    with interrupts.deferred():
        masters.write(param, tables.state[param][key] if key else None, value)


def _make_state(core: Core, tables: Tables, caller: str, wanted: Callable[[Tensor], bool]) -> None:
    core.check_access(caller)
    core.adopt_group_keys(tables)
    chosen = [
        (param, group, describe(group, at, index))
        for at, group in enumerate(tables.groups)
        for index, param in enumerate(group["params"])
        if wanted(param)
    ]
    for param, group, what in chosen:
        core.spec.check_param(param, group, tables.defaults, what)
        layouts.check_writable(shards.local_part(param), what, core.placement.takes_any_device)
    core.prepare_for_capture(tables)
    random_ids = RandomIds.of_tables(tables)
    for param, group, what in chosen:
        _make_entry(core, tables, param, group, random_ids, what)


def _make_entry(
    core: Core, tables: Tables, param: Tensor, group: Group, random_ids: RandomIds, what: str
) -> None:
    with gpu_room.explaining(core.store, tables, param):
        staged = core.store.stage(param, group, tables, random_ids, what)
    with interrupts.deferred():
        core.store.commit(staged, tables)
