"""What a call of `orthogonalize` becomes in a trace: the passes of csrc/rules/iteration.h.

The call is a reduction, which sums the squares of the direction as it is written, and a node that
depends on that sum and stands for the orthogonal direction.
"""

import contextvars
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from . import symbol
from .nodes import DIRECTION, ORTHOGONAL, Level, Node, Value, level_of, reached

#: Whether a function is being called on samples, to check its trace.
is_sampled = contextvars.ContextVar("is_sampled", default=False)


def is_traced() -> bool:
    return is_sampled.get() or symbol.terms.get(None) is not None


def stand_in(x: Tensor) -> Tensor:
    """For the samples. The iteration's rounding to 16 bits would hide a fault of the trace."""
    return torch.tanh(x / (x.norm() + 1) + x.flip(-1))


def trace(x: Any, steps: object, coefficients: object) -> Any:
    if is_sampled.get():
        return stand_in(x)
    shape = symbol.shape.get()
    shape.matters = True
    if shape.ndim != 2:
        raise symbol.Misfit("`orthogonalize` takes matrices. Branch on `param.ndim`")
    if level_of(value := symbol.unwrap(x)) != Level.ELEMENTS:
        symbol.refuse("`orthogonalize` on this value", "it takes one of the parameter's shape")
    arguments = {"ns_steps": _given(steps), "ns_coefficients": _given(coefficients)}
    if shape.iteration not in (None, arguments):
        symbol.refuse("`orthogonalize` with two sets of arguments", "make them hyperparameters")
    shape.iteration = arguments
    squares = Node(DIRECTION, (value,), Level.TENSOR, is_tensor=True, fold=_C.Fold.ADD_SQUARES)
    return symbol.Symbol(Node(ORTHOGONAL, (squares,), Level.ELEMENTS, is_tensor=True))


def _given(argument: Any) -> Any:
    """With tuples for lists, and nodes for symbols."""
    if isinstance(argument, Tensor):
        return _given(argument.tolist())
    if isinstance(argument, list | tuple):
        return tuple(map(_given, argument))
    return symbol.unwrap(argument) if isinstance(argument, symbol.Symbol) else argument


def is_in(results: Sequence[Value]) -> bool:
    """Raises if the results need several iterations."""
    count = sum(node.name == ORTHOGONAL for node in reached(results))
    if count > 1:
        symbol.refuse("`orthogonalize` twice", "choose its input first, and call it once")
    return bool(count)


def sorted_arguments(
    arguments: Mapping[str, Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The constants, and for each of the others the name of the hyperparameter that it is."""
    names = {given: key for key, given in keywords.items() if key != "step"}
    constants = {key: given for key, given in arguments.items() if given not in names}
    if any(map(_has_nodes, constants.values())):
        symbol.refuse(
            "`orthogonalize` with computed arguments",
            "`steps` and `coefficients` must each be a constant, or a hyperparameter as it is",
        )
    return constants, {key: names[given] for key, given in arguments.items() if given in names}


def _has_nodes(given: Any) -> bool:
    return any(map(_has_nodes, given)) if isinstance(given, tuple) else isinstance(given, Node)
