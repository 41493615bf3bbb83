"""Master weights as TransformerEngine saves them."""

from typing import Any

import torch
from torch import Tensor

from .._state import formats
from .._tensors import layouts, shards


def convert_master(entry: dict[str, Any], param: Tensor, what: str) -> None:
    """Theirs is a float copy or, for bfloat16, the same low bits that we keep."""
    if (master := entry.pop("master_param", None)) is None or param.dtype not in formats.MASTERS:
        return
    layouts.check_readable(shards.local_part(master), f"'master_param' of {what}", anywhere=True)
    if param.dtype == torch.bfloat16 and master.is_floating_point():
        wide = master.float()
        distance = wide.view(torch.int32) - wide.bfloat16().float().view(torch.int32)
        master = distance.clamp(-(2**15), 2**15 - 1).to(torch.int16)
    entry[formats.MASTERS[param.dtype].key] = master
