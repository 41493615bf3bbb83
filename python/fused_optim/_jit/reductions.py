"""torch's reductions, in terms of the three that the kernels can take."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import _C
from .nodes import LENGTHS, Level, Node, Value, level_of
from .operations import OPERATIONS, as_number

# None is the whole tensor. Otherwise it has -1, -2 or both.
Axes = frozenset[int] | None
_VARIES_ALONG = {-1: Level.COLUMNS & ~Level.MATRICES, -2: Level.ROWS & ~Level.MATRICES}
_abs, _neg, _pow, _sub = (OPERATIONS[name] for name in ("abs", "neg", "pow", "sub"))


def count_of(level: Level, axes: Axes = None) -> Value:
    """How many numbers a value of that level has, in all or along some axes."""
    lengths: list[Value] = [
        LENGTHS[axis] for axis in axes or _VARIES_ALONG if level & _VARIES_ALONG[axis]
    ]
    if axes is None and level >= Level.MATRICES:
        lengths.append(LENGTHS[0])
    return functools.reduce(OPERATIONS["mul"], lengths) if lengths else 1.0


def _fold(fold: _C.Fold, value: Value, axes: Axes) -> Value:
    """An axis at a time. One along which the value is the same everywhere has a length of 1."""
    levels = [level_of(value)]
    if axes is None:
        levels.append(min(levels[0], Level.TENSOR))
    for axis in sorted(axes or (), reverse=True):
        levels.append(Level(levels[-1] & ~_VARIES_ALONG[axis]))
    for level in levels:
        if level != level_of(value):
            value = Node(fold.name.lower(), (value,), level, is_tensor=True, fold=fold)
            fold = _C.Fold.ADD if fold == _C.Fold.ADD_SQUARES else fold
    return OPERATIONS["square"](value) if fold == _C.Fold.ADD_SQUARES else as_number(value)


def _sum(value: Value, axes: Axes) -> Value:
    return _fold(_C.Fold.ADD, value, axes)


def _mean(value: Value, axes: Axes) -> Value:
    return OPERATIONS["div"](_sum(value, axes), count_of(level_of(value), axes))


def _amax(value: Value, axes: Axes) -> Value:
    return _fold(_C.Fold.MAX, value, axes)


def largest(value: Node) -> Node:
    """Of all its numbers."""
    return Node("max", (value,), Level.TENSOR, is_tensor=True, fold=_C.Fold.MAX)


def _amin(value: Value, axes: Axes) -> Value:
    return _neg(_amax(_neg(value), axes))


def _var(value: Value, axes: Axes, correction: float) -> Value:
    """From the distances to the mean, which takes a second pass but cannot cancel."""
    squares = _fold(_C.Fold.ADD_SQUARES, _sub(value, _mean(value, axes)), axes)
    freedom = OPERATIONS["maximum"](_sub(count_of(level_of(value), axes), correction), 0)
    return OPERATIONS["div"](squares, freedom)


def _norm(value: Value, axes: Axes, order: Any = None) -> Value:
    order = 2 if order is None or order == "fro" else order
    if not isinstance(order, int | float):
        raise TypeError("its order must be a constant number")
    if order == 2:
        return OPERATIONS["sqrt"](_fold(_C.Fold.ADD_SQUARES, value, axes))
    if math.isinf(order):
        return (_amax if order > 0 else _amin)(_abs(value), axes)
    if order == 0:
        return _sum(OPERATIONS["ne"](value, 0), axes)
    return _pow(_sum(_pow(_abs(value), order), axes), 1 / order)


# A reduction's operand, `dim` and `keepdim`, and the function of the operand and the axes.
Parsed = tuple[Any, int | Sequence[int] | None, bool, Callable[[Value, Axes], Value]]


def _plain(reduce: Callable[[Value, Axes], Value]) -> Callable[..., Parsed]:
    return lambda input, dim=None, keepdim=False: (input, dim, keepdim, reduce)


def _parse_norm(input: Any, p: Any = None, dim: Any = None, keepdim: bool = False) -> Parsed:
    return input, dim, keepdim, functools.partial(_norm, order=p)


def _spread(finish: Callable[[Value], Value]) -> Callable[..., Parsed]:
    def parse(
        input: Any,
        dim: Any = None,
        unbiased: Any = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Parsed:
        if isinstance(dim, bool):  # torch takes `unbiased` in that place too
            dim, unbiased = None, dim
        lost = unbiased if correction is None else correction
        if not isinstance(lost, int | float):
            raise TypeError("its correction must be a constant")
        return input, dim, keepdim, lambda value, axes: finish(_var(value, axes, float(lost)))

    return parse


# By torch's name. Each takes torch's arguments.
REDUCTIONS: dict[str, Callable[..., Parsed]] = {
    "sum": _plain(_sum),
    "mean": _plain(_mean),
    "amax": _plain(_amax),
    "amin": _plain(_amin),
    "var": _spread(OPERATIONS["clone"]),
    "std": _spread(OPERATIONS["sqrt"]),
    "norm": _parse_norm,
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: _parse_norm(
        x, ord, dim, keepdim
    ),
}
