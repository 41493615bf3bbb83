"""What a pickle holds of an optimizer's Core, and opening the pickles of earlier releases."""

import dataclasses
import sys
import types
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._options.offload import Offload
from .._options.settings import RANK_GROUP_KEYS, Settings
from .._options.tables import Tables
from .._state.counts import StepCounts, upgrade_unstarted
from .._step.core import Core

_KEY, _VERSION = "fused_optim", 2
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
    """Plain data, to go beside torch's own keys. Any process group but the world is left out."""
    settings, offload = dict(vars(core.settings)), core.placement.offload
    for key in (key for key in RANK_GROUP_KEYS if isinstance(settings[key], dist.ProcessGroup)):
        settings[key] = "world" if settings[key] is dist.group.WORLD else None
    is_left_out = core.settings.norm_group is not None and settings["norm_group"] is None
    return {
        _KEY: {
            "version": _VERSION,
            "settings": settings,
            "offload": offload and dataclasses.asdict(offload),
            "lacks_norm_group": core.lacks_norm_group or is_left_out,
            "unfinished": core.status.unfinished,
            "counts": core.counts.pickled(tables),
            "skips": core.skips.saved(),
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
    core.is_constructed = True
    if saved["unfinished"]:
        core.status.mark_unfinished(saved["unfinished"])
    tables = Tables(state["param_groups"], state["state"], state["defaults"])
    if saved["version"] < 2:
        _upgrade(core, tables)
    core.lacks_norm_group = saved.get("lacks_norm_group", False)
    core.counts.restore(tables, saved["counts"])
    core.skips.restore(tables, saved.get("skips"))
    core.prepare_for_capture(tables)
    return core


def _upgrade(core: Core, tables: Tables) -> None:
    """From release 0.2.0 or earlier."""
    for group in tables.groups:
        group.update(core.spec.constant_keys | group)
        entries = {param: tables.state[param] for param in group["params"] if param in tables.state}
        core.store.keep_masters(group, tables, entries)
        for entry in entries.values():
            upgrade_unstarted(entry)


def _take_released(state: dict[str, Any]) -> dict[str, Any] | None:
    settings, offload, _, unfinished, *_ = [state.pop(key, None) for key in _RELEASED_KEYS]
    if settings is None:
        return None
    own = {"offload": offload, "unfinished": unfinished}
    return {"version": 0, "settings": vars(settings), "counts": None, **own}


def _released_placement(compute: str, state_dir: object, gpu_state_bytes: float) -> dict[str, Any]:
    return {"compute": compute, "state_dir": state_dir, "gpu_state_bytes": gpu_state_bytes}


def add_released_modules(package: types.ModuleType) -> None:
    """Lets pickle find what release 0.1.0 named by the private module that defined it."""
    public = {
        "_adagrad": "FusedAdagrad",
        "_adam": "CPUAdam CPUAdamW FusedAdam FusedAdamW HybridAdam",
        "_clip": "clip_grad_norm_",
        "_grad_scaler": "GradScaler",
        "_lamb": "FusedLAMB",
        "_lion": "FusedLion",
        "_muon": "FusedMuon",
        "_rule": "State rule",
        "_sgd": "FusedSGD",
    }
    contents: dict[str, dict[str, Any]] = {
        **{key: {n: getattr(package, n) for n in names.split()} for key, names in public.items()},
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
