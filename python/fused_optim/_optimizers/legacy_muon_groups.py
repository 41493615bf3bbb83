"""How release 0.2.0 sorted a model's parameters. Never change it: checkpoints go by position."""

import re

from torch import Tensor, nn

from .muon_sorting import Kind

_MODULE_WORDS = {"emb", "embed", "embedding", "embeddings", "router"}
_HEAD_WORDS = {"head", "heads", "classifier", "score"}
_POSITION_WORDS = {"pos", "position", "positions", "positional"}
_TABLE_WORDS = {*_MODULE_WORDS, *_POSITION_WORDS, "bias", "log", "token", "tokens"}
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.\D")


def kinds_of(model: nn.Module) -> dict[Tensor, Kind]:
    modules = dict(model.named_modules(remove_duplicate=False))
    getters = (getattr(module, "get_output_embeddings", None) for module in modules.values())
    layers = [
        at for at, m in modules.items() if at and any(p.ndim > 1 for p in m.parameters(False))
    ]
    heads = {head for get in getters if get and isinstance(head := get(), nn.Module)}
    heads = heads or {modules[path] for path in layers[-1:] if not _IN_A_BLOCK.search(path)}

    for_adamw, convolutions, kinds = set(), set(), dict[Tensor, Kind]()
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        words = set(name.lower().split("_"))
        if (
            parent in for_adamw
            or module in heads
            or isinstance(module, nn.Embedding | nn.EmbeddingBag)
            or type(module).__name__.endswith(("Norm", "Router"))
            or words & _MODULE_WORDS
            or (words & _HEAD_WORDS and not _IN_A_BLOCK.search(path))
            or (name == "gate" and any("expert" in n for n, _ in modules[parent].named_children()))
        ):
            for_adamw.add(path)
        if parent in convolutions or (path and hasattr(module, "kernel_size")):
            convolutions.add(path)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            kind: Kind = "batch" if param.ndim == 3 and path not in convolutions else "flatten"
            shape = param.shape
            sides = shape if kind == "batch" else (*shape[:1], shape[1:].numel())
            is_table = path in for_adamw or _TABLE_WORDS & set(name.lower().split("_"))
            if is_table or min(sides) < 2 or param.is_complex() or kinds.get(param) == "adamw":
                kind = "adamw"
            kinds[param] = kind
    return kinds
