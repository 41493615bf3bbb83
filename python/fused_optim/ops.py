"""Operations on many tensors at once, of any mix of float dtypes and devices."""

import numbers as _numbers
from collections.abc import Iterable

import torch
from torch import Tensor

from . import _entry, _results, _sweeps

__all__ = ["l2norm", "scale_"]


@_entry.entry_point
def l2norm(tensors: Tensor | Iterable[Tensor], *, per_tensor: bool = False) -> Tensor:
    """The L2 norm of all the elements or, with `per_tensor`, of each tensor's.

    The result is float32, on the first tensor's device. It is summed in float64 and in a fixed
    order, so it repeats exactly.

    >>> l2norm([torch.tensor([3.0]), torch.tensor([4.0], dtype=torch.bfloat16)])
    tensor(5.)
    """
    sweep = _sweeps.for_norm(_sweeps.as_list(tensors), 2.0, "tensors[{}]".format)
    gather = _results.norm_of_each if per_tensor else _results.total_norm
    return gather(sweep, _results.devices_of(sweep), 2.0, torch.float32)


@_entry.entry_point
def scale_(
    tensors: Tensor | Iterable[Tensor],
    factor: float | Tensor,
    *,
    out: Tensor | Iterable[Tensor] | None = None,
) -> Tensor:
    """Multiplies by `factor`, in place or into `out`, whose dtypes may differ.

    Returns a 0-d bool tensor, on the first tensor's device: whether an input was inf or NaN.

    >>> values = [torch.tensor([1.0, float("inf")])]
    >>> scale_(values, 0.5), values
    (tensor(True), [tensor([0.5000,    inf])])
    """
    if not isinstance(factor, Tensor | float | _numbers.Real):
        raise TypeError(f"factor must be a real number or a tensor, not {factor!r}")
    if isinstance(factor, Tensor) and (factor.numel() != 1 or factor.is_complex()):
        raise ValueError(f"factor must have one real element, not {factor!r}")
    inputs = _sweeps.as_list(tensors)
    outputs = inputs if out is None else _sweeps.as_list(out)
    if len(outputs) != len(inputs):
        raise ValueError(f"out has {len(outputs)} tensors, but there are {len(inputs)} to scale")

    output_name = "tensors[{}]" if out is None else "out[{}]"
    scaling = _sweeps.Scale(inputs, outputs, "tensors[{}]".format, output_name.format)
    if scaling.overlap is not None:
        raise ValueError("the tensors at {} and {} share memory".format(*scaling.overlap))
    devices = scaling.devices or [_results.CPU]
    flags = [torch.zeros((), dtype=torch.bool, device=device) for device in devices]
    # The factor may be one of the values being scaled.
    scaling.run(factor.detach().clone() if isinstance(factor, Tensor) else factor, flags)
    for flag in flags[1:]:
        flags[0] |= flag.to(devices[0])
    return flags[0]
