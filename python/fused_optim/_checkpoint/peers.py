"""Master weights as TransformerEngine saves them, and ours after a stay in torch.optim."""

from typing import Any

import torch
from torch import Tensor

from .._state import checks, formats
from .._tensors import shards

KEY = "master_param"


def check_master(entry: dict[str, Any], param: Tensor, what: str) -> None:
    """Theirs is a float copy or, for bfloat16, the same low bits that we keep."""
    if (master := entry.get(KEY)) is None or param.dtype not in formats.MASTERS:
        return
    checks.check_like_param(master, param, what := f"{KEY!r} of {what}")
    if not master.is_floating_point():
        checks.check_dtype(master, formats.dtype_of(formats.MASTERS[param.dtype], param), what)


def convert_master(entry: dict[str, Any], param: Tensor) -> None:
    if (master := entry.pop(KEY, None)) is None or param.dtype not in formats.MASTERS:
        return
    if param.dtype == torch.bfloat16 and master.is_floating_point():
        wide = shards.own_part(master, param).float()
        distance = wide.view(torch.int32) - wide.bfloat16().float().view(torch.int32)
        master = shards.spread_like(param, distance.clamp(-(2**15), 2**15 - 1).to(torch.int16))
    entry[formats.MASTERS[param.dtype].key] = master


def drop_what_torch_has_cast(entry: dict[str, Any], param: Tensor) -> None:
    """torch.optim casts all that it loads to the parameter's dtype, and trains without masters."""
    dtypes = {getattr(entry[key], "dtype", param.dtype) for key in entry.keys() - {"step"}}
    if param.dtype in formats.MASTERS and dtypes == {param.dtype}:
        for key in (*formats.MASTER_KEYS, formats.RANDOM_ID):
            entry.pop(key, None)
