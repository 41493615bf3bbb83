"""Muon's iteration as a function, for rules and for tensors."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .. import _C
from .._jit import iteration
from .._runtime.entry import entry_point
from .._runtime.threads import thread_count
from .._tensors import layouts
from .matrix_spec import rounds_in

Coefficients = Sequence[float] | Sequence[Sequence[float]] | str


class _LeftOut(int):
    """A default that can be told from the same number given by the caller."""


USUAL_ROUNDS = _LeftOut(5)
USUAL_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Muon's other options, which the iteration alone does not use but for `eps`.
_DEFAULTS = {"lr": 1.0, "momentum": 0.0, "weight_decay": 0.0, "eps": 1e-7, "adjust_lr_fn": None}


def orthogonalize(
    x: Tensor, steps: int | None = USUAL_ROUNDS, coefficients: Coefficients = USUAL_COEFFICIENTS
) -> Tensor:
    """Muon's iteration, which divides `x` by its norm and brings its singular values near to 1.

    It works in 16 bits, as FusedMuon does, and multiplies by no gain. In a rule, the function sees
    each of a parameter's matrices as a parameter of two dimensions, by the group's `matrices` and
    `split_sizes`. Called on a tensor, it takes the last two dimensions as the matrices.

    Args:
        x: in a rule, a value of the parameter's shape.
        steps: the number of rounds: by default the length of a list of coefficients, or else 5.
        coefficients: (a, b, c), a list with such a triple for each round, or "polar_express".
            In a rule, this and `steps` are each a constant or a hyperparameter.

    >>> orthogonalize(torch.tensor([[4.0, 0.0], [0.0, -0.1]]), 8, "polar_express").round()
    tensor([[ 1.,  0.],
            [ 0., -1.]])
    """
    steps = rounds_for(steps, coefficients)
    if iteration.is_traced():
        return cast(Tensor, iteration.trace(x, steps, coefficients))
    return _of_tensor(x, {"ns_steps": steps, "ns_coefficients": coefficients, "matrices": "batch"})


def rounds_for(steps: int | None, coefficients: object) -> int:
    is_left_out = steps is None or steps is USUAL_ROUNDS
    return (rounds_in(coefficients) or int(USUAL_ROUNDS)) if is_left_out else cast(int, steps)


@entry_point
def _of_tensor(x: Tensor, group: dict[str, object]) -> Tensor:
    layouts.check_readable(x, what := "the tensor given to orthogonalize")
    if x.ndim < 2 or not x.is_floating_point():
        raise ValueError(
            f"{what} must have real matrices, but has {x.dtype} and shape {tuple(x.shape)}"
        )
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{what} requires a gradient, which the iteration lacks: detach it")
    direction = x.detach().to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True)
    call = _C.Orthogonalization(_C.MUON, _DEFAULTS, thread_count())
    try:
        call.add(direction, group, False)
    except (TypeError, ValueError) as error:
        raise type(error)(
            "orthogonalize takes `steps` and `coefficients` as a group of FusedMuon takes ns_steps "
            f"and ns_coefficients. {error}"
        ) from None
    call.run()
    return direction.to(x.dtype)
