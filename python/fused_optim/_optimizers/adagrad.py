"""Adagrad."""

from collections.abc import Mapping

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, LaterOptions, Params
from .._options.groups import Group
from .._options.rule_spec import RuleSpec
from .._options.signatures import spelling_out
from .adam import FusedAdam
from .base import FusedOptimizer


class _AdagradSpec(RuleSpec):
    def initial_values(self, group: Group, defaults: Group) -> Mapping[str, float]:
        key = "initial_accumulator_value"
        return {"sum": float({**defaults, **group}[key])}


_OWN = ("lr", "lr_decay", "eps", "weight_decay", "initial_accumulator_value")
_SPEC = _AdagradSpec(
    _C.ADAGRAD,
    (*_OWN, "foreach", "maximize", "differentiable", "fused"),
    fixed={"decoupled_weight_decay": False},
    moves_unused_rows=("weight_decay",),
)


@arguments_as_in(FusedAdam)
class FusedAdagrad(FusedOptimizer, spec=_SPEC):
    """torch.optim.Adagrad for dense gradients, on CUDA and CPU parameters. At step t::

        g += weight_decay * p
        s += g**2
        p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    The state holds s under the key "sum".

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = FusedAdagrad([weight], lr=0.5, initial_accumulator_value=9.0)
    >>> weight.grad = torch.tensor([4.0, 0.0])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.6000, 1.0000])

    Args:
        lr_decay: how fast the learning rate falls with the count of steps.
        initial_accumulator_value: the value of s before the first step.
        eps: added to the root of s, so that nothing is divided by zero.

    The other keywords are FusedAdam's.
    """

    @spelling_out(KEYWORDS)
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        **options: Unpack[LaterOptions],
    ) -> None:
        super().__init__(
            params,
            options,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
        )
