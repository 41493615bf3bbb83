"""Running a rule on symbols, once for each way through its branches."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from .._runtime.threads import ForkSafeLock
from . import symbol
from .nodes import GRAD, PARAM, Level, Node, Value, level_of, merged
from .operations import OPERATIONS, where
from .symbol import Symbol

_MOST_PATHS = 64
# math.remainder is not torch.remainder.
_MATH = {name: vars(math)[name] for name in (OPERATIONS.keys() & vars(math).keys()) - {"remainder"}}
_patching = ForkSafeLock()


def trace(
    function: Callable[..., Any],
    states: Sequence[Node],
    keywords: Mapping[str, Any],
    shape: symbol.Shape,
    may_be_none: Collection[str] = (),
) -> list[Value]:
    """The new parameter, each new state, and then each term of a sum over the parameters.

    `keywords` holds Nodes, and tuples of them.
    """

    def symbol_for(key: str, value: Any) -> Any:
        if key in may_be_none and symbol.apply("isnan", Symbol(value)):
            return None
        return tuple(map(Symbol, value)) if isinstance(value, tuple) else Symbol(value)

    def run() -> list[Value]:  # with new symbols each time, since `*=` changes one
        symbols = {key: symbol_for(key, value) for key, value in keywords.items()}
        token = symbol.terms.set(terms := list[Value]())
        try:
            returned = function(*map(Symbol, [PARAM, GRAD, *states]), **symbols)
        finally:
            symbol.terms.reset(token)
        return _results(returned, len(states)) + terms

    token = symbol.shape.set(shape)
    try:
        with _patching, _traceable_math(getattr(function, "__globals__", {})):
            return _Explorer(run).explore([])
    finally:
        symbol.shape.reset(token)


def _results(returned: Any, states: int) -> list[Value]:
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(values) != 1 + states or any(value is None for value in values):
        raise TypeError(
            f"a rule must return the new parameter and each new state: {1 + states} values, "
            f"not {sum(value is not None for value in values)}"
        )
    return [symbol.unwrap(value) for value in values]


class _Explorer:
    def __init__(self, run: Callable[[], list[Value]]) -> None:
        self._run = run
        self._branches = 0

    def explore(self, given: list[bool]) -> list[Value]:
        """Merges the results of all paths that begin with these answers."""
        answers, conditions = list(given), list[Node]()

        def decide(condition: Node) -> bool:
            conditions.append(condition)
            if len(conditions) > len(answers):
                self._count_branch()
                answers.append(True)
            return answers[len(conditions) - 1]

        token = symbol.decide.set(decide)
        try:
            results = self._run()
        finally:
            symbol.decide.reset(token)
        for index in reversed(range(len(given), len(conditions))):
            results = _chosen(conditions[index], results, self.explore([*answers[:index], False]))
        return results

    def _count_branch(self) -> None:
        self._branches += 1
        if self._branches >= _MOST_PATHS:
            symbol.refuse(f"more than {_MOST_PATHS} paths of branches or loops", "use torch.where")


def _chosen(condition: Node, taken: list[Value], other: list[Value]) -> list[Value]:
    """Where two paths differ only in a number, the choice is made of that number alone.

    So a flag costs the passes over the elements nothing.
    """

    @functools.cache
    def choose(a: Node, b: Node) -> Value:
        if a is b:
            return a
        if condition.level == Level.OPTIONS and a.arguments and _outline(a) == _outline(b):
            pairs = zip(a.arguments, b.arguments, strict=True)
            return dataclasses.replace(a, arguments=tuple(itertools.starmap(pick, pairs)))
        return where(condition, a, b)

    def pick(a: Value, b: Value) -> Value:
        """The cache would take 0.0 for -0.0."""
        if isinstance(a, Node) and isinstance(b, Node):
            return choose(a, b)
        is_same = not isinstance(a, Node) and not isinstance(b, Node) and repr(a) == repr(b)
        return a if is_same else where(condition, a, b)

    both = merged([*taken, *other])
    pairs = itertools.zip_longest(both[: len(taken)], both[len(taken) :], fillvalue=0.0)
    return list(itertools.starmap(pick, pairs))


def _outline(node: Node) -> tuple[object, ...]:
    return node.name, node.level, node.is_tensor, *map(level_of, node.arguments)


@contextlib.contextmanager
def _traceable_math(namespace: dict[str, Any]) -> Iterator[None]:
    """The math module takes only floats. For a moment, as under torch.fx, it takes symbols too."""
    stand_ins = {id(original): _stand_in(name, original) for name, original in _MATH.items()}
    replaced = [
        (space, key, value)
        for space in (vars(math), namespace)
        for key, value in list(space.items())
        if id(value) in stand_ins
    ]
    try:
        for space, key, value in replaced:
            space[key] = stand_ins[id(value)]
        yield
    finally:
        for space, key, value in replaced:
            space[key] = value


def _stand_in(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any) -> Any:
        is_traced = any(isinstance(value, Symbol) for value in args)
        return symbol.apply(name, *args) if is_traced else original(*args)

    return function
