"""Taking one step on bare lists of tensors, as the peers' low-level ops do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._optimizers.base import FusedOptimizer, update
from .._step.request import Scaling, StepRequest
from .._tensors import layouts

Lists = Sequence[Sequence[Tensor]]


def check_lists(tensor_lists: Lists, *counts: int) -> None:
    if len(tensor_lists) not in counts:
        expected = " or ".join(map(str, counts))
        raise ValueError(f"tensor_lists must have {expected} lists, not {len(tensor_lists)}")
    if len(lengths := {len(tensors) for tensors in tensor_lists}) > 1:
        raise ValueError(f"tensor_lists must be equally long, not {sorted(lengths)}")


def step_on(
    make: Callable[..., FusedOptimizer],
    grads: Sequence[Tensor],
    params: Sequence[Tensor],
    buffers: dict[str, Sequence[Tensor]],
    step: Any,
    scaling: Scaling | None = None,
) -> None:
    """`step` counts from 1. The optimizer lasts for this call, and borrows the tensors."""
    if not params:
        return
    if not step >= 1:
        raise ValueError(f"step counts from 1, but is {step}")
    aliases = [param.detach() for param in params]
    optimizer = make(aliases, master_weights=False)
    counts = torch.full(
        (len(params),), float(step) - 1, dtype=torch.float32, device=params[0].device
    )
    for index, (alias, count) in enumerate(zip(aliases, counts.unbind(), strict=True)):
        optimizer.state[alias] = {"step": count, **{k: v[index] for k, v in buffers.items()}}
    for name, tensors in buffers.items():
        for index, tensor in enumerate(tensors):
            layouts.check_writable(tensor, f"{name}[{index}]")
    gradients = dict(zip(map(id, aliases), grads, strict=True))
    update(optimizer, StepRequest(scaling or Scaling(), gradients=gradients))

    # Buffers of another dtype or layout were converted for the step.
    for name, tensors in buffers.items():
        for alias, given in zip(aliases, tensors, strict=True):
            if (updated := optimizer.state[alias][name]) is not given:
                given.detach().copy_(updated)
