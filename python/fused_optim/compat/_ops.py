"""apex's multi-tensor ops. Each takes a chunk size, which changes nothing, a flag and its lists."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import FusedAdam, FusedLAMB, FusedSGD, ops
from .._options.argument_docs import arguments_as_in
from .._step.request import Scaling
from ._arguments import OF_OPS
from ._tensor_lists import Lists, check_lists, step_on


class MultiTensorApply:
    """Calls one of the multi_tensor_* ops.

    Args:
        chunk_size: passed on to the op, where it has no effect.
    """

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: Lists, *args: Any
    ) -> Any:
        """Returns what the op returns.

        Args:
            op: one of the multi_tensor_* functions.
            noop_flag_buffer: the op's `noop_flag`.
            tensor_lists: the op's lists of tensors.
            *args: the op's other arguments.
        """
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(65536)


@arguments_as_in(OF_OPS)
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float | Tensor
) -> None:
    """Multiplies tensors by a number.

    Args:
        noop_flag: set to 1 if an input is inf or NaN.
        tensor_lists: the inputs, and the outputs.
        scale: the factor.
    """
    check_lists(tensor_lists, 2)
    _raise_flag(noop_flag, ops.scale_(tensor_lists[0], scale, out=tensor_lists[1]))


@arguments_as_in(OF_OPS)
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the norm of all the tensors, and a vector that is empty unless `per_tensor` is set.

    Args:
        noop_flag: set to 1 if the norm is not finite.
        tensor_lists: one list of tensors.
        per_tensor: also return the norm of each tensor.
    """
    check_lists(tensor_lists, 1)
    if per_tensor:
        each = ops.l2norm(tensor_lists[0], per_tensor=True)
        total = ops.l2norm(each)
    else:
        total = ops.l2norm(tensor_lists[0])
        each = total.new_empty(0)
    _raise_flag(noop_flag, ~total.isfinite())
    device = total.device if tensor_lists[0] else noop_flag.device
    return total.reshape(1).to(device), each.to(device)


@arguments_as_in(OF_OPS)
def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    div_scale: float = -1,
) -> None:
    """Takes a step of Adam, in place.

    Args:
        tensor_lists: gradients, parameters, both moments, and perhaps float32 masters.
    """
    check_lists(tensor_lists, 4, 5)
    grads, params, means, squares, *masters = tensor_lists
    make = functools.partial(
        FusedAdam,
        lr=lr,
        betas=(beta1, beta2),
        eps=epsilon,
        weight_decay=weight_decay,
        decoupled_weight_decay=_is_decoupled(mode),
        bias_correction=bool(bias_correction),
    )
    for tensors in masters:
        _check_copies(tensors, params)
    scaling = Scaling(div_scale) if div_scale > 0 else None
    buffers = {"exp_avg": means, "exp_avg_sq": squares}
    step_on(make, grads, masters[0] if masters else params, buffers, step, scaling)
    for tensors in masters:
        ops.scale_(tensors, 1.0, out=params)


@arguments_as_in(OF_OPS, FusedSGD)
def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
) -> None:
    """Takes a step of SGD, in place.

    Args:
        noop_flag: if it is not 0, nothing is changed.
        tensor_lists: gradients, parameters, momenta, and perhaps tensors that get copies of the new
            weights.
        wd: the weight decay.
        first_run: start the momenta afresh from the gradients.
        scale: the gradients are multiplied by this number.
    """
    check_lists(tensor_lists, 3, 4)
    grads, params, momenta, *copies = tensor_lists
    group = {"momentum": momentum, "dampening": dampening, "nesterov": bool(nesterov)}

    def make(aliases: list[Tensor], **options: Any) -> FusedSGD:
        options.update(lr=lr, weight_decay=wd, wd_after_momentum=bool(wd_after_momentum))
        return FusedSGD([{"params": aliases, **group}], **options)

    for tensors in copies:
        _check_copies(params, tensors)
    scaling = Scaling(1 / scale if scale else float("inf"), overflow=noop_flag)
    step_on(make, grads, params, {"momentum_buffer": momenta}, 1 if first_run else 2, scaling)
    for tensors in copies:
        for param, copy in zip(params, tensors, strict=True):
            is_skipped = noop_flag.reshape(()).to(copy.device) != 0
            copy.detach().copy_(torch.where(is_skipped, copy.detach(), param.detach()))


@arguments_as_in(OF_OPS, FusedLAMB)
def multi_tensor_lamb(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = None,
) -> None:
    """Takes a step of LAMB, in place.

    Args:
        tensor_lists: gradients, parameters, and both moments.
        global_grad_norm: the norm of all the gradients, by which they are clipped.
        max_grad_norm: the limit of that norm. 0 turns clipping off.
    """
    check_lists(tensor_lists, 4)
    grads, params, means, squares = tensor_lists
    make = functools.partial(
        FusedLAMB,
        lr=lr,
        betas=(beta1, beta2),
        eps=epsilon,
        weight_decay=weight_decay,
        decoupled_weight_decay=_is_decoupled(mode),
        bias_correction=bool(bias_correction),
        grad_averaging=bool(grad_averaging),
        use_nvlamb=bool(use_nvlamb),
        max_grad_norm=None,
    )
    excess = (torch.as_tensor(global_grad_norm, dtype=torch.float32) / max_grad_norm).clamp(min=1)
    scaling = Scaling(excess) if max_grad_norm > 0 else None
    step_on(make, grads, params, {"exp_avg": means, "exp_avg_sq": squares}, step, scaling)


def _raise_flag(flag: Tensor, condition: Tensor) -> None:
    flag.masked_fill_(condition.to(flag.device), 1)


def _is_decoupled(mode: int) -> bool:
    if mode not in (0, 1):
        raise ValueError(f"mode must be 0 (L2) or 1 (decoupled), not {mode!r}")
    return bool(mode)


def _check_copies(sources: Any, copies: Any) -> None:
    for index, (source, copy) in enumerate(zip(sources, copies, strict=True)):
        if (source.shape, source.device) != (copy.shape, copy.device):
            raise ValueError(f"tensor {index} and its master differ in shape or device")
