"""Letting a Trainer make its optimizer, and converting what it has made."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from ..._conversion import equivalents, in_place, succession
from ..._conversion.blueprint import Blueprint
from ..._optimizers.base import FusedOptimizer, core_of, spec_of
from ..._options.plain_values import plain
from . import rules
from .names import NAMES

# A name that needs no other library. The Trainer makes its groups in the same way for every name.
_ALWAYS_THERE = "adamw_torch"


@dataclasses.dataclass(frozen=True)
class Wishes:
    """The arguments of `attach`."""

    cls: type[FusedOptimizer] | None
    options: Mapping[str, Any]


def unwrapped(optimizer: Any) -> Any:
    """Without accelerate's wrapper, and without any class that has been converted."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return succession.latest(optimizer)


def create(trainer: Any, stock: Callable[[], object], wishes: Wishes) -> bool:
    """Runs the Trainer's method. True if AdamW stands for an `optim` whose library is missing."""
    args, name, options = trainer.args, _name_in(trainer.args), wishes.options
    # Subclasses compute their groups' rates and decays from these arguments.
    given = {"learning_rate": options.get("lr"), "weight_decay": options.get("weight_decay")}
    changes = {k: plain(v) for k, v in given.items() if isinstance(plain(v), numbers.Real)}
    if name in NAMES:
        with contextlib.suppress(ImportError), _changed(args, changes):
            stock()
            return False
    elif not (wishes.cls or trainer.optimizer or trainer.optimizer_cls_and_kwargs):
        # Making some of the other optimizers would put hooks on the model that step by themselves.
        raise _refusal(f"optim={name!r}", f"Set `optim` to one of {', '.join(NAMES)}")
    with _changed(args, {**changes, "optim": type(args.optim)(_ALWAYS_THERE)}):
        stock()
    return name in NAMES


def converted(trainer: Any, model: Any, wishes: Wishes, stands_for_name: bool) -> FusedOptimizer:
    """Ours in the place of the Trainer's optimizer."""
    made, cls, options = unwrapped(trainer.optimizer), wishes.cls, dict(wishes.options)
    params = options.pop("params", None)
    chosen = core_of(made).placement.offload if isinstance(made, FusedOptimizer) else None
    if isinstance(made, FusedOptimizer) and cls in (None, type(made)) and params is None:
        optimizer = in_place.give_options(made, options)
    else:
        blueprint = _blueprint_of(made, is_named=cls is not None)
        if stands_for_name:
            row = NAMES[_name_in(trainer.args)]
            blueprint = rules.with_rule(blueprint, made, row.ours, trainer.args)
            blueprint = blueprint.with_options(row.options_under(trainer.args))
        divides = False
        if cls and cls is not blueprint.cls:
            blueprint = rules.with_rule(blueprint, made, cls, trainer.args)
            rules.check_rate(cls, blueprint, options)
            divides = spec_of(cls).iterates
        adamw = options.pop("adamw", {}) if divides else {}
        per_head = divides and options.pop("per_head", False)
        blueprint = blueprint.with_options(options)
        if params is not None:
            blueprint = _with_groups(blueprint, params, options, trainer.args)
            if trainer.model_init:
                raise ValueError("`params` would be stale, because model_init makes a new model")
        if divides:
            blueprint = rules.divided_for_muon(blueprint, trainer, model, adamw, per_head)
        optimizer = blueprint.replace(made)
    if "offload" not in options and core_of(optimizer).placement.offload is None:
        in_place.give_options(optimizer, {"offload": chosen or "auto"})
    return optimizer


def _blueprint_of(made: Optimizer, is_named: bool) -> Blueprint:
    """Of an optimizer whose rule is going to be replaced, only the groups need be understood."""
    groups = [dict(group) for group in made.param_groups]
    if isinstance(made, FusedOptimizer):
        own = {key: value for key, value in vars(core_of(made).settings).items() if value}
        return Blueprint(type(made), {**made.defaults, **own}, groups, made.state)
    try:
        return equivalents.blueprint_of(made)
    except equivalents.NoEquivalentError as error:
        if not is_named:
            what = f"{type(made).__module__}.{type(made).__name__}"
            raise _refusal(what, "Give it a class that fused_optim.convert takes") from error
        return Blueprint(FusedOptimizer, made.defaults, groups, made.state)


def _with_groups(
    blueprint: Blueprint, params: Any, options: Mapping[str, Any], args: Any
) -> Blueprint:
    """The user's groups take the place of the Trainer's."""
    given = list(params)
    groups = [dict(g) for g in given] if isinstance(given[0], Mapping) else [{"params": given}]
    keywords = dict(blueprint.keywords)
    if "weight_decay" in keywords:
        keywords["weight_decay"] = options.get("weight_decay", args.weight_decay)
    return dataclasses.replace(blueprint, keywords=keywords, groups=groups)


def _name_in(args: Any) -> str:
    return str(plain(args.optim))


def _refusal(what: str, remedy: str) -> ValueError:
    return ValueError(
        f"fused_optim has no equivalent of the Trainer's {what}. {remedy}; or name one of our "
        "optimizers, as in attach(trainer, 'FusedAdamW')"
    )


@contextlib.contextmanager
def _changed(args: Any, changes: Mapping[str, Any]) -> Iterator[None]:
    before = {key: getattr(args, key) for key in changes}
    try:
        vars(args).update(changes)
        yield
    finally:
        vars(args).update(before)
