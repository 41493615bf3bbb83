"""Computing what a trace stands for with torch, as csrc/rules/functions.h would."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from . import iteration
from .nodes import DIRECTION, ORTHOGONAL, Level, Node, Value, operand_of, reached

# The other functions have torch's own names.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "bfloat16": lambda values: values.bfloat16(),
    "largest": lambda like: torch.full_like(like, torch.finfo(like.dtype).max),
    ORTHOGONAL: iteration.stand_in,
    "scalar_pow": torch.pow,
    "where": lambda condition, taken, other: torch.where(condition != 0, taken, other),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.sum,
    "add_in_group": torch.sum,
    "add_squares": lambda values, dims, keepdim: values.square().sum(dims, keepdim),
    "max": torch.amax,
}


def shape_of(level: Level, shape: Sequence[int]) -> list[int]:
    """Of a value that belongs to a parameter of `shape`."""
    if level <= Level.TENSOR:
        return []
    gone = {Level.ROWS: (1,), Level.COLUMNS: (2,), Level.MATRICES: (1, 2)}.get(level, ())
    return [1 if len(shape) - dim in gone else size for dim, size in enumerate(shape)]


def evaluate(
    results: Sequence[Value],
    inputs: Mapping[str, Tensor | float],
    dtype: torch.dtype,
    shape: Sequence[int],
) -> list[Tensor]:
    """`inputs` is keyed by the names of nodes. What would be a Python number is float64."""
    known: dict[Node, Tensor] = {}

    def value_of(value: Value) -> Tensor:
        if isinstance(value, Node):
            return known[value]
        return torch.tensor(value, dtype=torch.float64, device="cpu")

    def compute(node: Node, own: torch.dtype) -> Tensor:
        if not node.arguments:
            given = inputs[node.name]
            return given.to(own) if isinstance(given, Tensor) else value_of(given).to(own)
        if node.name == DIRECTION:
            return known[operand_of(node)].to(own).expand(shape)
        if node.fold is None:
            function = _FUNCTIONS.get(node.name) or getattr(torch, node.name)
            return function(*(value_of(each).to(own) for each in node.arguments)).to(own)
        operand, is_whole = operand_of(node), node.level == Level.TENSOR
        values = known[operand].to(own).expand(shape_of(operand.level, shape))
        is_down = (operand.level ^ node.level) & Level.ROWS
        return _REDUCTIONS[node.name](
            values, () if is_whole else -2 if is_down else -1, not is_whole
        )

    for node in reached(results):
        known[node] = compute(node, dtype if node.is_tensor else torch.float64)
    return [value_of(result).to(dtype) for result in results]
