"""An optimizer's keywords, from a Hugging Face Trainer's arguments and the user's own options."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from .. import FusedAdafactor, FusedMuon, muon_groups
from .._optimizers.base import FusedOptimizer


def keywords_for(
    cls: type[FusedOptimizer], options: Mapping[str, Any], trainer: Any, model: Any
) -> dict[str, Any]:
    """The key "params" has groups that take the place of the Trainer's own."""
    args, accepted = trainer.args, inspect.signature(cls).parameters
    if "lr" not in accepted:
        raise TypeError(f"{cls.__name__} has no `lr`, which the Trainer's schedule needs")
    if args.weight_decay and "weight_decay" not in accepted:
        raise TypeError(f"{cls.__name__} has no `weight_decay`, so set the Trainer's to 0")

    # The Trainer logs the norm even if it does not clip.
    keywords = {"lr": args.learning_rate, "max_grad_norm": args.max_grad_norm or math.inf}
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if issubclass(cls, FusedMuon):
        return _for_muon({**keywords, **adam, **options}, trainer, model)
    if issubclass(cls, FusedAdafactor):  # the form that the Trainer itself would use
        keywords |= {"scale_parameter": False, "relative_step": False}
    elif "betas" in accepted:
        usual = accepted["betas"].default
        keywords["betas"] = (*adam["betas"], *(usual[2:] if isinstance(usual, tuple) else ()))
        keywords |= {"eps": adam["eps"]} if "eps" in accepted else {}
    return {**keywords, **options}


def _for_muon(keywords: dict[str, Any], trainer: Any, model: Any) -> dict[str, Any]:
    adamw = {"betas": keywords.pop("betas"), "eps": keywords.pop("eps")}
    adamw |= keywords.pop("adamw", {})
    kinds = muon_groups(model, **adamw)
    # The Trainer decides what is decayed, so the AdamW groups are first joined.
    if others := {p for group in kinds if "use_muon" in group for p in group["params"]}:
        adamw.pop("legacy_groups", None)
        joined = {
            "use_muon": False,
            **adamw,
            "params": [p for p in model.parameters() if p in others],
        }
        kinds = [*(group for group in kinds if "use_muon" not in group), joined]
    names = set(trainer.get_decay_parameter_names(model))
    decayed = {param for name, param in model.named_parameters() if name in names}
    groups = [
        {**group, "params": params, "weight_decay": decay}
        for group in kinds
        for decays, decay in (
            (True, group.get("weight_decay", trainer.args.weight_decay)),
            (False, 0.0),
        )
        if (params := [param for param in group["params"] if (param in decayed) == decays])
    ]
    # With this gain, Muon's matrices take the learning rate that suits the AdamW groups.
    return {"adjust_lr_fn": "match_rms_adamw", **keywords, "params": groups}
