"""One step: plan and check it, take the norm if one is needed, then update."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from . import _C, _groups, _results, _threads
from ._resolver import Resolver

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer


class Scaling(NamedTuple):
    """What a GradScaler asks of a step."""

    loss_scale: Tensor | float = 1.0
    overflow: Tensor | float = 0.0
    find_overflow: bool = False


class Outcome(NamedTuple):
    skipped: Tensor
    grad_norm: Tensor | None = None
    # If the rule measures: the parameters that had gradients, and a ratio for each.
    ratios: tuple[list[Tensor], Tensor] | None = None


def take_step(optimizer: "FusedOptimizer", scaling: Scaling) -> Outcome:
    settings = optimizer._settings
    skip_nonfinite = bool(settings.skip_nonfinite or scaling.find_overflow)
    takes_norm = bool(settings.max_grad_norm) or skip_nonfinite
    resolver = Resolver(optimizer, takes_norm or optimizer._measures)
    plan = _plan(optimizer, resolver)
    devices = _results.devices_of(plan)
    if not devices:
        grad_norm = torch.zeros((), dtype=torch.float32) if takes_norm else None
        return Outcome(torch.as_tensor(scaling.overflow) != 0, grad_norm)

    norm = _results.total_norm(plan, devices, 2.0, torch.float64) if takes_norm else 0.0
    grad_norm = torch.empty((), dtype=torch.float32, device=devices[0]) if takes_norm else None
    skipped = torch.empty((), dtype=torch.bool, device=devices[0])
    ratios = [
        torch.empty(plan.count(part), dtype=torch.float32, device=device)
        for part, device in enumerate(devices if optimizer._measures else ())
    ]
    max_norm = settings.max_grad_norm or math.inf
    loss_scale, overflow, _ = scaling
    plan.apply(norm, loss_scale, overflow, max_norm, skip_nonfinite, grad_norm, skipped, ratios)
    resolver.commit()

    params = plan.params()
    torch.autograd.graph.increment_version(params)
    measured = (params, _results.in_callers_order(plan, ratios)) if ratios else None
    return Outcome(skipped, grad_norm, measured)


def _plan(optimizer: "FusedOptimizer", resolver: Resolver) -> _C.Step:
    plan = _C.Step(
        optimizer._schema,
        optimizer.param_groups,
        optimizer.defaults,
        optimizer.state,
        optimizer._master_by_default,
        resolver,
        _threads.thread_count(optimizer._settings.num_threads),
    )
    if (pair := plan.overlap(with_inputs=False)) is not None:
        first, second = (_groups.describe_updated(optimizer.param_groups, at) for at in pair)
        raise ValueError(
            f"{first} and {second}, or their state, share memory; give each weight to the "
            "optimizer once"
        )
    return plan
