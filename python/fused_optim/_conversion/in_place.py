"""Giving further options to an optimizer that is ours already."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._optimizers.base import FusedOptimizer, core_of
from .._options import common, offload
from .._options.groups import describe, normalize
from .._options.plain_values import plain
from .._options.tables import Tables
from .._state import formats
from .overruling import overrule


def give_options(optimizer: FusedOptimizer, options: Mapping[str, Any]) -> FusedOptimizer:
    """Checks them all before it changes any. The next step converts and moves the state."""
    core, tables, given = core_of(optimizer), Tables.of(optimizer), dict(options)
    core.check_access("convert")
    core.adopt_group_keys(tables)
    spec = core.spec
    spec.respell(given)
    where = offload.parse(given.pop("offload", core.placement.offload))
    own = {key: plain(given.pop(key)) for key in given.keys() & core.setting_keys}
    dataclasses.replace(core.settings, **own)
    normalize(given, known := {**spec.optional, **tables.defaults}, is_edited=True)
    if unknown := given.keys() - known.keys():
        raise TypeError(f"{core.name} has no option {min(unknown)!r}")
    given = common.group_defaults({**common.DEFAULTS, **given}, given, {})

    defaults, groups = tables.defaults | given, [given | group for group in tables.groups]
    for group, live in zip(groups, tables.groups, strict=True):
        group.update({key: known[key] for key in given.keys() - live.keys()})
    overrule(groups, known, given)
    for group in [defaults] if tables.state else [defaults, *groups]:
        spec.restart(group)
    for at, group in enumerate(groups):
        spec.schema.check(group, defaults, at)
        precision = spec.schema.precision_of(group, defaults, at)
        for index, param in enumerate(group["params"]):
            if param.requires_grad:
                formats.format_for(param, precision, describe(group, at, index))

    for key, value in own.items():
        core.change_setting(tables, key, value)
    if where != core.placement.offload:
        core.place(where)
        core.welcome(tables.params(), tables)
    tables.defaults.update(defaults)
    for group, live in zip(groups, tables.groups, strict=True):
        live.update(group)
    return optimizer
