"""Sorting a model's parameters into those that Muon suits and those that need AdamW."""

import re
from typing import Any, Literal

from torch import Tensor, nn

from .._options.common import GROUP_DEFAULTS

_Kind = Literal["flatten", "batch", "adamw"]

_ADAMW_OPTIONS = {"lr", "betas", "eps", "weight_decay", "amsgrad", *GROUP_DEFAULTS}
# Words in the name of a module, all of whose parameters get AdamW.
_MODULE_WORDS = {"emb", "embed", "embedding", "embeddings", "router"}
_HEAD_WORDS = {"head", "heads", "classifier", "score"}
# Words in the name of a parameter that is a table of vectors, and no linear map.
_TABLE_WORDS = {
    *_MODULE_WORDS,
    "bias",
    "log",
    "pos",
    "position",
    "positions",
    "positional",
    "token",
    "tokens",
}


def muon_groups(model: nn.Module, **adamw: Any) -> list[dict[str, Any]]:
    """Parameter groups for FusedMuon, of the model's parameters that are not frozen.

    Hidden matrices and filters come first, then stacked experts, then what gets AdamW: embeddings,
    the output head, routers, norms, biases and other vectors. Empty groups are left out.

    Args:
        model: the whole model, whose modules' names and types show what each parameter is for.
        **adamw: the options of the last group, which otherwise takes FusedMuon's `lr` and
            `weight_decay`.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 8), nn.Linear(8, 9, bias=False))
    >>> muon, others = muon_groups(model, lr=3e-4)
    >>> [tuple(param.shape) for param in muon["params"]], len(others["params"])
    ([(8, 4)], 3)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}")
    if unknown := adamw.keys() - _ADAMW_OPTIONS:
        raise TypeError(
            f"muon_groups() got {min(unknown)!r}, which is no option of an AdamW group; Muon's "
            "options and the whole optimizer's go to FusedMuon"
        )
    kinds = _kinds_of(model)
    options: dict[_Kind, dict[str, Any]] = {
        "flatten": {"matrices": "flatten"},
        "batch": {"matrices": "batch"},
        "adamw": {"use_muon": False, **adamw},
    }
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [
        {"params": [p for p in trained if kinds[p] == k], **own} for k, own in options.items()
    ]
    return [group for group in groups if group["params"]]


def _kinds_of(model: nn.Module) -> dict[Tensor, _Kind]:
    """A tied parameter gets AdamW if any of its uses asks for that."""
    modules = dict(model.named_modules(remove_duplicate=False))
    heads = _heads_among(modules)
    for_adamw, convolutions, kinds = set(), set(), dict[Tensor, _Kind]()
    for path, module in modules.items():  # parents come before their children
        parent = path.rpartition(".")[0]
        if parent in for_adamw or module in heads or _needs_adamw(path, module, modules[parent]):
            for_adamw.add(path)
        if parent in convolutions or (path and hasattr(module, "kernel_size")):
            convolutions.add(path)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            kind: _Kind = "batch" if param.ndim == 3 and path not in convolutions else "flatten"
            if path in for_adamw or _words(name) & _TABLE_WORDS or not _has_matrices(param, kind):
                kind = "adamw"
            if kinds.get(param) != "adamw":
                kinds[param] = kind
    return kinds


def _heads_among(modules: dict[str, nn.Module]) -> set[nn.Module]:
    """Those that transformers names, or else the last layer, unless that is inside a block."""
    getters = (getattr(module, "get_output_embeddings", None) for module in modules.values())
    if named := {head for get in getters if get and isinstance(head := get(), nn.Module)}:
        return named
    layers = [
        (path, module)
        for path, module in modules.items()
        if path and any(param.ndim > 1 for param in module.parameters(recurse=False))
    ]
    return {module for path, module in layers[-1:] if not _is_in_a_block(path)}


def _needs_adamw(path: str, module: nn.Module, parent: nn.Module) -> bool:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return True
    words = _words(name := path.rpartition(".")[2])
    if words & _MODULE_WORDS or (words & _HEAD_WORDS and not _is_in_a_block(path)):
        return True
    # Beside experts, a gate is their router. Elsewhere it is a hidden projection.
    if name == "gate" and any("expert" in other for other, _ in parent.named_children()):
        return True
    return bool(re.search(r"(Norm|Router)$", type(module).__name__))


def _has_matrices(param: Tensor, kind: _Kind) -> bool:
    if param.ndim < 2 or param.is_complex():
        return False
    sides = param.shape if kind == "batch" else (param.shape[0], param.shape[1:].numel())
    return min(sides) > 1


def _is_in_a_block(path: str) -> bool:
    """As layers.3.mlp is, and classifier.3 is not."""
    return bool(re.search(r"(^|\.)\d+\.\D", path))


def _words(name: str) -> set[str]:
    return set(name.lower().split("_"))
