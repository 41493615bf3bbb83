"""Lion."""

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, Betas, CommonOptions, Params
from .._options.rule_spec import RuleSpec
from .._options.signatures import spelling_out
from .adam import FusedAdam
from .base import FusedOptimizer

SPEC = RuleSpec(
    _C.LION,
    ("lr", "betas", "weight_decay"),
    fixed={"decoupled_weight_decay": True},
    uses_count=False,
    marks={"is_lion": True},  # Adam's checkpoints have all of its other keys
)


@arguments_as_in(FusedAdam)
class FusedLion(FusedOptimizer, spec=SPEC):
    """Lion (Chen et al., 2023), on CUDA and CPU parameters. With gradient g::

        p -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = FusedLion([weight], lr=0.25)
    >>> weight.grad = torch.tensor([3.0, -0.1])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 1.2500])

    Args:
        betas: the weight of m in the direction of an update, and the decay of m.

    The other keywords are FusedAdam's.
    """

    @spelling_out(KEYWORDS)
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, weight_decay=weight_decay)
