"""The parameter groups that FusedMuon needs for a whole model."""

from typing import Any

from torch import nn

from .._options.common import GROUP_DEFAULTS
from . import legacy_muon_groups, muon_sorting

_ADAMW_OPTIONS = {"lr", "betas", "eps", "weight_decay", "amsgrad", *GROUP_DEFAULTS}


def muon_groups(
    model: nn.Module, *, legacy_groups: bool = False, **adamw: Any
) -> list[dict[str, Any]]:
    """Parameter groups for FusedMuon, of the model's parameters that are not frozen.

    Muon gets the first two groups: hidden matrices and filters, and then stacked experts. AdamW
    gets the third, which has embeddings, output layers, routers and whatever else is not a hidden
    linear map, and the fourth, which has norms, biases and other vectors and is never decayed.
    Empty groups are left out.

    Args:
        model: the whole model, whose modules' names and types show what each parameter is for.
        legacy_groups: make the groups of release 0.2.0, which that release's checkpoints need.
        **adamw: the options of the AdamW groups. `weight_decay` applies to the third group alone.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 8), nn.Linear(8, 9, bias=False))
    >>> for group in muon_groups(model, weight_decay=0.01):
    ...     print([tuple(param.shape) for param in group["params"]], group.get("weight_decay"))
    [(8, 4)] None
    [(9, 4), (9, 8)] 0.01
    [(8,)] 0.0
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}")
    if unknown := adamw.keys() - _ADAMW_OPTIONS:
        raise TypeError(
            f"muon_groups() got {min(unknown)!r}, which is no option of an AdamW group; Muon's "
            "options and the whole optimizer's go to FusedMuon"
        )
    kinds = (legacy_muon_groups if legacy_groups else muon_sorting).kinds_of(model)
    options: dict[muon_sorting.Kind, dict[str, Any]] = {
        "flatten": {"matrices": "flatten"},
        "batch": {"matrices": "batch"},
        "adamw": {"use_muon": False, **adamw},
        "undecayed": {"use_muon": False, **adamw, "weight_decay": 0.0},
    }
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [
        {"params": [p for p in trained if kinds[p] == k], **own} for k, own in options.items()
    ]
    return [group for group in groups if group["params"]]
