"""Clipping gradients in place."""

import math
import types
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from .._runtime.entry import entry_point
from . import host_gradient, layouts, list_ops, results, shards
from .host_gradient import HostGradient


@entry_point
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """torch.nn.utils.clip_grad_norm_, in one pass to measure and, if needed, one to scale.

    Returns the norm before clipping: float32 even for 16-bit gradients, float64 if the first
    gradient is. Gradients may be sparse.

    Args:
        parameters: the tensors whose gradients are clipped together.
        max_norm: the largest norm that the gradients may have afterwards.
        norm_type: the order of the norm, which may be inf.
        error_if_nonfinite: raise if the norm is inf or NaN. Only this option waits for the GPU.
        foreach: accepted as in torch, and has no effect.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([30.0, 40.0])
    >>> clip_grad_norm_([weight], 5.0), weight.grad
    (tensor(50.), tensor([3., 4.]))
    """
    limit, order = float(max_norm), float(norm_type)
    if not limit >= 0:
        raise ValueError(f"Invalid max_norm: {max_norm}; it must be at least 0")
    if math.isnan(order):
        raise ValueError("Invalid norm_type: nan")
    params = list_ops.as_list(parameters)
    if not params and isinstance(parameters, types.GeneratorType):
        warnings.warn("`parameters` is an empty generator, so nothing is clipped", stacklevel=2)
    try:
        grads = [grad for param in params if (grad := param.grad) is not None]
    except AttributeError as error:
        raise TypeError(f"parameters must be tensors, not {type(error.obj).__name__}") from None
    if not grads:
        return torch.zeros((), dtype=torch.float32)
    if shards.is_sharded(grads[0]):
        return torch.nn.utils.clip_grad_norm_(params, limit, order, error_if_nonfinite, foreach)

    places: list[int] = []  # filled on first use: only the slow path names gradients

    def describe(index: int) -> str:
        if not places:
            places.extend(place for place, param in enumerate(params) if param.grad is not None)
        return f"the gradient of parameter {places[index]}"

    has_host_gradients = HostGradient in map(type, grads)
    norm = (_norm_one_by_one if has_host_gradients else _total_norm)(grads, order, describe)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so it "
            "cannot be clipped. Pass error_if_nonfinite=False to scale by it anyway"
        )
    if limit < math.inf:
        factor = (limit / (norm + 1e-6)).clamp_(max=1.0)
        if has_host_gradients:
            _scale_one_by_one(_values_to_scale(params), factor, describe)
        else:
            try:
                _scale(grads, factor, describe)
            except layouts.SparseError:  # looking for those first would cost every other caller
                _scale(_values_to_scale(params), factor, describe)
    return norm.to(torch.promote_types(grads[0].dtype.to_real(), torch.float32))


def _values_to_scale(params: list[Tensor]) -> list[Tensor]:
    """A sparse gradient is replaced by a copy, since autograd lets several share their values."""
    for param in dict.fromkeys(params):
        if (grad := param.grad) is not None and grad.is_sparse:
            param.grad = grad.detach().coalesce().clone()
    grads = (param.grad for param in params)
    return [grad.values() if grad.is_sparse else grad for grad in grads if grad is not None]


def _total_norm(grads: list[Tensor], order: float, describe: list_ops.Describe) -> Tensor:
    op = list_ops.for_norm(grads, order, describe)
    devices = results.devices_of(op)
    if order == 0:  # torch counts the tensors that are not all zero
        return results.norm_of_each(op, devices, order, torch.float64).count_nonzero().double()
    return results.total_norm(op, devices, order, torch.float64)


def _scale(grads: list[Tensor], factor: Tensor, describe: list_ops.Describe) -> None:
    scaling = list_ops.Rewrite(grads, grads, describe, describe)
    if scaling.overlap is None:
        scaling.scale(factor, [])
    else:  # tied weights that are listed twice, which torch scales twice too
        _scale_one_by_one(grads, factor, describe)


def norm_of_each(grads: list[Tensor], order: float, describe: list_ops.Describe) -> Tensor:
    """Only one gradient at a time comes back from the host, and for the L2 norm none does."""
    if HostGradient not in map(type, grads):
        op = list_ops.for_norm(grads, order, describe)
        return results.norm_of_each(op, results.devices_of(op), order, torch.float64)

    def norm_of(index: int, grad: Tensor) -> Tensor:
        if order == 2 and host_gradient.is_whole(grad):
            return host_gradient.sum_of(grad).norm()
        plain = grad.clone() if isinstance(grad, HostGradient) else grad
        return _total_norm([plain], order, lambda _: describe(index))

    return torch.stack([norm_of(at, grad).to(grads[0].device) for at, grad in enumerate(grads)])


def _norm_one_by_one(grads: list[Tensor], order: float, describe: list_ops.Describe) -> Tensor:
    total: Tensor = torch.linalg.vector_norm(norm_of_each(grads, order, describe), order)
    return total


def _scale_one_by_one(grads: list[Tensor], factor: Tensor, describe: list_ops.Describe) -> None:
    def scale(index: int, grad: Tensor) -> None:
        def name(_: int) -> str:
            return describe(index)

        with host_gradient.edited(grad) as plain:
            list_ops.Rewrite([plain], [plain], name, name).scale(factor, [])

    for index, grad in enumerate(grads):
        scale(index, grad)
