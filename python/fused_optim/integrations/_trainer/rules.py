"""Giving another rule to the groups that a Trainer has made."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ... import FusedAdafactor, FusedMuon, muon_groups
from ..._conversion.blueprint import Blueprint
from ..._conversion.overruling import overrule
from ..._optimizers.base import FusedOptimizer, spec_of
from ..._options import common
from ..._options.groups import Group

# What means the same to every rule. Where the state lives is for attach to say.
_SHARED = {"lr", "weight_decay", *common.DEFAULTS} - {
    "offload",
    "differentiable",
    *common.INERT_KEYS,
}


def with_rule(old: Blueprint, made: Optimizer, cls: type[FusedOptimizer], args: Any) -> Blueprint:
    """Keeps the parameters, rates, decays, precision and extra keys of the old groups."""
    accepted = inspect.signature(cls).parameters
    if "lr" not in accepted:
        raise TypeError(f"{cls.__name__} has no `lr`, which the Trainer's schedule needs")
    if "weight_decay" not in accepted and any(g.get("weight_decay") for g in old.groups):
        raise TypeError(f"{cls.__name__} has no `weight_decay`, so set the Trainer's to 0")
    spec = None if old.cls is FusedOptimizer else spec_of(old.cls)  # None: a rule that we lack
    is_same = spec is not None and spec.schema is spec_of(cls).schema
    if not is_same and any(old.state.values()):
        raise ValueError(
            f"the Trainer's {type(made).__name__} has taken steps, and {cls.__name__} cannot go on "
            "from that state. Name no optimizer, or set trainer.optimizer = None to start afresh"
        )
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    old_rule = {*made.defaults, *old.keywords, *(spec.constant_keys if spec else ())} - _SHARED

    def changed(options: Mapping[str, Any]) -> Group:
        kept = {key: value for key, value in options.items() if key not in old_rule}
        if "weight_decay" not in accepted:
            kept.pop("weight_decay", None)
        own = {key: options[key] for key in adam if "betas" in options and options.get(key)}
        return kept | _adams_options(cls, adam | own)

    keywords = {"max_grad_norm": None, **changed(old.keywords)}  # LAMB would clip by default
    if issubclass(cls, FusedAdafactor):  # the form that the Trainer itself would use
        keywords |= {"scale_parameter": False, "relative_step": False}
    return Blueprint(cls, keywords, [*map(changed, old.groups)], old.state if is_same else {})


def check_rate(cls: type[FusedOptimizer], blueprint: Blueprint, options: Mapping[str, Any]) -> None:
    """An optimizer that estimates its own rate would learn nothing at a rate meant for Adam."""
    rate = blueprint.keywords.get("lr", 1.0)
    if "d0" in inspect.signature(cls).parameters and "lr" not in options and rate < 0.01:
        raise ValueError(
            f"{cls.__name__} estimates its own rate and multiplies it by the Trainer's, which is "
            f"{rate}. Set learning_rate=1.0, or give attach the `lr` that you mean"
        )


def _adams_options(cls: type[FusedOptimizer], adam: Group) -> Group:
    if spec_of(cls).iterates:
        return {**adam, "betas": tuple(adam["betas"][:2])}
    if "betas" not in (accepted := inspect.signature(cls).parameters):
        return {}
    usual = accepted["betas"].default
    betas = (*adam["betas"][:2], *(usual[2:] if isinstance(usual, tuple) else ()))
    takes_eps = "eps" in accepted and not isinstance(accepted["eps"].default, tuple)
    return {"betas": betas, **({"eps": adam["eps"]} if takes_eps else {})}


def divided_for_muon(
    blueprint: Blueprint, trainer: Any, model: Any, adamw: Mapping[str, Any], per_head: bool
) -> Blueprint:
    """Divides each group by what `muon_groups` makes of its parameters. Their order is stored."""
    for_muon = [g for g in muon_groups(model, per_head=per_head, **adamw) if "use_muon" not in g]
    kinds = {id(param): at for at, group in enumerate(for_muon) for param in group.pop("params")}
    adamw = {key: value for key, value in adamw.items() if key != "legacy_groups"}
    accepted = inspect.signature(blueprint.cls).parameters
    # FusedMuon's own `eps` is the least norm, but that of a rule is taken to be like Adam's.
    shares_eps = "eps" in accepted and not issubclass(blueprint.cls, FusedMuon)
    only_adams = {"betas"} if shares_eps else {"betas", "eps"}

    def without_adams(options: Mapping[str, Any]) -> Group:
        return {key: value for key, value in options.items() if key not in only_adams}

    keywords = without_adams(blueprint.keywords)
    if "adjust_lr_fn" in accepted:
        # With this gain, Muon's matrices take the learning rate that suits the AdamW groups.
        keywords.setdefault("adjust_lr_fn", "match_rms_adamw")
    groups = [
        {**keys, **without_adams(part)}
        for kind, keys in enumerate(for_muon)
        for part in _parts(blueprint.groups, kinds, kind)
    ]
    others = [{**part, "use_muon": False} for part in _parts(blueprint.groups, kinds, None)]

    decayed_names = set(trainer.get_decay_parameter_names(model))
    decayed = {id(param) for name, param in model.named_parameters() if name in decayed_names}
    may_decay = [g for g in others if g.get("weight_decay") or decayed >= {*map(id, g["params"])}]
    overrule(may_decay, keywords, {key: adamw.pop(key) for key in adamw.keys() & {"weight_decay"}})
    overrule(others, keywords, adamw)
    for group in others:
        if "lr" not in adamw and group.get("lr") == keywords.get("lr"):
            group.pop("lr", None)  # FusedMuon chooses it, by the gain
        group.update(adamw | group)
    if len(groups + others) != len(blueprint.groups) and any("initial_lr" in g for g in others):
        raise ValueError(
            "FusedMuon divides this optimizer's groups, which its scheduler cannot follow. Leave "
            "the scheduler to the Trainer, or make the FusedMuon yourself, with muon_groups"
        )
    return dataclasses.replace(blueprint, keywords=keywords, groups=groups + others)


def _parts(groups: list[Group], kinds: Mapping[int, int], wanted: int | None) -> Iterator[Group]:
    for group in groups:
        params: list[Tensor] = group["params"]
        if chosen := [at for at, param in enumerate(params) if kinds.get(id(param)) == wanted]:
            lists = group.keys() & {"params", "param_names"}
            yield {**group, **{key: [group[key][at] for at in chosen] for key in lists}}
