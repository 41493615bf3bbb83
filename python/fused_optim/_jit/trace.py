"""Running a rule on symbols, once for each way through its branches."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .._runtime.threads import ForkSafeLock
from . import symbol
from .nodes import GRAD, PARAM, Node, Value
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
) -> list[Value]:
    """The new parameter, then each new state. `keywords` holds Nodes, and tuples of them."""
    inputs = [PARAM, GRAD, *states]
    symbols = {
        key: tuple(map(Symbol, value)) if isinstance(value, tuple) else Symbol(value)
        for key, value in keywords.items()
    }

    def run() -> list[Value]:  # with new symbols each time, since `*=` changes one
        return _results(function(*map(Symbol, inputs), **symbols), len(states))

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
            pairs = zip(results, self.explore([*answers[:index], False]), strict=True)
            results = [where(conditions[index], taken, other) for taken, other in pairs]
        return results

    def _count_branch(self) -> None:
        self._branches += 1
        if self._branches >= _MOST_PATHS:
            symbol.refuse(f"more than {_MOST_PATHS} paths of branches or loops", "use torch.where")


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
