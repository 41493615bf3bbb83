"""Importing this module adds names such as "fused-optim-adamw" to timm's optimizers.

To use them in a script that does not import it:

    python -m fused_optim.integrations.timm train.py --opt fused-optim-adamw ...
"""

import functools
import inspect
import runpy
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from timm.optim import OptimInfo
from timm.optim._optim_factory import default_registry
from torch import Tensor

from .. import FusedAdafactor, FusedMuon
from .._optimizers import muon_peers
from .._options.groups import Group
from ._names import optimizer_class

# Options that make each optimizer behave as timm's users expect of its name.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {},
    "adagrad": {"eps": 1e-8},
    "lamb": {},
    "lion": {},
    "sgd": {"nesterov": True},
    "ademamix": {},
    "cautiousadamw": {},
    "novograd": {},
    "stableadamw": {},
}


def _adafactor(
    params: Iterable[Any], lr: float | None = None, betas: Any = None, **options: Any
) -> FusedAdafactor:
    """As in timm's own, a rate is taken as it is, and without one the steps are relative."""
    if betas is not None:
        raise ValueError(
            f"timm's Adafactor takes betas={betas} for a momentum, which fused-optim-adafactor "
            "does not have. Leave out --opt-betas"
        )
    eps = options.pop("eps", 1e-30)
    options["eps"] = eps if isinstance(eps, list | tuple) else (eps, options.pop("eps_scale", 1e-3))
    if lr is None:
        return FusedAdafactor(params, **{**options, "eps": (None, options["eps"][1])})
    options = {"scale_parameter": False, "relative_step": False, **options}
    return FusedAdafactor(params, lr, **options)


def _muon(
    params: Iterable[Any], betas: Any = None, legacy_groups: bool = False, **options: Any
) -> FusedMuon:
    """timm's groups mix what gets Muon with what gets AdamW, so each is divided in two."""
    given = list(params)
    adamw = {key: v for key, v in (("betas", betas), ("eps", options.get("eps"))) if v is not None}
    muon = {} if legacy_groups else {"matrices": "flatten"}
    groups, choices = list[Group](), []
    for group in given if isinstance(given[0], dict) else [{"params": given}]:
        own = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        choices.append([_gets_muon(param, group, legacy_groups) for param in own])
        groups += _divided({**group, "params": own}, choices[-1], muon, adamw)
    optimizer = FusedMuon(groups, **{"adjust_lr_fn": "match_rms_adamw", **options})
    optimizer.register_load_state_dict_pre_hook(functools.partial(_divide_saved, choices))
    return optimizer


def _gets_muon(param: Tensor, group: Group, legacy_groups: bool) -> bool:
    """Where the group does not say, the shape decides as it does in timm's own Muon."""
    if legacy_groups:  # release 0.2.0 divided every group, even one that gets AdamW as a whole
        return param.ndim == 2 or param.ndim > 3
    if group.get("use_fallback"):
        return False
    if "use_muon" in group or "matrices" in group:
        return bool(group.get("use_muon", True))
    # A depthwise filter has one input channel, and a table that is broadcast starts with a 1.
    if param.ndim < 2 or 1 in param.shape[:2]:
        return False
    short, long = sorted((param.shape[0], param.shape[1:].numel()))
    return short >= 4 and long <= 128 * short


def _divide_saved(
    choices: list[list[bool]], optimizer: object, state_dict: dict[str, Any]
) -> dict[str, Any]:
    """Divides the groups that timm's own Muon has saved as the optimizer's were divided."""
    saved = state_dict.get("param_groups", ())
    if [muon_peers.is_timms(g) and len(g["params"]) for g in saved] != list(map(len, choices)):
        return state_dict
    pairs = zip(saved, choices, strict=True)
    groups = [part for group, own in pairs for part in _divided(group, own, {}, {})]
    return {**state_dict, "param_groups": groups}


def _divided(group: Group, gets_muon: list[bool], muon: Group, adamw: Group) -> Iterator[Group]:
    """`muon` and `adamw` have the options that each part gets unless the group has its own."""
    parts = {True: {**muon, **group}, False: {**adamw, **group, "use_fallback": True}}
    for wanted, part in parts.items():
        for key in part.keys() & {"params", "param_names"}:
            part[key] = [x for x, gets in zip(part[key], gets_muon, strict=True) if gets == wanted]
        if part["params"]:
            yield part


def _register() -> None:
    for name, defaults in _DEFAULTS.items():
        accepted = inspect.signature(cls := optimizer_class(name)).parameters
        info = OptimInfo(
            f"fused-optim-{name}",
            cls,
            f"{cls.__name__} of fused-optim",
            has_eps="eps" in accepted,
            has_momentum="momentum" in accepted,
            has_betas="betas" in accepted,
            defaults=defaults,
        )
        default_registry.register(info)
    for name, make in {"adafactor": _adafactor, "muon": _muon}.items():
        description = f"{optimizer_class(name).__name__} of fused-optim"
        takes = {"has_momentum": name == "muon", "has_betas": True}
        default_registry.register(OptimInfo(f"fused-optim-{name}", make, description, **takes))


_register()

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)  # as `python script.py` has it
    runpy.run_path(sys.argv[0], run_name="__main__")
