"""Importing this module adds names such as "fused-optim-adamw" to timm's optimizers.

To use them in a script that does not import it:

    python -m fused_optim.integrations.timm train.py --opt fused-optim-adamw ...
"""

import inspect
import runpy
import sys
from collections.abc import Iterable
from typing import Any

from timm.optim import OptimInfo
from timm.optim._optim_factory import default_registry

from .. import FusedMuon
from ._names import optimizer_class

# Options that make each optimizer behave as timm's users expect of its name.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {},
    "adagrad": {"eps": 1e-8},
    "adafactor": {"scale_parameter": False, "relative_step": False},
    "lamb": {},
    "lion": {},
    "sgd": {"nesterov": True},
    "ademamix": {},
    "cautiousadamw": {},
    "novograd": {},
    "stableadamw": {},
}


def _muon(params: Iterable[Any], betas: Any = None, **options: Any) -> FusedMuon:
    """timm's groups mix matrices with vectors and tokens, which get AdamW."""
    given = list(params)
    adamw = {"use_fallback": True} | ({"betas": betas} if betas else {})
    groups = []
    for group in given if isinstance(given[0], dict) else [{"params": given}]:
        for has_matrices in (True, False):
            chosen = [p for p in group["params"] if (p.ndim == 2 or p.ndim > 3) == has_matrices]
            is_muons = has_matrices and not group.get("use_fallback")
            groups.append({**group, **({} if is_muons else adamw), "params": chosen})
    options = {"adjust_lr_fn": "match_rms_adamw", **options}
    return FusedMuon([group for group in groups if group["params"]], **options)


def _register() -> None:
    for name, defaults in _DEFAULTS.items():
        accepted = inspect.signature(cls := optimizer_class(name)).parameters
        info = OptimInfo(
            f"fused-optim-{name}",
            cls,
            f"{cls.__name__} of fused-optim",
            has_eps="eps" in accepted and name != "adafactor",
            has_momentum="momentum" in accepted,
            has_betas="betas" in accepted,
            defaults=defaults,
        )
        default_registry.register(info)
    description = "FusedMuon of fused-optim"
    default_registry.register(
        OptimInfo("fused-optim-muon", _muon, description, has_momentum=True, has_betas=True)
    )


_register()

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
