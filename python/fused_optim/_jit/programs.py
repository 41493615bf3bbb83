"""From a rule's function to its programs: one for each way in which it treats parameters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _C
from . import kernels, nodes, shared, source, symbol, trace, verify
from .nodes import Level, Node, Value
from .operations import OPERATIONS, to_bfloat16, where
from .schedule import schedule

# A rule that looks at dimensions is traced for each number of them up to this.
MOST_DIMENSIONS = 8


class Buffer(NamedTuple):
    """One that has the level OPTIONS is no array, but a number in the groups."""

    name: str
    level: Level
    is_signed: bool
    encoding: _C.Encoding | None  # if it does not follow `state_dtype`
    starts_as_weights: bool


class Programs(NamedTuple):
    # By a parameter's number of dimensions, with the last for any more.
    by_ndim: list[_C.Program | None]
    refusals: dict[int, str]  # why each None is there
    sharing: shared.Sharing
    places: dict[Node, int]  # of the options that the kernels read


def programs_of(
    function: Callable[..., Any],
    buffers: Sequence[Buffer],
    options: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> Programs:
    """`options` has a Node, or a tuple of them, for each keyword and each state in the groups."""
    arrays = [each for each in buffers if each.level]
    states = [nodes.state_input(index, each.level) for index, each in enumerate(arrays)]
    inputs = [states[arrays.index(b)] if b.level else options[b.name] for b in buffers]
    keywords = {key: node for key, node in options.items() if node not in inputs}
    may_be_none = [key for key, value in defaults.items() if value is None]
    signed = [each.is_signed for each in arrays]
    encodings = [each.encoding for each in arrays]
    places: dict[Node, int] = {}
    known: dict[tuple[source.Source, int, bool], _C.Program] = {}
    sharings: list[shared.Sharing] = []

    def program_for(shape: symbol.Shape) -> _C.Program:
        traced = nodes.merged(trace.trace(function, inputs, keywords, shape, may_be_none))
        results, by_input = shared.with_totals(traced, 1 + len(inputs))
        totals = list(by_input.values())
        pairs = zip([nodes.PARAM, *inputs], results, strict=True)
        changes = {
            old: new for old, new in pairs if old is nodes.PARAM or (old.level and old is not new)
        }
        for state, encoding in zip(states, encodings, strict=True):
            if encoding == _C.Encoding.BFLOAT16 and state in changes:
                changes[state] = to_bfloat16(changes[state])
        if isinstance(lr := keywords.get("lr"), Node):
            changes[nodes.PARAM] = _without_nan_at_rest(changes[nodes.PARAM], lr)
        used = _used_states(states, arrays, changes, totals, shape)
        copies = [
            s for at, s in enumerate(states) if arrays[at].starts_as_weights and used >> at & 1
        ]
        changes, totals = _starting_as_weights(copies, changes, totals)
        passes = schedule(changes, totals)
        written = source.write(passes, totals, states, signed, encodings, places)
        updates = {b.name: new for b, new in zip(buffers, traced[1:], strict=False) if not b.level}
        by_input = dict(zip(by_input, totals, strict=True))
        sharings.append(shared.sharing_of(updates, options, by_input, passes))
        if (key := (written.source, used, bool(shape.flattens))) not in known:
            is_signed = [each.is_signed for each in buffers]
            verify.verify(function, results, inputs, is_signed, keywords, defaults, shape)
            name = getattr(function, "__name__", "Rule")
            known[key] = _program(name, written, used, bool(shape.flattens), sharings[-1])
        return known[key]

    by_ndim: dict[int, _C.Program] = {}
    misfits: dict[int, symbol.Misfit] = {}
    for ndim in (2, 0, 1, *range(3, MOST_DIMENSIONS + 1)):
        try:
            by_ndim[ndim] = program_for(shape := symbol.Shape(ndim))
        except symbol.Misfit as error:
            misfits[ndim] = error
        if not (misfits or shape.matters):
            return Programs([by_ndim[ndim]], {}, shared.of_all_programs(sharings), places)
    if not by_ndim:
        raise misfits[2]
    refusals = {ndim: str(error) for ndim, error in misfits.items()}
    refusals[MOST_DIMENSIONS + 1] = (
        f"a rule that looks at dimensions takes {MOST_DIMENSIONS} at most"
    )
    programs = [by_ndim.get(ndim) for ndim in range(MOST_DIMENSIONS + 2)]
    return Programs(programs, refusals, shared.of_all_programs(sharings), places)


def _without_nan_at_rest(weights: Value, lr: Node) -> Value:
    """To make state, torch's checkpointing takes a step with zero gradients and lr = 0.

    A rule that divides by a norm would then turn weights that were just loaded into NaN.
    """
    is_spoiled = where(OPERATIONS["eq"](lr, 0), OPERATIONS["isnan"](weights), False)
    return where(is_spoiled, nodes.PARAM, weights)


def _starting_as_weights(
    states: Sequence[Node], changes: Mapping[Node, Value], totals: Sequence[Node]
) -> tuple[dict[Node, Value], list[Node]]:
    """The first update takes the weights in the place of these states, whenever they were made."""
    is_first = OPERATIONS["eq"](source.STEP, 1)
    changes = {**changes, **{state: changes.get(state, state) for state in states}}
    started = {state: where(is_first, nodes.PARAM, state) for state in states}
    new = nodes.substituted([*changes.values(), *totals], started)
    return dict(zip(changes, new, strict=False)), [
        n for n in new[len(changes) :] if isinstance(n, Node)
    ]


def _used_states(
    states: Sequence[Node],
    buffers: Sequence[Buffer],
    changes: Mapping[Node, Value],
    totals: Sequence[Node],
    shape: symbol.Shape,
) -> int:
    """A bit for each state that a parameter of this shape has. Raises if one cannot be stored."""
    shape.matters |= any(state.level == Level.COLUMNS for state in states)
    touched = {*changes, *nodes.reached([*changes.values(), *totals])}
    used = 0
    for index, (state, buffer) in enumerate(zip(states, buffers, strict=True)):
        if shape.matters and state not in touched:
            continue
        used |= 1 << index
        if shape.flattens and state.level in (Level.ROWS, Level.COLUMNS):
            shape.choose(flattens=False)  # raises
        if state.level == Level.COLUMNS and shape.ndim < 2:
            raise symbol.Misfit(f"the state {buffer.name!r} needs a parameter that has columns")
        if (level := nodes.level_of(changes.get(state, state))) & ~state.level:
            raise symbol.Unsupported(
                f"a rule cannot return a value for each of the {level.name.lower()} as the state "
                f"{buffer.name!r}, whose shape has fewer. Reduce the value, with keepdim=True"
            )
    return used


def _program(
    name: str, written: source.Written, used: int, flattens: bool, sharing: shared.Sharing
) -> _C.Program:
    load = functools.partial(kernels.load, name, written.source)
    program = _C.Program(written.scalars_bytes, used, flattens, load)
    exchanges = 0
    for stage in written.stages:
        for _ in range(exchanges, exchanges := stage.turn):
            program.add_exchange()
        program.add_pass(*stage[1:])
    if any(each.exchange == exchanges for each in sharing.totals):  # the last pass takes one
        program.add_exchange()  # though only the shared state waits for it
    return program
