"""Adafactor."""

from typing import Any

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

    def adapt_saved_group(self, saved: Group, index: int) -> None:
        from_transformers(saved)

    def adapt_saved_entry(self, saved: dict[str, Any], param: Tensor, group: Group) -> None:
        """transformers leaves out the reduced dimension, and saves the weights' size."""
        saved.pop("RMS", None)
        for theirs, ours, dim in (
            ("exp_avg_sq_row", "row_var", -1),
            ("exp_avg_sq_col", "col_var", -2),
        ):
            if isinstance(saved.get(theirs), Tensor):
                saved[ours] = saved.pop(theirs).unsqueeze(dim)
        if saved.keys() == {"step", "exp_avg_sq"}:
            saved["variance"] = saved.pop("exp_avg_sq")


def from_transformers(group: Group) -> None:
    """Only transformers' Adafactor has these keys in its groups, and one of its forms is ours."""
    usual = {"relative_step": False, "scale_parameter": False, "beta1": None, "warmup_init": False}
    if group.keys() >= usual.keys():
        if other := next((key for key in usual if group[key] != usual[key]), None):
            raise ValueError(
                f"FusedAdafactor cannot follow {other}={group[other]!r} of transformers' "
                f"Adafactor. It follows only the form that the Trainer uses, which is {usual}"
            )
        del group["beta1"], group["warmup_init"]


_SPEC = _AdafactorSpec(
    _C.ADAFACTOR,
    ("lr", "beta2_decay", "eps", "d", "weight_decay", "foreach", "maximize"),
    saved_if_not={"scale_parameter": True, "relative_step": True, "stochastic_rounding": None},
    fixed={"beta1": None, "warmup_init": False},
    spellings={"clip_threshold": "d", "decay_rate": "beta2_decay"},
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
            the machine epsilon of float32, or of float64 for such parameters.
        d: the largest root mean square of an update, at least 1.
        weight_decay: decoupled from the gradient.
        scale_parameter, relative_step: turn both off for the update of transformers' Adafactor
            with the same two off. Then the rate is `lr`, and eps[0] is added to g**2 and bounds
            nothing. None stands for 1e-30 there. An explicit relative_step=True raises unless `lr`
            and `weight_decay` have their defaults, because transformers reads those otherwise.
        stochastic_rounding: round bfloat16 parameters without bias. This is on unless
            `master_weights` is given, because it needs no state.
        master_weights: keep float32 precision for 16-bit parameters. By default only float16
            parameters get that. False rounds as torch does.
        decay_rate, clip_threshold: transformers' names for `beta2_decay` and `d`.
        beta1, warmup_init: accepted at transformers' defaults, None and False.

    The other keywords are FusedAdam's.
    """

    @spelling_out(
        p.replace(default=None) if p.name == "stochastic_rounding" else p for p in KEYWORDS
    )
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
        relative_step: bool | None = None,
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
        if relative_step:
            _check_relative_step(lr, weight_decay)
        super().__init__(
            params,
            {"stochastic_rounding": None, **options},
            lr=lr,
            beta2_decay=beta2_decay if decay_rate is None else decay_rate,
            eps=eps if isinstance(eps, float | int | str) else tuple(eps),
            d=d if clip_threshold is None else clip_threshold,
            weight_decay=weight_decay,
            scale_parameter=scale_parameter,
            relative_step=True if relative_step is None else relative_step,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("relative_step"):
            options = self.defaults | param_group
            _check_relative_step(options["lr"], options["weight_decay"])
        super().add_param_group(param_group)


def _check_relative_step(lr: float | Tensor, weight_decay: float) -> None:
    if lr != 1e-2 or weight_decay != 0:
        raise ValueError(
            f"relative_step=True is transformers' keyword. There it fixes the rate at 0.01 and "
            f"scales the decay, but FusedAdafactor would take lr={lr} and weight_decay="
            f"{weight_decay} as they are. Leave out relative_step for torch's update with those "
            "values, or give scale_parameter=False and relative_step=False for a rate like AdamW's"
        )
