"""The values of the Trainer's `optim` that we have an equivalent of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from transformers.utils import strtobool

from ... import FusedAdafactor, FusedAdagrad, FusedAdamW, FusedLion, FusedSGD, extras
from ..._optimizers.base import FusedOptimizer


class Named(NamedTuple):
    """What the name means, for when the library that the Trainer would use is not installed."""

    ours: type[FusedOptimizer]
    options: Mapping[str, Any] = {}
    # Further options, from the Trainer's arguments and its parsed `optim_args`. It may raise.
    read: Callable[[Any, dict[str, str]], dict[str, Any]] = lambda args, given: {}

    def options_under(self, args: Any) -> dict[str, Any]:
        return {**self.options, **self.read(args, optim_args_of(args))}


def optim_args_of(args: Any) -> dict[str, str]:
    pairs = (each.split("=") for each in (args.optim_args or "").replace(" ", "").split(","))
    return dict(pair for pair in pairs if len(pair) == 2)


def _of_ademamix(args: Any, given: dict[str, str]) -> dict[str, Any]:
    betas = {"beta1": args.adam_beta1, "beta2": args.adam_beta2, "beta3": 0.9999}
    kinds = {"alpha": float, "eps": float, "t_alpha": int, "t_beta3": int}
    own = {key: kind(given[key]) for key, kind in kinds.items() if key in given}
    return {"betas": tuple(float(given.get(key, usual)) for key, usual in betas.items()), **own}


def _of_torchao(args: Any, given: dict[str, str]) -> dict[str, Any]:
    return {"stochastic_rounding": bool(strtobool(given.get("bf16_stochastic_round", "no")))}


def _of_optimi(args: Any, given: dict[str, str]) -> dict[str, Any]:
    if "decouple_lr" in given:
        raise ValueError("fused_optim cannot follow decouple_lr in optim_args. Leave it out")
    return {}


def _of_schedulefree(args: Any, given: dict[str, str]) -> dict[str, Any]:
    own = {key: float(given[key]) for key in given.keys() & {"r", "weight_lr_power"}}
    return {"warmup_steps": args.warmup_steps, **own}


_WIDE, _NARROW = {"state_dtype": "float32"}, {"state_dtype": "int8"}
# attach's own default for `offload` is what a paged optimizer becomes.
NAMES = {
    **dict.fromkeys(
        ("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), Named(FusedAdamW, _WIDE)
    ),
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), Named(FusedAdamW, _NARROW)
    ),
    "adamw_torch_8bit": Named(FusedAdamW, _NARROW, _of_torchao),
    "adamw_torch_4bit": Named(FusedAdamW, {"state_dtype": "int4"}, _of_torchao),
    "adafactor": Named(FusedAdafactor),
    "adagrad": Named(FusedAdagrad),
    "sgd": Named(FusedSGD),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), Named(FusedLion, _WIDE)),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit"), Named(FusedLion, _NARROW)),
    **dict.fromkeys(("ademamix", "paged_ademamix_32bit"), Named(extras.AdEMAMix, {}, _of_ademamix)),
    **dict.fromkeys(
        ("ademamix_8bit", "paged_ademamix_8bit"), Named(extras.AdEMAMix, _NARROW, _of_ademamix)
    ),
    "schedule_free_adamw": Named(extras.AdamWScheduleFree, {}, _of_schedulefree),
    "stable_adamw": Named(extras.StableAdamW, {}, _of_optimi),
}
