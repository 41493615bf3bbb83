"""What a case of the benchmark consists of."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ._timing import Call
from ._workloads import Shapes

OURS = "ours"

# A contender takes the parameters and returns what is timed.
Contender = Callable[[list[Tensor]], Call]


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    bytes_per_element: float
    contenders: dict[str, Contender]
    # What the first call must give, from the parameters as they are before it.
    expected: Callable[[list[Tensor]], Iterable[Tensor]]
    # What it did give, from the parameters and what it returned.
    outcome: Callable[[list[Tensor], Any], list[Tensor]] = lambda params, _: params
    dtype: torch.dtype = torch.float32
    grad_offset: int = 0
    tolerance: float = 1e-5
    # The peers whose result is meant to differ, and is not checked.
    variants: tuple[str, ...] = ()
    by_default: bool = True
    # Which of a workload's shapes it takes.
    select: Callable[[Shapes], Shapes] = list
