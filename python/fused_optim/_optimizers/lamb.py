"""LAMB."""

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, Betas, CommonOptions, Params
from .._options.groups import check_betas_alike, decay_mode
from .._options.rule_spec import RADAM, Lookalike, RuleSpec
from .._options.signatures import spelling_out
from .._options.tables import Tables
from .._tensors import results
from .adam import FusedAdam
from .base import FusedOptimizer, core_of

SPEC = RuleSpec(
    _C.LAMB,
    # As in apex's groups, grad_averaging is always there: it tells a checkpoint from one of Adam's.
    ("lr", "betas", "eps", "weight_decay", "grad_averaging"),
    saved_if_not={"decoupled_weight_decay": True, "bias_correction": True, "use_nvlamb": False},
    fixed={"amsgrad": False},
    ratio_slot=_C.TRUST_RATIO,
    lookalikes=(
        RADAM,
        Lookalike(
            "a peer's FusedAdam", ("bias_correction", "step"), ("grad_averaging", "max_coeff")
        ),
    ),
)


@arguments_as_in(FusedAdam)
class FusedLAMB(FusedOptimizer, spec=SPEC):
    """LAMB as apex and ColossalAI define it, on CUDA and CPU parameters.

    With FusedAdam's m and v, taken over gradients clipped to a global norm of `max_grad_norm`::

        u = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p
        p -= lr * (norm(p) / norm(u)) * u

    The norms are each tensor's own. Unlike in the paper, their ratio is not clamped, and it is 1
    where weight_decay is 0. It is also 1 where either norm is 0, or where a weight is infinite.

    >>> weight = torch.full((4,), 2.0, requires_grad=True)
    >>> optimizer = FusedLAMB([weight], lr=0.1, weight_decay=0.5)
    >>> weight.grad = torch.ones(4)
    >>> optimizer.step()
    >>> weight.detach()
    tensor([1.8000, 1.8000, 1.8000, 1.8000])

    Args:
        grad_averaging: if False, add the whole gradient to its running mean: m = beta1 * m + g.
        use_nvlamb: apply the ratio of the norms where weight_decay is 0 too.

    The other keywords are FusedAdam's.
    """

    @spelling_out(p.replace(default=1.0) if p.name == "max_grad_norm" else p for p in KEYWORDS)
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        use_nvlamb: bool = False,
        adamw_mode: bool | None = None,
        adam_w_mode: bool | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        check_betas_alike(betas)
        super().__init__(
            params,
            {"max_grad_norm": 1.0, **options},
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decay_mode(decoupled_weight_decay, adamw_mode, adam_w_mode),
            bias_correction=bias_correction,
            grad_averaging=grad_averaging,
            use_nvlamb=use_nvlamb,
        )

    def trust_ratios(self) -> dict[Tensor, Tensor]:
        """norm(p) / norm(u) of each parameter in the last step, as 0-d tensors; 1 if skipped."""
        core_of(self).finish_hidden()
        outcome = core_of(self).status.outcome
        if outcome is None or not outcome.ratios:
            return {}
        updated = {id(param) for params, _ in outcome.ratios for param in params}
        params = [param for param in Tables.of(self).params() if id(param) in updated]
        ratios = results.table_of(outcome.ratios, params)[0].float()
        ratios.masked_fill_(outcome.skipped.to(ratios.device, non_blocking=True), 1)
        return dict(zip(params, ratios.unbind(), strict=True))
