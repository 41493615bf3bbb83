"""Stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, CommonOptions, Params
from .._options.groups import Group
from .._options.rule_spec import RuleSpec
from .._options.signatures import spelling_out
from .._state import checks, formats
from .._state.builder import Entry
from .._state.counts import UNSTARTED, StepCounts, is_unstarted
from .adam import FusedAdam
from .base import FusedOptimizer

_OWN = ("lr", "momentum", "dampening", "weight_decay", "nesterov")


class _SgdSpec(RuleSpec):
    def adapt_saved_entry(self, saved: dict[str, Any], param: Tensor, group: Group) -> None:
        """torch's momentum is sparse if the gradients are."""
        if getattr(saved.get("momentum_buffer"), "is_sparse", False):
            saved["momentum_buffer"] = saved["momentum_buffer"].to_dense()


_SPEC = _SgdSpec(
    _C.SGD,
    (*_OWN, "maximize", "foreach", "fused", "differentiable"),
    saved_if_not={"wd_after_momentum": False},
    fixed={"decoupled_weight_decay": False},
    uses_count=False,
    moves_unused_rows=("momentum", "weight_decay"),
)


class _SgdCounts(StepCounts):
    """The count only marks the first step, at which the kernel starts the buffer afresh.

    torch.optim.SGD has no count. There, having no buffer is what marks the first step.
    """

    def current(self, entry: Mapping[str, Any], group: Group) -> Tensor | float:
        # Without dampening, a buffer of zeros has the same effect as starting afresh.
        is_new = formats.stored(entry, "momentum_buffer") is None
        if is_new and group["momentum"] != 0 and group["dampening"] != 0:
            return (
                UNSTARTED if formats.AVERAGE in entry and is_unstarted(entry.get("step")) else 0.0
            )
        return super().current(entry, group)

    def loaded(self, entry: Mapping[str, Any], group: Group) -> Tensor | float:
        # torch.optim.SGD carries our count along without advancing it.
        count, buffer = self.current(entry, group), formats.stored(entry, "momentum_buffer")
        is_behind = buffer is not None and count == 0 and checks.has_started(buffer)
        return 1.0 if is_behind else count

    def export(self, entry: Entry) -> Entry:
        if entry.pop("step", None) == 0:
            entry.pop("momentum_buffer", None)
        return entry


@arguments_as_in(FusedAdam)
class FusedSGD(FusedOptimizer, spec=_SPEC, counts=_SgdCounts):
    """torch.optim.SGD, on CUDA and CPU parameters. With gradient g::

        g += weight_decay * p
        b = g on the parameter's first real step, then momentum * b + (1 - dampening) * g
        p -= lr * (g + momentum * b if nesterov else b)

    With momentum 0 there is no buffer b, and p -= lr * g.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = FusedSGD([weight], lr=0.25, momentum=0.9)
    >>> weight.grad = torch.tensor([2.0, -1.0])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.5000, 1.2500])

    Args:
        momentum: the decay of the buffer b.
        dampening: the share of each gradient that is kept out of b.
        nesterov: look one step of momentum ahead.
        wd_after_momentum: add weight_decay * p to the final change instead, as apex can.

    The other keywords are FusedAdam's.
    """

    @spelling_out(KEYWORDS)
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(
            params,
            options,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            wd_after_momentum=wd_after_momentum,
        )
