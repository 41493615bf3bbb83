"""Telling what each of a model's parameters is for, from its module, its name and its shape.

A parameter gets Muon only if it is recognised as a linear map and does not lie at an *edge* of
the model, which is an embedding, an input or output layer, or a router. AdamW suits any parameter,
so it takes whatever is in doubt.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Literal

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList

from .._tensors import shards

# In the order of the groups. The first two say how Muon finds a parameter's matrices.
Kind = Literal["flatten", "batch", "adamw", "undecayed"]
KINDS: tuple[Kind, ...] = ("flatten", "batch", "adamw", "undecayed")
_Part = nn.Module | Tensor


def _any_word(words: str) -> re.Pattern[str]:
    """Finds one of the words, or its plural, in what `_spaced` returns."""
    return re.compile(rf"\b({words.replace(' ', '|')})s?\b")


_MAP = _any_word("w w[qkvo] weight kernel proj projection fc linear dense qkvo? expert up down")
_MADE_OF_MAPS = _any_word("linear dense conv attention attn mlp ffn forward glu expert block")
_EMBEDDING = _any_word(r"emb embed embedding wte wpe \w+\sembedder")
_TABLE = _any_word("pos position positional token table log latent codebook scale")
_HEAD = _any_word(r"head classifier score unembed b?box\spredictor (text|visual)\sprojection")
_INPUT_OR_OUTPUT = _any_word(r"in out output ^logit final$ final\s(layer|linear|proj)")
_BIAS = re.compile(r"(?i:bias)|^b(\d+$|_)")
_LAYERS = (nn.Linear, _ConvNd, nn.RNNBase, nn.RNNCellBase)


@dataclasses.dataclass(frozen=True)
class Use:
    """One place where the model holds a parameter."""

    param: Tensor
    name: str
    # The path's steps from the model to the module that has the parameter, and their modules.
    names: tuple[str, ...]
    modules: tuple[nn.Module, ...]


def kinds_of(model: nn.Module) -> dict[Tensor, Kind]:
    """A tied parameter gets AdamW if any of its uses asks for that."""
    uses = list(uses_in(model))
    for use in uses:
        _check_shape(use)
    heads = _heads_of(model, uses)
    kinds: dict[Tensor, Kind] = {}
    for use in uses:
        kind = _kind_of(use, heads)
        kinds[use.param] = max(kind, kinds.get(use.param, kind), key=KINDS.index)
    return kinds


def uses_in(model: nn.Module) -> Iterator[Use]:
    chains: dict[tuple[str, ...], tuple[nn.Module, ...]] = {(): ()}
    for path, module in model.named_modules(remove_duplicate=False):  # parents come first
        names = ("", *path.split(".")) if path else ("",)
        modules = chains[names] = (*chains[names[:-1]], module)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            # A container's parameters belong to the module that has the container.
            if isinstance(module, ParametrizationList):  # layer.parametrizations.weight.original
                yield Use(param, f"{names[-1]}_{name}", names[:-2], modules[:-2])
            elif path and isinstance(module, nn.ParameterList | nn.ParameterDict):
                yield Use(param, f"{names[-1]}_{name}", names[:-1], modules[:-1])
            else:
                yield Use(param, name, names, modules)


def _check_shape(use: Use) -> None:
    path = ".".join((*use.names[1:], use.name))
    if shards.is_under_fsdp1(use.param):
        raise ValueError(
            f"FullyShardedDataParallel has flattened {path!r}, so Muon cannot find its matrices. "
            "Use fully_shard"
        )
    is_weight = use.name == "weight" and isinstance(use.modules[-1], _LAYERS)
    if is_weight and use.param.requires_grad and use.param.ndim < 2:
        raise ValueError(
            f"{path!r} is the weight of a layer, but has no rows and columns. Run a lazy module "
            "once first, and shard with fully_shard, which keeps the shapes"
        )


def _kind_of(use: Use, heads: set[_Part]) -> Kind:
    shape, owner = use.param.shape, use.modules[-1]
    if sum(size > 1 for size in shape) < 2 or _BIAS.search(use.name):
        return "undecayed"
    if "norm" in _class_words(owner).split() and not _is_layer(owner):
        return "undecayed"
    if not _is_linear_map(use) or _is_at_an_edge(use, heads):
        return "adamw"
    if len(shape) != 3 or _is_convolution(owner):
        return "flatten"
    # What is no stack is a bare filter, or a matrix whose columns are divided among heads.
    has_experts = "expert" in " ".join((*use.names, use.name, _class_words(owner)))
    return "batch" if has_experts or shape[0] <= min(shape[1:]) else "flatten"


def _is_linear_map(use: Use) -> bool:
    param, owner = use.param, use.modules[-1]
    # A depthwise filter has one input channel, and a table that is broadcast starts with a 1.
    if param.ndim < 2 or 1 in param.shape[:2] or param.is_complex():
        return False
    if _is_convolution(owner) and use.name.startswith("weight"):
        return param.ndim > 2 and getattr(owner, "groups", 1) != getattr(owner, "in_channels", 0)
    if _is_layer(owner) and use.name.startswith("weight"):
        return True
    # What is left is a bare nn.Parameter, or the weight of a module of the model's own.
    words = _spaced(use.name)
    if use.name == "weight":
        words = f"{_spaced(use.names[-1])} {_class_words(owner).rpartition(' ')[2]}"
    if param.ndim > 3 or _TABLE.search(words) or _EMBEDDING.search(words):
        return False
    if "conv" in _spaced(use.name) and param.ndim == 2:  # a depthwise filter, without its 1
        return False
    # An attention or a feed-forward module that has no layers must hold its maps itself.
    holds_maps = _MADE_OF_MAPS.search(_class_words(owner))
    return bool(_MAP.search(words) or (holds_maps and not _has_layers(owner)))


def _is_at_an_edge(use: Use, heads: set[_Part]) -> bool:
    """Whatever is inside an edge belongs to it, as a head's adapters do."""
    if not heads.isdisjoint((*use.modules, use.param)):
        return True
    is_in_a_block = False
    children: list[_Part] = [*use.modules[1:], use.param]
    for parent, name, child in zip(use.modules, (*use.names[1:], use.name), children, strict=True):
        words = _spaced(name)
        if _is_router(parent, words, child):
            return True
        # Inside a block, patch_embed is an embedding, but time_emb_proj only reads one.
        if _EMBEDDING.search(words.rpartition(" ")[2] if is_in_a_block else words):
            return True
        is_outermost = _INPUT_OR_OUTPUT.search(words) and _is_beside_blocks(parent, child)
        if not is_in_a_block and (is_outermost or _HEAD.search(words)):
            return True
        is_in_a_block = is_in_a_block or _is_block(parent, name, child)
    return False


def _is_router(parent: nn.Module, words: str, child: _Part) -> bool:
    if "router" in words.split() or type(child).__name__.endswith("Router"):
        return True
    # Beside experts, a gate is their router. Elsewhere it is a hidden projection.
    if not re.fullmatch(r"(w )?gat(e|ing)( w| weight)?|wg", words) or getattr(child, "ndim", 2) > 2:
        return False
    own = parent.named_parameters(recurse=False)
    has_stack = any(param.ndim == 3 and _MAP.search(_spaced(name)) for name, param in own)
    return has_stack or any("expert" in name for name, _ in parent.named_children())


def _heads_of(model: nn.Module, uses: list[Use]) -> set[_Part]:
    """Those that transformers names, and the last maps unless they are inside a block."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    heads: set[_Part] = {head for get in getters if get and isinstance(head := get(), nn.Module)}
    maps = [use for use in uses if _is_layer(use.modules[-1]) or _is_linear_map(use)]
    if not maps or _is_layer(model):
        return heads
    last = maps[-1]
    if any(map(_is_block, last.modules, last.names[1:], last.modules[1:])):
        return heads
    # An adapter's layers are inside the layer that it adapts, so the outermost layer counts.
    if (layer := next(filter(_is_layer, last.modules), None)) is None:
        return heads | {last.param} if last.param.ndim == 2 else heads
    # A neighbour that reads what the last layer reads, and cannot feed it, is another head.
    for use in reversed([use for use in maps if layer not in use.modules]):
        reads, writes = _widths(use.modules[-1])
        if use.modules[:-1] != last.modules[:-1] or not reads == _widths(layer)[0] != writes:
            break
        heads.add(use.modules[-1])
    return heads | {layer}


def _widths(module: nn.Module) -> tuple[int | None, int | None]:
    return getattr(module, "in_features", None), getattr(module, "out_features", None)


def _is_block(parent: nn.Module, name: str, child: _Part) -> bool:
    """Whether it is a member of a repeated stack, as layers.3 is and classifier.3 is not."""
    if not name.isdigit() or isinstance(child, Tensor | nn.Sequential) or _is_layer(child):
        return False
    kinds = [type(sibling) for sibling in parent.children()]
    is_alone = isinstance(parent, nn.Sequential) and len(kinds) > 1 == kinds.count(type(child))
    return not is_alone and any(param.ndim > 1 for param in child.parameters())


def _is_beside_blocks(parent: nn.Module, child: _Part) -> bool:
    """As a U-Net's conv_out is, and the out_proj of an attention module is not."""
    return _has_blocks(parent) and (isinstance(child, Tensor) or not _has_blocks(child))


def _has_blocks(module: nn.Module) -> bool:
    children = module.named_children()
    return any(_is_block(module, name, child) or _has_blocks(child) for name, child in children)


def _is_layer(module: nn.Module) -> bool:
    """Other libraries' linear layers, and peft's wrappers of them, have torch's attributes."""
    return isinstance(module, _LAYERS) or (all(_widths(module)) and "weight" in dir(module))


def _has_layers(module: nn.Module) -> bool:
    return any(map(_is_layer, module.modules()))


def _is_convolution(module: nn.Module) -> bool:
    return hasattr(module, "kernel_size")


def _class_words(module: nn.Module) -> str:
    return _spaced(type(module).__name__)


def _spaced(name: str) -> str:
    """The words of a name in any style, without digits: "RMSNorm2d" gives "rms norm d"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
