"""The public function."""

from typing import Any

import torch

from .._optimizers.base import FusedOptimizer
from . import in_place, succession


def convert(optimizer: torch.optim.Optimizer, **options: Any) -> FusedOptimizer:
    """Our optimizer that does what the given one does, with its groups, state and hooks.

    The decay mode and the width of state are kept, and a paged optimizer gets offload="auto". A
    class or a setting that we cannot follow raises, and then nothing has changed. Otherwise the
    given object forwards to the new one, so a scheduler that was made for it goes on working.

    >>> import torch
    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = convert(torch.optim.SGD([weight], lr=0.5), max_grad_norm=1.0)
    >>> weight.grad = torch.tensor([3.0, -4.0])
    >>> optimizer.step()
    >>> type(optimizer).__name__, weight.detach()
    ('FusedSGD', tensor([0.7000, 1.4000]))

    Args:
        optimizer: one of torch, bitsandbytes, torchao, transformers, apex, DeepSpeed, optimi,
            torchtitan, prodigyopt, prodigy-plus-schedule-free, schedulefree or came-pytorch. One of
            ours is given the options, and returned.
        **options: keywords of our class, such as `max_grad_norm`. They overrule the optimizer's
            own, but a group that was given a value of its own keeps that value.
    """
    from .equivalents import blueprint_of  # it imports `extras`, whose rules take a moment to trace

    optimizer = succession.latest(optimizer)
    if isinstance(optimizer, FusedOptimizer):
        return in_place.give_options(optimizer, options)
    return blueprint_of(optimizer).with_options(options).replace(optimizer)
