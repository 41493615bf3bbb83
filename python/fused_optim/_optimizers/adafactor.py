"""Adafactor."""

from torch import Tensor
from typing_extensions import Unpack

from .. import _C
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, CommonOptions, Params
from .._options.groups import Group
from .._options.rule_spec import RuleSpec
from .._options.signatures import spelling_out
from .adam import FusedAdam
from .base import FusedOptimizer


class _AdafactorSpec(RuleSpec):
    def check_param(self, param: Tensor, group: Group, defaults: Group, what: str) -> None:
        super().check_param(param, group, defaults, what)
        options = {**self.saved_if_not, **defaults, **group}
        if bool(options["scale_parameter"]) != bool(options["relative_step"]):
            raise ValueError(
                f"scale_parameter and relative_step differ for {what}. Leave both on for "
                "torch.optim.Adafactor's update, or turn both off for that of transformers"
            )


_SPEC = _AdafactorSpec(
    _C.ADAFACTOR,
    ("lr", "beta2_decay", "eps", "d", "weight_decay", "foreach", "maximize"),
    saved_if_not={"scale_parameter": True, "relative_step": True},
    fixed={"beta1": None, "warmup_init": False},
    lookalikes=(),
)


@arguments_as_in(FusedAdam)
class FusedAdafactor(FusedOptimizer, spec=_SPEC):
    """torch.optim.Adafactor, on CUDA and CPU parameters. At step t, with b = t**beta2_decay::

        r = (1 - b) * r + b * mean(g**2, dim=-1)
        c = (1 - b) * c + b * mean(g**2, dim=-2)
        u = g / max(sqrt(r * c / max(mean(r), eps[0])), eps[0])
        rate = min(lr, 1 / sqrt(t)) * max(eps[1], rms(p))
        p -= rate * u / max(1, rms(u) / d) + lr * weight_decay * p

    A vector or a scalar keeps a mean of g**2 for each element instead of r and c.

    >>> weight = torch.ones(2, 2, requires_grad=True)
    >>> optimizer = FusedAdafactor([weight], lr=0.25)
    >>> weight.grad = torch.tensor([[3.0, -6.0], [0.5, 1.0]])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([[0.7500, 1.2500],
            [0.7500, 0.7500]])

    Args:
        params: the tensors to update, or dicts that define groups of them.
        lr: the largest share of its own size by which a parameter moves in a step.
        beta2_decay: the exponent of b above, at most 0.
        eps: the least root of a variance, and the least size of a parameter. None for the first is
            the machine epsilon of the parameter's dtype, as in torch. With a master or stochastic
            rounding it is that of float32.
        d: the largest root mean square of an update, at least 1.
        weight_decay: decoupled from the gradient.
        scale_parameter, relative_step: turn both off for the update of transformers' Adafactor
            with the same two off. Then the rate is `lr`, and eps[0] is added to g**2 and bounds
            nothing. None stands for 1e-30 there.
        decay_rate, clip_threshold: transformers' names for `beta2_decay` and `d`.
        beta1, warmup_init: accepted at transformers' defaults, None and False.

    The other keywords are FusedAdam's.
    """

    @spelling_out(KEYWORDS)
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        scale_parameter: bool = True,
        relative_step: bool = True,
        decay_rate: float | None = None,
        clip_threshold: float | None = None,
        beta1: None = None,
        warmup_init: bool = False,
        **options: Unpack[CommonOptions],
    ) -> None:
        if beta1 is not None or warmup_init:
            raise ValueError(
                "FusedAdafactor has no momentum and no warm-up of its own: leave out "
                "beta1 and warmup_init, and use a scheduler"
            )
        super().__init__(
            params,
            options,
            lr=lr,
            beta2_decay=beta2_decay if decay_rate is None else decay_rate,
            eps=eps if isinstance(eps, float | int | str) else tuple(eps),
            d=d if clip_threshold is None else clip_threshold,
            weight_decay=weight_decay,
            scale_parameter=scale_parameter,
            relative_step=relative_step,
        )
