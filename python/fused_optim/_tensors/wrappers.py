"""Tensor subclasses that wrap one plain tensor, as torchao's float8 and int8 training makes them.

Such a wrapper changes only how its layer multiplies, so a step updates the tensor inside.
"""

from typing import Any

import torch
from torch import Tensor

# What torchao computes from the weights ahead of FSDP2's all-gather. None makes it do so afresh.
_CACHES = ("_precomputed_scale",)
_PLAIN = (Tensor, torch.nn.Parameter)
# By class, the attribute that holds the values, or None if the class is no such wrapper.
_attributes: dict[type, str | None] = {}


def inner(tensor: Any) -> Any:
    """The plain tensor of a wrapper. Anything else is returned as it is."""
    if (cls := type(tensor)) not in _attributes:
        _attributes[cls] = _attribute_of(tensor) if hasattr(cls, "__tensor_flatten__") else None
    if (name := _attributes[cls]) is None or type(held := getattr(tensor, name)) not in _PLAIN:
        return tensor
    is_alike = (held.shape, held.dtype, held.device) == (tensor.shape, tensor.dtype, tensor.device)
    return held if is_alike else tensor


def for_writing(tensor: Any) -> Any:
    """As `inner`, and the wrapper forgets what it has computed from its present values."""
    if (held := inner(tensor)) is not tensor:
        vars(tensor).update(dict.fromkeys(vars(tensor).keys() & _CACHES))
    return held


def check(tensor: Tensor, what: str) -> None:
    """Raises if a wrapper has other values than its plain tensor, as one that scales it has."""
    if (held := inner(tensor)) is tensor:
        return
    shown = inner(tensor.detach() * 1)
    if type(shown) is not Tensor or not torch.allclose(shown, held, 0, 0, equal_nan=True):
        raise TypeError(
            f"{what} is a {type(tensor).__name__}, whose values are not those of the tensor that "
            "it wraps; expected a plain tensor"
        )


def _attribute_of(tensor: Any) -> str | None:
    """torch's own wrappers stand for something else: a shard, or a result that has yet to come."""
    if type(tensor).__module__.startswith("torch."):
        return None
    names = [name for name in tensor.__tensor_flatten__()[0] if name not in _CACHES]
    return names[0] if len(names) == 1 else None
