"""Values of a trace that are single numbers, as the calls that csrc/passes/formula.h evaluates."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import _C
from .nodes import Node, Value, reached
from .symbol import Unsupported


class Formula(NamedTuple):
    inputs: Sequence[Node]  # the caller gives their values, followed by the constants
    constants: Sequence[float]
    calls: _C.Formula


def formula_of(results: Sequence[Value]) -> Formula:
    nodes = list(reached(results))
    inputs = [node for node in nodes if not node.arguments]
    calls = [node for node in nodes if node.arguments]
    used = [*results, *(argument for node in calls for argument in node.arguments)]
    constants = {_key(each): float(each) for each in used if not isinstance(each, Node)}
    places = {key: at for at, key in enumerate([*inputs, *constants, *calls])}
    try:
        compiled = _C.Formula(
            len(inputs) + len(constants),
            [(node.name, [places[_key(each)] for each in node.arguments]) for node in calls],
            [places[_key(each)] for each in results],
        )
    except ValueError as error:
        raise Unsupported(f"a rule's state in the groups is too complex: {error}") from None
    return Formula(inputs, list(constants.values()), compiled)


def _key(value: Value) -> object:
    """A dict would take 0.0 for -0.0."""
    return value if isinstance(value, Node) else repr(float(value))
