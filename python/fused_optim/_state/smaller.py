"""The options that make state smaller, which `estimate` and our errors about memory suggest."""

from collections.abc import Mapping
from typing import Any

from .._options.groups import Group

_STOCHASTIC = {"master_weights": None, "stochastic_rounding": True}
# From the smallest loss of precision to the largest.
SMALLER: list[Group] = [
    {"state_dtype": "bfloat16"},
    {"state_dtype": "int8"},
    _STOCHASTIC,
    {**_STOCHASTIC, "state_dtype": "int8"},
    {**_STOCHASTIC, "state_dtype": "int4"},
]
COMMAND = "`python -m fused_optim.estimate MODEL` lists all that fits this machine"


def as_typed(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in options.items() if value is not None)
