"""torch's element-wise functions, in terms of those of csrc/rules/functions.h."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

from .nodes import Level, Node, Value, is_tensor, level_of


def _is_truth(value: Value) -> bool:
    return value.is_truth if isinstance(value, Node) else isinstance(value, bool)


def _call(name: str, *arguments: Value, is_truth: bool = False) -> Node:
    level = Level(functools.reduce(operator.or_, map(level_of, arguments)))
    return Node(name, arguments, level, any(map(is_tensor, arguments)), is_truth)


def _unary(name: str) -> Callable[..., Node]:
    return lambda input: _call(name, input)


def _binary(name: str, is_truth: bool = False) -> Callable[..., Node]:
    return lambda input, other: _call(name, input, other, is_truth=is_truth)


_lt, _le, _eq, _ne = (_binary(name, is_truth=True) for name in ("lt", "le", "eq", "ne"))
_maximum, _minimum = _binary("maximum"), _binary("minimum")
_abs, _sqrt, _exp = _unary("abs"), _unary("sqrt"), _unary("exp")


def _truth(value: Value) -> Value:
    return value if _is_truth(value) else _ne(value, 0)


def where(condition: Value, input: Value, other: Value) -> Node:
    is_truth = _is_truth(input) and _is_truth(other)
    return _call("where", _truth(condition), input, other, is_truth=is_truth)


def _and(input: Value, other: Value) -> Node:
    return where(input, _truth(other), False)


def _or(input: Value, other: Value) -> Node:
    return where(input, True, _truth(other))


def _xor(input: Value, other: Value) -> Node:
    return _ne(_truth(input), _truth(other))


def _not(input: Value) -> Node:
    return _eq(input, 0)


def _on_truths(function: Callable[..., Node]) -> Callable[..., Node]:
    def checked(*values: Value) -> Node:
        if not all(map(_is_truth, values)):
            raise TypeError("it takes only the results of comparisons")
        return function(*values)

    return checked


def _mul(input: Value, other: Value) -> Node:
    return _call("mul", input, other, is_truth=_is_truth(input) and _is_truth(other))


def _add(input: Value, other: Value, *, alpha: Value | None = None) -> Node:
    if _is_truth(input) and _is_truth(other) and (is_tensor(input) or is_tensor(other)):
        return _or(input, other)  # as torch adds two masks
    return _call("add", input, other if alpha is None else _mul(alpha, other))


def _sub(input: Value, other: Value, *, alpha: Value | None = None) -> Node:
    return _call("sub", input, other if alpha is None else _mul(alpha, other))


def _div(input: Value, other: Value) -> Node:
    return _call("div", input, other)


def _remainder(input: Value, other: Value) -> Node:
    rest = _call("fmod", input, other)
    return where(_and(rest, _xor(_lt(rest, 0), _lt(other, 0))), _add(rest, other), rest)


def _floor_divide(input: Value, other: Value) -> Node:
    whole = _call("round", _div(_sub(input, _remainder(input, other)), other))
    return where(other, whole, _div(input, other))


def _pow(input: Value, exponent: Value) -> Node:
    if isinstance(exponent, Node) or abs(exponent) not in (0.5, 1, 2, 3):
        return _call(
            "pow" if level_of(input) or level_of(exponent) else "scalar_pow", input, exponent
        )
    if exponent < 0:
        return _div(1, _pow(input, -exponent))
    if exponent == 0.5:
        return _sqrt(input)
    return functools.reduce(_mul, [input] * int(exponent - 1), as_number(input))


def _clamp(input: Value, min: Value | None = None, max: Value | None = None) -> Value:
    raised = input if min is None else _maximum(input, min)
    return raised if max is None else _minimum(raised, max)


def _lerp(input: Value, end: Value, weight: Value) -> Node:
    """From the nearer end, as torch does it."""
    gap = _sub(end, input)
    from_end = _sub(end, _mul(gap, _sub(1, weight)))
    return where(_lt(_abs(weight), 0.5), _add(input, _mul(weight, gap)), from_end)


def _nan_to_num(
    input: Value, nan: Value = 0.0, posinf: Value | None = None, neginf: Value | None = None
) -> Node:
    largest = _call("largest", input)
    high = where(_eq(input, math.inf), largest if posinf is None else posinf, input)
    low = where(_eq(input, -math.inf), _call("neg", largest) if neginf is None else neginf, high)
    return where(_ne(input, input), nan, low)


def _relu(input: Value, inplace: bool = False) -> Node:
    if inplace:
        raise TypeError("a rule returns new values")
    return _maximum(input, 0)


def _of_two_tensors(function: Callable[..., Node]) -> Callable[..., Node]:
    def checked(input: Value, other: Value | None = None) -> Node:
        if not isinstance(other, Node):
            raise TypeError("along a dimension, use amax or amin")
        return function(input, other)

    return checked


def as_number(input: Value) -> Node:
    if not isinstance(input, Node):
        return _mul(1, input)
    return dataclasses.replace(input, is_truth=False) if input.is_truth else input


def item(input: Value) -> Node:
    """The same value, as a Python number."""
    return Node("clone", (input,), level_of(input), is_truth=_is_truth(input))


def to_bfloat16(input: Value) -> Node:
    return _call("bfloat16", input)


def _filled(like: Value, fill_value: Value) -> Node:
    level = Level(level_of(like) | level_of(fill_value))
    return Node("where", (True, fill_value, fill_value), level, is_tensor(like))


_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log
log10 log1p log2 neg round sign sin sinh sqrt tan tanh trunc"""
_BINARY = "atan2 copysign fmax fmin fmod hypot maximum minimum"

# By torch's name.
OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: _unary(name) for name in _UNARY.split()},
    **{name: _binary(name) for name in _BINARY.split()},
    "add": _add,
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: _add(
        input, _div(_mul(value, tensor1), tensor2)
    ),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: _add(
        input, _mul(_mul(value, tensor1), tensor2)
    ),
    "bitwise_and": _on_truths(_and),
    "bitwise_not": _on_truths(_not),
    "bitwise_or": _on_truths(_or),
    "bitwise_xor": _on_truths(_xor),
    "clamp": _clamp,
    "clamp_max": lambda input, max: _minimum(input, max),
    "clamp_min": lambda input, min: _maximum(input, min),
    "clone": lambda input: input,
    "div": _div,
    "eq": _eq,
    "expand_as": lambda input, other: _filled(other, input),
    "floor_divide": _floor_divide,
    "full_like": _filled,
    "ge": lambda input, other: _le(other, input),
    "gt": lambda input, other: _lt(other, input),
    "isfinite": lambda input: _lt(_abs(input), math.inf),
    "isinf": lambda input: _eq(_abs(input), math.inf),
    "isnan": lambda input: _ne(input, input),
    "le": _le,
    "lerp": _lerp,
    "logical_and": _and,
    "logical_not": _not,
    "logical_or": _or,
    "logical_xor": _xor,
    "lt": _lt,
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "max": _of_two_tensors(_maximum),
    "min": _of_two_tensors(_minimum),
    "mul": _mul,
    "nan_to_num": _nan_to_num,
    "ne": _ne,
    "ones_like": lambda input: _filled(input, 1.0),
    "pow": _pow,
    "reciprocal": lambda input: _div(1, input),
    "relu": _relu,
    "remainder": _remainder,
    "rsqrt": lambda input: _div(1, _sqrt(input)),
    "sigmoid": lambda input: _div(1, _add(1, _exp(_call("neg", input)))),
    "square": lambda input: _mul(input, input),
    "sub": _sub,
    "where": where,
    "zeros_like": lambda input: _filled(input, 0.0),
}

_ALIASES = """absolute=abs fabs=abs negative=neg sgn=sign clip=clamp subtract=sub multiply=mul
divide=div true_divide=div greater=gt greater_equal=ge less=lt less_equal=le not_equal=ne
arctan=atan arctan2=atan2 detach=clone contiguous=clone positive=clone as_tensor=clone"""
OPERATIONS.update({pair.split("=")[0]: OPERATIONS[pair.split("=")[1]] for pair in _ALIASES.split()})
