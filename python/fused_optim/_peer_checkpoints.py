"""Where apex, DeepSpeed, ColossalAI and TransformerEngine keep what we keep elsewhere."""

from typing import Any

import torch
from torch import Tensor

from . import _formats, _shards, _state_checks, _tensors


def move_counts(group: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    """Gives each entry the group's count, and takes that out of the group.

    Only DeepSpeed's FusedAdam has both: the group's stays 0, and it advances just the last
    parameter's, as an int. Beside any other counts, a group's `step` is the user's own key.
    """
    counts = [entry["step"] for entry in entries if entry.get("step") is not None]
    if not entries or "step" not in group:
        return
    is_deepspeeds = (
        all(type(count) is int for count in [*counts, group["step"]]) and not group["step"]
    )
    if is_deepspeeds or not counts:
        _state_checks.check_step(group["step"], "the checkpoint's group's 'step'")
        latest = max([float(group.pop("step")), *counts])
        for entry in entries:
            entry["step"] = latest


def convert_master(entry: dict[str, Any], param: Tensor, what: str) -> None:
    """TransformerEngine's is a float copy or, for bfloat16, the very low bits that we keep."""
    if (master := entry.pop("master_param", None)) is None or param.dtype not in _formats.MASTERS:
        return
    _tensors.check_readable(_shards.local_part(master), f"'master_param' of {what}", anywhere=True)
    if param.dtype == torch.bfloat16 and master.is_floating_point():
        wide = master.float()
        distance = wide.view(torch.int32) - wide.bfloat16().float().view(torch.int32)
        master = distance.clamp(-(2**15), 2**15 - 1).to(torch.int16)
    entry[_formats.MASTERS[param.dtype][0]] = master
