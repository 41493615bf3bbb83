"""Where apex, DeepSpeed, ColossalAI and TransformerEngine keep what we keep elsewhere."""

from typing import Any

import torch
from torch import Tensor

from . import _formats, _shards, _state_checks, _tensors


def move_counts(group: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    """Gives each entry the group's count, and takes that out of the group.

    Only DeepSpeed's FusedAdam has both. It advances just the last parameter's, as an int.
    """
    counts = [entry["step"] for entry in entries if entry.get("step") is not None]
    if entries and "step" in group and all(isinstance(count, int) for count in counts):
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
