"""Computing what a trace stands for with torch, as csrc/rules/functions.h would."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .operations import Node, Value

# The other functions have torch's own names.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "largest": lambda like: torch.full_like(like, torch.finfo(like.dtype).max),
    "scalar_pow": torch.pow,
    "where": lambda condition, taken, other: torch.where(condition != 0, taken, other),
}


def evaluate(
    results: Sequence[Value], inputs: Mapping[str, Tensor | float], dtype: torch.dtype
) -> list[Tensor]:
    """`inputs` is keyed by the names of nodes. What is the same for all elements is float64."""
    known: dict[Node, Tensor] = {}

    def value_of(value: Value) -> Tensor:
        if not isinstance(value, Node):
            return torch.tensor(value, dtype=torch.float64, device="cpu")
        if value not in known:
            known[value] = compute(value, dtype if value.varies else torch.float64)
        return known[value]

    def compute(node: Node, own: torch.dtype) -> Tensor:
        if not node.arguments:
            return torch.as_tensor(inputs[node.name], dtype=own, device="cpu")
        function = _FUNCTIONS.get(node.name) or getattr(torch, node.name)
        return function(*[value_of(argument).to(own) for argument in node.arguments]).to(own)

    return [value_of(result).to(dtype) for result in results]
