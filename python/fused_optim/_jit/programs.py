"""From a rule's function to its programs: one for each way in which it treats parameters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _C
from . import kernels, nodes, source, symbol, trace, verify
from .nodes import Level, Node, Value
from .operations import OPERATIONS, where
from .schedule import schedule

# A rule that looks at dimensions is traced for each number of them up to this.
MOST_DIMENSIONS = 8


class Buffer(NamedTuple):
    name: str
    level: Level
    is_signed: bool
    is_exact: bool


class Programs(NamedTuple):
    # By a parameter's number of dimensions, with the last for any more.
    by_ndim: list[_C.Program | None]
    refusals: dict[int, str]  # why each None is there


def programs_of(
    function: Callable[..., Any],
    buffers: Sequence[Buffer],
    keywords: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> Programs:
    """`keywords` holds Nodes, and tuples of them. `defaults` has None for a required one."""
    states = [nodes.state_input(index, each.level) for index, each in enumerate(buffers)]
    signed = [each.is_signed for each in buffers]
    exact = [each.is_exact or each.level != Level.ELEMENTS for each in buffers]
    known: dict[tuple[source.Source, int], _C.Program] = {}

    def program_for(shape: symbol.Shape) -> _C.Program:
        results = nodes.merged(trace.trace(function, states, keywords, shape))
        pairs = zip([nodes.PARAM, *states], results, strict=True)
        changes = {old: new for old, new in pairs if old is nodes.PARAM or old is not new}
        if isinstance(lr := keywords.get("lr"), Node):
            changes[nodes.PARAM] = _without_nan_at_rest(changes[nodes.PARAM], lr)
        used = _used_states(states, buffers, changes, shape)
        written = source.write(schedule(changes), states, signed, exact)
        if (written.source, used) not in known:
            verify.verify(function, results, states, signed, keywords, defaults, shape.ndim)
            name = getattr(function, "__name__", "Rule")
            known[written.source, used] = _program(name, written, used)
        return known[written.source, used]

    by_ndim: dict[int, _C.Program] = {}
    misfits: dict[int, symbol.Misfit] = {}
    for ndim in (2, 0, 1, *range(3, MOST_DIMENSIONS + 1)):
        try:
            by_ndim[ndim] = program_for(shape := symbol.Shape(ndim))
        except symbol.Misfit as error:
            misfits[ndim] = error
        if not (misfits or shape.matters):
            return Programs([by_ndim[ndim]], {})
    if not by_ndim:
        raise misfits[2]
    refusals = {ndim: str(error) for ndim, error in misfits.items()}
    refusals[MOST_DIMENSIONS + 1] = (
        f"a rule that looks at dimensions takes {MOST_DIMENSIONS} at most"
    )
    return Programs([by_ndim.get(ndim) for ndim in range(MOST_DIMENSIONS + 2)], refusals)


def _without_nan_at_rest(weights: Value, lr: Node) -> Value:
    """To make state, torch's checkpointing takes a step with zero gradients and lr = 0.

    A rule that divides by a norm would then turn weights that were just loaded into NaN.
    """
    is_spoiled = where(OPERATIONS["eq"](lr, 0), OPERATIONS["isnan"](weights), False)
    return where(is_spoiled, nodes.PARAM, weights)


def _used_states(
    states: Sequence[Node],
    buffers: Sequence[Buffer],
    changes: Mapping[Node, Value],
    shape: symbol.Shape,
) -> int:
    """A bit for each state that a parameter of this shape has. Raises if one cannot be stored."""
    shape.matters |= any(state.level == Level.COLUMNS for state in states)
    touched = {*changes, *nodes.reached(changes.values())}
    used = 0
    for index, (state, buffer) in enumerate(zip(states, buffers, strict=True)):
        if shape.matters and state not in touched:
            continue
        used |= 1 << index
        if state.level == Level.COLUMNS and shape.ndim < 2:
            raise symbol.Misfit(f"the state {buffer.name!r} needs a parameter that has columns")
        if (level := nodes.level_of(changes.get(state, state))) & ~state.level:
            raise symbol.Unsupported(
                f"a rule cannot return a value for each of the {level.name.lower()} as the state "
                f"{buffer.name!r}, whose shape has fewer. Reduce the value, with keepdim=True"
            )
    return used


def _program(name: str, written: source.Written, used: int) -> _C.Program:
    load = functools.partial(kernels.load, name, written.source)
    program = _C.Program(written.scalars_bytes, used, load)
    exchanges = 0
    for stage in written.stages:
        for _ in range(exchanges, exchanges := stage.turn):
            program.add_exchange()
        program.add_pass(*stage[1:])
    return program
