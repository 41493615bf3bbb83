"""The keywords that every optimizer takes. A new one needs its type and its default here."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from .. import _C
from . import settings
from .groups import Group
from .offload import OffloadOption

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Betas = tuple[float, float] | tuple[Tensor, Tensor]


class LaterOptions(TypedDict, total=False):
    """All but `foreach`, which torch.optim.Adagrad takes by position."""

    maximize: bool
    master_weights: bool | None
    stochastic_rounding: bool
    seed: int
    state_dtype: torch.dtype | str | None
    ema_decay: float | Tensor | None
    ema_warmup: bool
    max_grad_norm: float | None
    norm_group: settings.RankGroup
    skip_nonfinite: bool
    skip_spikes: float | None
    statistics: bool
    fuse_grad_scaler: bool | None
    num_threads: int | None
    offload: OffloadOption
    fused: bool | None
    capturable: bool
    differentiable: bool


class CommonOptions(LaterOptions, total=False):
    foreach: bool | None


DEFAULTS: dict[str, Any] = {
    "maximize": False,
    "master_weights": None,
    "stochastic_rounding": False,
    "seed": 0,
    "state_dtype": torch.float32,
    "ema_decay": None,
    "ema_warmup": False,
    "max_grad_norm": None,
    "norm_group": None,
    "skip_nonfinite": False,
    "skip_spikes": None,
    "statistics": False,
    "fuse_grad_scaler": None,
    "num_threads": None,
    "offload": None,
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}
KEYWORDS = [
    inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=CommonOptions.__annotations__[name],
    )
    for name, default in DEFAULTS.items()
]

# These stay the constructor's when a checkpoint is loaded.
PRECISION_KEYS = ("master_weights", "stochastic_rounding", "state_dtype")
# torch's choices of an implementation. They change nothing here, but trainers look for them.
INERT_KEYS = ("foreach", "fused", "capturable")
# These belong to the whole optimizer. Every other keyword is a group's option.
_NOT_FOR_GROUPS = {*settings.KEYS, "offload"}
GROUP_DEFAULTS = {key: value for key, value in DEFAULTS.items() if key not in _NOT_FOR_GROUPS}


def group_defaults(
    given: Mapping[str, Any], always: Iterable[str], usual: Mapping[str, Any]
) -> Group:
    """Of the keywords `given`: the keys in `always`, and those of `usual` that have another value.

    The rest are left out because a distributed checkpoint cannot be loaded if it lacks a key.
    """
    if name := _C.state_dtype_name(
        given["state_dtype"]
    ):  # anything else is for the schema to refuse
        given = {**given, "state_dtype": vars(torch)[name]}
    unusual = [key for key, value in usual.items() if _differs(given.get(key, value), value)]
    return {key: given[key] for key in (*always, *unusual)}


def _differs(given: Any, usual: Any) -> bool:
    return given is not None if usual is None else bool(given != usual)
