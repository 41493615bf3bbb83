"""Operations on many tensors at once, of any mix of float dtypes and devices."""

import math as _math
import numbers as _numbers
from collections.abc import Iterable

import torch
from torch import Tensor

from ._runtime import cuda_graphs as _cuda_graphs
from ._runtime import entry as _entry
from ._tensors import list_ops as _list_ops
from ._tensors import results as _results

__all__ = ["add_noise_", "l2norm", "scale_"]


@_entry.entry_point
def l2norm(tensors: Tensor | Iterable[Tensor], *, per_tensor: bool = False) -> Tensor:
    """The L2 norm of all the elements or, with `per_tensor`, of each tensor's.

    The result is float32, on the first tensor's device. It is summed in float64 and in a fixed
    order, so it repeats exactly.

    Args:
        tensors: one tensor or several.
        per_tensor: return a vector with the norm of each tensor.

    >>> l2norm([torch.tensor([3.0]), torch.tensor([4.0], dtype=torch.bfloat16)])
    tensor(5.)
    """
    op = _list_ops.for_norm(_list_ops.as_list(tensors), 2.0, "tensors[{}]".format)
    gather = _results.norm_of_each if per_tensor else _results.total_norm
    return gather(op, _results.devices_of(op), 2.0, torch.float32)


@_entry.entry_point
def scale_(
    tensors: Tensor | Iterable[Tensor],
    factor: float | Tensor,
    *,
    out: Tensor | Iterable[Tensor] | None = None,
) -> Tensor:
    """Multiplies by `factor`, in place or into `out`, whose dtypes may differ.

    Returns a 0-d bool tensor, on the first tensor's device: whether an input was inf or NaN.

    Args:
        tensors: one tensor or several.
        factor: a number, or a tensor of one element.
        out: a tensor of the same shape for each input. By default the inputs are overwritten.

    >>> values = [torch.tensor([1.0, float("inf")])]
    >>> scale_(values, 0.5), values
    (tensor(True), [tensor([0.5000,    inf])])
    """
    _check_scalar(factor, "factor")
    inputs = _list_ops.as_list(tensors)
    outputs = inputs if out is None else _list_ops.as_list(out)
    if len(outputs) != len(inputs):
        raise ValueError(f"out has {len(outputs)} tensors, but there are {len(inputs)} to scale")

    output_name = "tensors[{}]" if out is None else "out[{}]"
    scaling = _rewrite(inputs, outputs, output_name)
    devices = scaling.devices or [_results.CPU]
    flags = [torch.zeros((), dtype=torch.bool, device=device) for device in devices]
    scaling.scale(_own_copy(factor), flags)
    for flag in flags[1:]:
        flags[0] |= flag.to(devices[0])
    return flags[0]


@_entry.entry_point
def add_noise_(
    tensors: Tensor | Iterable[Tensor], std: float | Tensor, *, seed: int | None = None
) -> None:
    """Adds `std` times standard normal noise to each element, and to both parts of a complex one.

    The same seed gives the same noise to the same list on the same kind of device, so a negative
    `std` takes it back, to within rounding.

    Args:
        tensors: one tensor or several, changed in place.
        std: a number, or a tensor of one element.
        seed: an integer below 2**64. By default it is drawn from torch's CPU generator.

    >>> values = [torch.zeros(1000)]
    >>> add_noise_(values, 0.5, seed=7)
    >>> round(float(values[0].std()), 1)
    0.5
    >>> add_noise_(values, -0.5, seed=7)
    >>> bool(values[0].any())
    False
    """
    _check_scalar(std, "std")
    if not isinstance(std, Tensor) and not _math.isfinite(std):
        raise ValueError(f"std must be finite, not {std}")
    if seed is not None and not (isinstance(seed, _numbers.Integral) and 0 <= seed < 2**64):
        raise ValueError(f"Invalid seed: {seed!r}; expected an integer from 0 to 2**64 - 1")
    _cuda_graphs.refuse("add_noise_, since each replay would add the same noise")
    targets = _list_ops.as_list(tensors)
    adding = _rewrite(targets, targets, "tensors[{}]")
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device=_results.CPU))
    adding.add_noise(_own_copy(std), int(seed))


def _check_scalar(value: object, name: str) -> None:
    if not isinstance(value, Tensor | float | _numbers.Real):
        raise TypeError(f"{name} must be a real number or a tensor, not {value!r}")
    if isinstance(value, Tensor) and (value.numel() != 1 or value.is_complex()):
        raise ValueError(f"{name} must have one real element, not {value!r}")


def _own_copy(scalar: float | Tensor) -> float | Tensor:
    """It may be one of the values about to be written."""
    return scalar.detach().clone() if isinstance(scalar, Tensor) else scalar


def _rewrite(inputs: list[Tensor], outputs: list[Tensor], output_name: str) -> _list_ops.Rewrite:
    rewrite = _list_ops.Rewrite(inputs, outputs, "tensors[{}]".format, output_name.format)
    if rewrite.overlap is not None:
        raise ValueError("the tensors at {} and {} share memory".format(*rewrite.overlap))
    return rewrite
