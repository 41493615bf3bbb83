"""The three public attributes in which a torch.optim.Optimizer keeps everything."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .groups import Group


class Tables(NamedTuple):
    """Take them afresh for each call: other code edits them, and load_state_dict replaces them."""

    groups: list[Group]
    state: dict[Any, Any]
    defaults: Group

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "Tables":
        return cls(optimizer.param_groups, optimizer.state, optimizer.defaults)

    def params(self) -> Iterator[Tensor]:
        return (param for group in self.groups for param in group["params"])
