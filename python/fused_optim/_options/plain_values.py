"""Turning what configuration libraries and numpy hand us into plain Python values."""

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .offload import Offload

_PLAIN = (float, int, bool, str, bytes, type(None))


def unsaved() -> dict[str, Any]:
    """Stands in a group for an option that stays as the optimizer was given it.

    A key cannot simply be left out, because torch's flattened state dicts need every key that the
    live group has. But a distributed checkpoint stores nothing for an empty dict, and so does not
    miss the option in a folder that lacks it.
    """
    return {}


def is_unsaved(value: object) -> bool:
    return isinstance(value, dict) and not value


def plain(value: Any) -> Any:
    """An equal value that `torch.load(weights_only=True)` accepts, if we know of one.

    >>> from fractions import Fraction
    >>> plain({"betas": (Fraction(1, 2), range(2)), "dtype": torch.int8})
    {'betas': (0.5, [0, 1]), 'dtype': 'int8'}
    """
    if type(value) in _PLAIN or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fspath(value))  # str() would give an enum's name
    if hasattr(type(value), "tolist"):  # numpy's numbers and arrays
        value = value.tolist()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Offload):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value
