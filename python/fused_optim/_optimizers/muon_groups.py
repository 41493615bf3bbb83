"""The parameter groups that FusedMuon needs for a whole model."""

from typing import Any

from torch import nn

from .._options.common import GROUP_DEFAULTS
from . import legacy_muon_groups, muon_sorting, muon_splits

_ADAMW_OPTIONS = {
    "lr",
    "betas",
    "eps",
    "weight_decay",
    "amsgrad",
    "cautious_weight_decay",
    *GROUP_DEFAULTS,
}


def muon_groups(
    model: nn.Module, *, per_head: bool = False, legacy_groups: bool = False, **adamw: Any
) -> list[dict[str, Any]]:
    """Parameter groups for FusedMuon, of the model's parameters that are not frozen.

    Muon gets the first groups: hidden matrices and filters, and then stacked experts. Fused
    projections have further groups, with their `split_sizes`. AdamW gets the last two. One has
    embeddings, output layers, routers and whatever else is not a hidden linear map. The other has
    norms, biases and other vectors, and is never decayed. Empty groups are left out.

    Args:
        model: the whole model, whose modules' names and types show what each parameter is for.
        per_head: make each head of the query, key and value projections a matrix of its own.
        legacy_groups: make the groups of release 0.2.0, which that release's checkpoints need.
        **adamw: the options of the AdamW groups. `weight_decay` applies to the first of them.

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
    for name, flag in (("per_head", per_head), ("legacy_groups", legacy_groups)):
        if isinstance(flag, str):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if per_head and legacy_groups:
        raise ValueError("the groups of release 0.2.0 split nothing: leave out per_head")
    kinds = (legacy_muon_groups if legacy_groups else muon_sorting).kinds_of(model)
    options: dict[muon_sorting.Kind, dict[str, Any]] = {
        "flatten": {"matrices": "flatten"},
        "batch": {"matrices": "batch"},
        "adamw": {"use_muon": False, **adamw},
        "undecayed": {"use_muon": False, **adamw, "weight_decay": 0.0},
    }
    uses = () if legacy_groups else muon_sorting.uses_in(model)
    splits = muon_splits.splits_of(
        (
            use
            for use in uses
            if use.param.requires_grad and "matrices" in options[kinds[use.param]]
        ),
        per_head,
    )
    members: dict[tuple[int, muon_splits.Sizes], list[nn.Parameter]] = {}
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        key = muon_sorting.KINDS.index(kinds[param]), splits.get(param, ())
        members.setdefault(key, []).append(param)
    return [
        {"params": params, **options[muon_sorting.KINDS[kind]]}
        | ({"split_sizes": list(sizes)} if sizes else {})
        for (kind, sizes), params in sorted(members.items(), key=lambda item: item[0])
    ]
