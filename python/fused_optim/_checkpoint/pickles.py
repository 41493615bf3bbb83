"""What a pickle holds of an optimizer's Core, and opening the pickles of release 0.1.0."""

import dataclasses
import sys
import types
from collections.abc import Callable
from typing import Any

from .._options.offload import Offload
from .._options.settings import RANK_GROUP_KEYS, Settings
from .._options.tables import Tables
from .._state.counts import StepCounts
from .._step.core import Core

_KEY, _VERSION = "fused_optim", 1
# Release 0.1.0 pickled these attributes instead.
_RELEASED_KEYS = (
    "_settings",
    "_placement",
    "_has_warned",
    "_unfinished",
    "_next_random_id",
    "_counts_on_device",
)


def pickled(core: Core, tables: Tables) -> dict[str, Any]:
    """Plain data, to go beside torch's own keys. A process group is left out."""
    settings, offload = dict(vars(core.settings)), core.placement.offload
    settings |= {key: None for key in RANK_GROUP_KEYS if not isinstance(settings[key], str)}
    return {
        _KEY: {
            "version": _VERSION,
            "settings": settings,
            "offload": offload and dataclasses.asdict(offload),
            "has_warned": core.store.has_warned,
            "unfinished": core.status.unfinished,
            "counts": core.counts.pickled(tables),
        }
    }


def take_core(state: dict[str, Any], name: str, counts: Callable[[], StepCounts]) -> Core | None:
    """Takes our keys out of a pickle's state. None if it has none, as load_state_dict's has not."""
    saved = state.pop(_KEY, None) or _take_released(state)
    if saved is None:
        return None
    if saved["version"] > _VERSION:
        raise ValueError(f"this pickle of {name} is from a later release: upgrade fused-optim")
    offload = Offload(**saved["offload"]) if saved["offload"] else None
    core = Core(name, counts(), Settings(**saved["settings"]), offload)
    core.is_constructed, core.store.has_warned = True, saved["has_warned"]
    if saved["unfinished"]:
        core.status.mark_unfinished(saved["unfinished"])
    core.counts.restore(
        Tables(state["param_groups"], state["state"], state["defaults"]), saved["counts"]
    )
    return core


def _take_released(state: dict[str, Any]) -> dict[str, Any] | None:
    settings, offload, has_warned, unfinished, *_ = [state.pop(key, None) for key in _RELEASED_KEYS]
    if settings is None:
        return None
    own = {"offload": offload, "has_warned": has_warned, "unfinished": unfinished}
    return {"version": 0, "settings": vars(settings), "counts": None, **own}


def _released_placement(compute: str, state_dir: object, gpu_state_bytes: float) -> dict[str, Any]:
    return {"compute": compute, "state_dir": state_dir, "gpu_state_bytes": gpu_state_bytes}


def add_released_modules(package: types.ModuleType) -> None:
    """Lets pickle find what release 0.1.0 named by the private module that defined it."""
    public = {name: getattr(package, name) for name in package.__all__}
    definers = "_adagrad _adam _clip _grad_scaler _lamb _lion _muon _rule _sgd"
    contents: dict[str, dict[str, Any]] = {
        **{name: dict(public) for name in definers.split()},
        "_ascend": {
            name: getattr(package.device, name)
            for name in ("check_ipc_version_support", "get_npu_versions")
        },
        "_settings": {"Settings": types.SimpleNamespace},
        "_placement": {"Placement": _released_placement},
    }
    for name, members in contents.items():
        module = types.ModuleType(f"{package.__name__}.{name}")
        vars(sys.modules.setdefault(module.__name__, module)).update(members)
