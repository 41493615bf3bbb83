"""The graph that tracing a rule makes."""

import dataclasses
import enum
import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from .. import _C


class Level(enum.IntEnum):
    """What a value has one number for. The bits of two levels together are that of their sum."""

    OPTIONS = 0  # it depends only on hyperparameters and the step count
    TENSOR = 1
    MATRICES = 3
    ROWS = 7
    COLUMNS = 11
    ELEMENTS = 15

    @property
    def space(self) -> _C.Space:
        space: _C.Space = getattr(_C.Space, self.name)
        return space


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A call of a function of functions.h, a reduction, or with no arguments an input."""

    name: str
    arguments: tuple["Value", ...] = ()
    level: Level = Level.OPTIONS
    # Whether the rule's function would have a tensor here if it were called eagerly, or a number.
    is_tensor: bool = False
    is_truth: bool = False
    # Only a reduction has this. Its one argument is a Node of a finer level, except in a total.
    fold: _C.Fold | None = None


Value = Node | float

PARAM, GRAD = (Node(name, level=Level.ELEMENTS, is_tensor=True) for name in "pg")
# How many matrices the whole parameter has, and how many rows and columns each of those has.
LENGTHS = tuple(Node(name, level=Level.TENSOR) for name in ("matrices", "rows", "columns"))
# The names of the two nodes that iteration.py makes.
DIRECTION, ORTHOGONAL = "direction", "orthogonal"


def state_input(index: int, level: Level) -> Node:
    return Node(f"state[{index}]", level=level, is_tensor=True)


@functools.cache
def total_input(index: int, in_group: bool) -> Node:
    """Stands for what a rule's call of sum_over_parameters returns, by the number of that call."""
    return Node(f"total[{index}, {in_group}]", level=Level.TENSOR, is_tensor=True)


def level_of(value: Value) -> Level:
    return value.level if isinstance(value, Node) else Level.OPTIONS


def is_tensor(value: Value) -> bool:
    return isinstance(value, Node) and value.is_tensor


def operand_of(reduction: Node) -> Node:
    (operand,) = reduction.arguments
    assert isinstance(operand, Node)
    return operand


def reached(
    values: Iterable[Value], stops: Callable[[Node], bool] = lambda _: False
) -> Iterator[Node]:
    """Each node that the values depend on, after its arguments. Those of a stop are left out."""
    seen: set[Node] = set()

    def visit(value: Value) -> Iterator[Node]:
        if isinstance(value, Node) and value not in seen:
            seen.add(value)
            for argument in () if stops(value) else value.arguments:
                yield from visit(argument)
            yield value

    for value in values:
        yield from visit(value)


def substituted(values: Sequence[Value], replacements: Mapping[Node, Node]) -> list[Value]:
    """With some inputs replaced, each by a node of its level."""
    new: dict[Value, Value] = {}
    for node in reached(values):
        arguments = tuple(
            new.get(each, each) if isinstance(each, Node) else each for each in node.arguments
        )
        new[node] = (
            dataclasses.replace(node, arguments=arguments)
            if arguments
            else replacements.get(node, node)
        )
    return [new.get(value, value) for value in values]


def merged(results: Sequence[Value]) -> list[Value]:
    """The same values, with one node for each distinct expression. Inputs stay as they are."""
    known: dict[object, Node] = {}
    replaced: dict[Node, Node] = {}

    def new(value: Value) -> Value:
        return replaced[value] if isinstance(value, Node) else value

    for node in reached(results):
        arguments = tuple(map(new, node.arguments))
        is_copy = node.name == "clone" or (node.name == "where" and arguments[1] is arguments[2])
        if is_copy and isinstance(same := arguments[-1], Node) and same.level == node.level:
            replaced[node] = same
            continue
        spelled = (each if isinstance(each, Node) else struct.pack("d", each) for each in arguments)
        own = dataclasses.replace(node, arguments=arguments) if arguments else node
        replaced[node] = known.setdefault((node.name, node.level, *spelled), own)
    return list(map(new, results))
