"""From a rule's function to its programs: one for each way in which it treats parameters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _C
from . import iteration, kernels, nodes, shared, source, symbol, trace, verify
from .nodes import Level, Node, Value
from .operations import OPERATIONS, to_bfloat16, where
from .reductions import largest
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
    buffers: Sequence[Buffer]  # as they are stored
    # What `iteration.sorted_arguments` returns, if the rule orthogonalises.
    iteration: tuple[dict[str, Any], dict[str, str]] | None


def programs_of(
    function: Callable[..., Any],
    buffers: Sequence[Buffer],
    options: Mapping[str, Any],
    defaults: Mapping[str, Any],
    adam_moments: bool | str,
) -> Programs:
    """`options` has a Node, or a tuple of them, for each keyword and each state in the groups."""
    maker = _Maker(function, buffers, options, defaults, adam_moments)
    by_ndim: dict[int, _C.Program] = {}
    misfits: dict[int, symbol.Misfit] = {}
    for ndim in (2, 0, 1, *range(3, MOST_DIMENSIONS + 1)):
        try:
            by_ndim[ndim] = maker.program_for(shape := symbol.Shape(ndim))
        except symbol.Misfit as error:
            if ndim > 2 and maker.iteration:  # the rule then sees each matrix by itself
                by_ndim[ndim] = by_ndim[2]
            else:
                misfits[ndim] = error
        if not (misfits or shape.matters):
            return maker.result([by_ndim[ndim]], {})
    if not by_ndim:
        raise misfits[2]
    refusals = {ndim: str(error) for ndim, error in misfits.items()}
    refusals[MOST_DIMENSIONS + 1] = (
        f"a rule that looks at dimensions takes {MOST_DIMENSIONS} at most"
    )
    return maker.result([by_ndim.get(ndim) for ndim in range(MOST_DIMENSIONS + 2)], refusals)


class _Maker:
    """Makes the programs of one function. That for two dimensions must come first."""

    def __init__(
        self,
        function: Callable[..., Any],
        buffers: Sequence[Buffer],
        options: Mapping[str, Any],
        defaults: Mapping[str, Any],
        adam_moments: bool | str,
    ) -> None:
        self._function, self._buffers = function, buffers
        self._options, self._defaults = options, defaults
        self._most_ratio = _most_ratio(options["betas"], adam_moments) if adam_moments else None
        # What stands for each array of state in a trace.
        self._states = {
            each: nodes.state_input(index, each.level)
            for index, each in enumerate(each for each in buffers if each.level)
        }
        self._inputs = [self._states.get(each) or options[each.name] for each in buffers]
        self._keywords = {key: node for key, node in options.items() if node not in self._inputs}
        self._places: dict[Node, int] = {}
        self._known: dict[tuple[source.Source, int, bool], _C.Program] = {}
        self._sharings: list[shared.Sharing] = []
        self.iteration: tuple[dict[str, Any], dict[str, str]] | None = None

    def result(self, by_ndim: list[_C.Program | None], refusals: dict[int, str]) -> Programs:
        sharing, stored = shared.of_all_programs(self._sharings), map(self._stored, self._buffers)
        return Programs(by_ndim, refusals, sharing, self._places, list(stored), self.iteration)

    def program_for(self, shape: symbol.Shape) -> _C.Program:
        function, inputs, keywords = self._function, self._inputs, self._keywords
        may_be_none = [key for key, value in self._defaults.items() if value is None]
        traced = nodes.merged(trace.trace(function, inputs, keywords, shape, may_be_none))
        results, by_input = shared.with_totals(traced, 1 + len(inputs))
        if shape.iteration and iteration.is_in(results):
            self._let_iterate(shape.iteration)
        if self.iteration and (by_input or len(self._states) < len(inputs)):
            symbol.refuse(
                "sum_over_parameters or state in the groups together with `orthogonalize`",
                "each wave of matrices finishes its step before the next one starts",
            )
        arrays = list(map(self._stored, self._states))
        states = [
            node if each.level == node.level else nodes.state_input(index, each.level)
            for index, (each, node) in enumerate(zip(arrays, self._states.values(), strict=True))
        ]
        changes, totals = self._changes(results, states), list(by_input.values())
        used = _used_states(states, arrays, changes, totals, shape)
        copies = [
            s for at, s in enumerate(states) if arrays[at].starts_as_weights and used >> at & 1
        ]
        changes, totals = _starting_as_weights(copies, changes, totals)
        passes = schedule(changes, totals)
        signed, encodings = [a.is_signed for a in arrays], [a.encoding for a in arrays]
        written = source.write(
            passes, totals, states, signed, encodings, self._places, self._most_ratio
        )
        pairs = zip(self._buffers, traced[1:], strict=False)
        updates = {each.name: new for each, new in pairs if not each.level}
        by_input = dict(zip(by_input, totals, strict=True))
        self._sharings.append(shared.sharing_of(updates, self._options, by_input, passes))
        if (key := (written.source, used, bool(shape.flattens))) not in self._known:
            is_signed = [each.is_signed for each in self._buffers]
            verify.verify(function, results, inputs, is_signed, keywords, self._defaults, shape)
            name = getattr(function, "__name__", "Rule")
            self._known[key] = _program(name, written, *key[1:], self._sharings[-1])
        return self._known[key]

    def _let_iterate(self, arguments: Mapping[str, Any]) -> None:
        self.iteration = iteration.sorted_arguments(arguments, self._keywords)
        self._places.update((Node("the iteration's"), at) for at in range(_C.ITERATION_OPTIONS))

    def _stored(self, buffer: Buffer) -> Buffer:
        """A number for each matrix is repeated in its rows, which any split or shard can cut."""
        is_repeated = self.iteration and buffer.level == Level.TENSOR
        return buffer._replace(level=Level.ROWS) if is_repeated else buffer

    def _changes(self, results: Sequence[Value], states: Sequence[Node]) -> dict[Node, Value]:
        """The new value of the parameter, and of each of the `states` that changes."""
        stored = dict(zip(self._states.values(), states, strict=True))
        pairs = zip([nodes.PARAM, *self._inputs], results, strict=True)
        changes = {
            stored.get(old, old): new
            for old, new in pairs
            if old is nodes.PARAM or (old.level and old is not new)
        }
        if repeated := {old: largest(new) for old, new in stored.items() if old is not new}:
            new_values = nodes.substituted(list(changes.values()), repeated)
            changes = dict(zip(changes, new_values, strict=True))
        for buffer, state in zip(self._states, states, strict=True):
            if buffer.encoding == _C.Encoding.BFLOAT16 and state in changes:
                changes[state] = to_bfloat16(changes[state])
        if isinstance(lr := self._keywords.get("lr"), Node):
            changes[nodes.PARAM] = _without_nan_at_rest(changes[nodes.PARAM], lr)
        return changes


def _most_ratio(betas: Sequence[Node], adam_moments: bool | str) -> Node:
    """The most that the first moment can be, over the root of the second."""
    ratio = Node("most_moment_ratio", (*betas[:2], source.STEP))
    if adam_moments != "corrected":
        return ratio
    first, second = (Node("sub", (1.0, Node("scalar_pow", (b, source.STEP)))) for b in betas[:2])
    return Node("mul", (ratio, Node("div", (Node("sqrt", (second,)), first))))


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
    for step in written.steps:
        program.add_exchange(step) if isinstance(step, _C.Exchange) else program.add_pass(*step)
    # If the last pass takes a total, only the shared state waits for its exchange.
    if any(each.exchange == len(program.exchanges) for each in sharing.totals):
        program.add_exchange(_C.Exchange.SUMS)
    return program
