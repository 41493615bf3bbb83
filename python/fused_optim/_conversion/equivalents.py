"""The table of the classes that `convert` takes. A new one needs only a row."""

import inspect
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch.optim import Optimizer

from .. import extras
from .._optimizers import published
from .._optimizers.adafactor import FusedAdafactor
from .._optimizers.adagrad import FusedAdagrad
from .._optimizers.adam import FusedAdam, FusedAdamW
from .._optimizers.base import FusedOptimizer, spec_of
from .._optimizers.lion import FusedLion
from .._optimizers.muon import FusedMuon
from .._optimizers.sgd import FusedSGD
from .._options import common
from .._options.groups import DECAY_ALIASES, Group
from .._runtime import overrides
from ..compat import apex, deepspeed
from . import peers
from .blueprint import Blueprint, Translation


class Equivalent(NamedTuple):
    """Our class is given those of the other optimizer's `defaults` that it takes."""

    ours: type[FusedOptimizer]
    # Further keywords, from what the optimizer keeps outside its groups. It may raise.
    keywords: Callable[[Any], Mapping[str, Any]] | None = None
    translation: Translation | None = None
    state: Callable[[Any], Mapping[Any, Any]] = lambda optimizer: optimizer.state


# The keys are shell patterns for a class's module and name.
EQUIVALENTS = {
    "torch.optim*.Adam": Equivalent(FusedAdam),
    "torch.optim*.AdamW": Equivalent(FusedAdamW),
    "torch.optim*.SGD": Equivalent(FusedSGD),
    "torch.optim*.Adagrad": Equivalent(FusedAdagrad, state=peers.state_of_adagrad),
    "torch.optim*.Adafactor": Equivalent(FusedAdafactor),
    "torch.optim*.Muon": Equivalent(FusedMuon),
    "torchtitan.*.Adam": Equivalent(FusedAdam, peers.of_torchtitan),
    "torchtitan.*.AdamW": Equivalent(FusedAdamW, peers.of_torchtitan),
    "transformers.optimization.Adafactor": Equivalent(FusedAdafactor, None, peers.ADAFACTOR),
    # The Adam of bitsandbytes decouples the decay, as its AdamW does.
    "bitsandbytes.optim.adam*.*Adam*": Equivalent(FusedAdamW, peers.of_bitsandbytes),
    "bitsandbytes.optim.lion.*Lion*": Equivalent(FusedLion, peers.of_bitsandbytes),
    "bitsandbytes.optim.sgd.SGD*": Equivalent(FusedSGD, peers.of_bitsandbytes, peers.BNB_SGD),
    "bitsandbytes.optim.adagrad.Adagrad*": Equivalent(
        FusedAdagrad, peers.of_bitsandbytes, peers.BNB_ADAGRAD
    ),
    "bitsandbytes.optim.ademamix.[AP]*": Equivalent(
        extras.AdEMAMix, peers.of_bitsandbytes, peers.BNB_ADEMAMIX
    ),
    "torchao.*.AdamW*[48]*": Equivalent(FusedAdamW, peers.of_torchao, peers.TORCHAO),
    "torchao.*.Adam*[48]*": Equivalent(FusedAdam, peers.of_torchao, peers.TORCHAO),
    "torchao.*._AdamW": Equivalent(FusedAdamW, peers.of_torchao, peers.TORCHAO),
    "optimi.*.StableAdamW": Equivalent(extras.StableAdamW, None, peers.OPTIMI),
    "prodigyopt.*.Prodigy": Equivalent(extras.Prodigy),
    "prodigyplus.*.ProdigyPlusScheduleFree": Equivalent(
        extras.ProdigyPlusScheduleFree, None, Translation(published.translate_prodigy_plus)
    ),
    "schedulefree.*.AdamWScheduleFree": Equivalent(extras.AdamWScheduleFree),
    "came_pytorch.*.CAME": Equivalent(extras.CAME),
    "apex.optimizers.*.FusedAdam": Equivalent(
        apex.FusedAdam, peers.of_apex_or_deepspeed, state=peers.state_of_apex_adam
    ),
    **{
        f"{package}.*.{ours.__name__}": Equivalent(ours, peers.of_apex_or_deepspeed)
        for package, classes in {
            "apex.optimizers": (apex.FusedLAMB, apex.FusedSGD, apex.FusedAdagrad),
            "deepspeed.ops": [getattr(deepspeed, name) for name in deepspeed.__all__],
        }.items()
        for ours in classes
    },
}


class NoEquivalentError(TypeError):
    pass


def blueprint_of(optimizer: Optimizer) -> Blueprint:
    """Raises unless one of our classes can do what the optimizer does."""
    known, row = _row_of(optimizer)
    # Trainers call these two wherever they find them.
    modes = [
        name for name in ("train", "eval") if hasattr(optimizer, name) and not hasattr(known, name)
    ]
    if changed := overrides.changed_methods(optimizer, known) or modes:
        raise TypeError(
            f"this {type(optimizer).__name__} has its own `{changed[0]}`, which "
            f"{row.ours.__name__} would not run. Derive the class from fused_optim's "
            f"{row.ours.__name__} instead of {known.__name__}"
        )
    defaults, *groups = (dict(each) for each in (optimizer.defaults, *optimizer.param_groups))
    for group in (defaults, *groups):
        if row.translation:
            row.translation.group(group)
        spec_of(row.ours).respell(group)
    accepted = inspect.signature(row.ours).parameters
    keywords = {key: value for key, value in defaults.items() if key in accepted}
    keywords.update(row.keywords(optimizer) if row.keywords else {})
    keywords = {k: v for k, v in keywords.items() if k in accepted or k in common.DEFAULTS}
    _check_extra_keys(groups, {*defaults}, row.ours, keywords)
    return Blueprint(row.ours, keywords, groups, row.state(optimizer), row.translation)


def _check_extra_keys(
    groups: list[Group], known: set[str], ours: type[FusedOptimizer], keywords: Mapping[str, Any]
) -> None:
    """Raises for an option of our rule that the other optimizer has carried along and ignored."""
    spec, accepted = spec_of(ours), inspect.signature(ours).parameters
    read = {*spec.always_saved, *spec.saved_if_not, *DECAY_ALIASES, "maximize", "max_grad_norm"}
    read -= {*(spec.shared.keys if spec.shared else ())}
    usual = {**spec.optional, **{key: each.default for key, each in accepted.items()}, **keywords}
    for index, group in enumerate(groups):
        for key in (group.keys() & read) - known - {*common.INERT_KEYS}:
            if group[key] != usual.get(key):
                raise ValueError(
                    f"group {index} has {key}={group[key]!r}, which its optimizer ignores but "
                    f"{ours.__name__} would follow. Delete or rename that key"
                )


def _row_of(optimizer: object) -> tuple[type, Equivalent]:
    for cls in type(optimizer).__mro__:
        for pattern, row in EQUIVALENTS.items():
            if fnmatchcase(f"{cls.__module__}.{cls.__name__}", pattern):
                return cls, row
    given = type(optimizer)
    if not isinstance(optimizer, Optimizer):
        what = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else given.__name__
        raise TypeError(f"convert takes an optimizer that has been made, not {what}")
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise TypeError(f"{given.__name__} wraps another optimizer. Convert that, and then wrap it")
    raise NoEquivalentError(
        f"fused_optim has no equivalent of {given.__module__}.{given.__name__}. The manual's page "
        "on migration lists the classes that convert takes. Another can be written as a @rule"
    )
