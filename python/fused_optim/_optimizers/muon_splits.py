"""Finding the parts of fused projections, and the heads of attention, among a matrix's rows.

No name shows in which order a projection has its queries, keys and values. So such a projection is
split only in the classes that are listed here, whose source has been read.
"""

import fnmatch
import logging
import re
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from .muon_sorting import Use

Sizes = tuple[int, ...]
_log = logging.getLogger("fused_optim")


def _classes(package: str, names: str) -> list[str]:
    return [f"{package}*.{name}" for name in names.split()]


# These have all their queries, then all their keys, and then all their values.
_IN_THREE_PARTS = [
    "torch.nn.*.MultiheadAttention",
    *_classes("transformers", "*VisionAttention Phi3Attention Phi4MultimodalAttention"),
    *_classes("transformers", "*Blip*Attention BarkSelfAttention DbrxAttention ErgoAttention"),
    *_classes("transformers", "ModernBertAttention MptAttention TimesformerSelfAttention"),
    *_classes("transformers", "HieraMaskUnitAttention Sam2MultiScaleAttention VitDetAttention"),
    *_classes("timm", "attention.Attention* beit.* cait.* eva.* fastvit.* hiera*.* metaformer.*"),
    *_classes("timm", "mvitv2.* swin_transformer*.* vision_transformer*.* volo.* xcit.*"),
]
# These mix the three, but keep the rows of each head together.
_BY_HEADS = [
    *_classes("transformers", "BloomAttention CodeGenAttention FalconAttention GPTNeoX*Attention"),
    *_classes("transformers", "GPTBigCodeAttention MiniMaxLightningAttention PersimmonAttention"),
]
# By the name of a fused gate and up projection: the projection after it, and the classes.
_GATED = {
    "gate_up_proj": ("down_proj", ["*"]),
    "Wi": ("Wo", ["transformers*.ModernBert*MLP"]),
    "fc1": ("fc2", ["timm*.GluMlp"]),
}
_FUSED = re.compile(r"\w*qkv\w*|query_key_value|c_attn|att_proj|in_proj_weight", re.IGNORECASE)
_OTHER_FUSED = re.compile(r"\w*gate_up\w*|(\w+_)?kv(_\w+)?|w12|w13")
_SINGLE = re.compile(r"(?:[wc]_?|to_)?([qkv])(?:uery|ey|alue)?(?:_proj|_lin|_proj_weight)?")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_WIDTHS = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")


def splits_of(uses: Iterable[Use], per_head: bool) -> dict[Tensor, Sizes]:
    """Empty for a matrix that stays whole. It logs those that it would split if it knew how."""
    splits: dict[Tensor, Sizes] = {}
    unsure: dict[str, None] = {}
    for use in uses:
        is_of_layer = use.name == "weight" and len(use.modules) > 1
        module = use.modules[-2 if is_of_layer else -1]
        sizes = _sizes(module, use.names[-1] if is_of_layer else use.name, use.param, per_head)
        if sizes is None or splits.get(use.param, sizes) != sizes:
            unsure[re.sub(r"\.\d+\.", ".*.", ".".join((*use.names[1:], use.name)))] = None
            sizes = ()
        splits[use.param] = sizes
    if unsure:
        _log.log(
            logging.WARNING if per_head else logging.INFO,
            "muon_groups leaves these whole, because their parts are not known to be runs of rows: "
            "%s. A group of your own can give split_sizes",
            ", ".join(unsure),
        )
    return {param: sizes if len(sizes) > 1 else () for param, sizes in splits.items()}


def _sizes(module: nn.Module, name: str, param: Tensor, per_head: bool) -> Sizes | None:
    """None if the parameter has parts that cannot be told."""
    if name in _GATED and _is_among(module, _GATED[name][1]):
        return _halves(param, _weight(module, _GATED[name][0]))
    if hasattr(module, "kv_lora_rank") and re.fullmatch(r"kv_[ab]_proj\w*|q(_b)?_proj", name):
        sizes = _of_latent_attention(module, name, per_head)
    elif _FUSED.fullmatch(name):
        sizes = _of_fused_attention(module, len(param), per_head)
    elif _OTHER_FUSED.fullmatch(name):
        return None
    elif per_head and (single := _SINGLE.fullmatch(name)) and _attends(module):
        sizes = _of_single(module, single[1], len(param))
    else:
        return ()
    return (
        sizes if sizes == () or (sizes and param.ndim == 2 and sum(sizes) == len(param)) else None
    )


def _halves(param: Tensor, down: Tensor | None) -> Sizes | None:
    """A transposed pair has its halves among the columns."""
    if down is None or down.ndim != param.ndim or param.ndim > 3:
        return None
    return (down.shape[-1],) * 2 if param.shape[-2] == 2 * down.shape[-1] else None


def _of_latent_attention(module: nn.Module, name: str, per_head: bool) -> Sizes | None:
    heads = _number(module, _HEADS)
    rank, rotated, plain, value = (
        _number(module, [key])
        for key in ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    )
    if name.startswith("kv_a"):
        return (rank, rotated) if rotated else ()
    if name.startswith("kv_b"):
        return (plain, value) * heads or None if per_head else None
    return (plain + rotated,) * heads or None if per_head else ()


def _of_fused_attention(module: nn.Module, rows: int, per_head: bool) -> Sizes | None:
    is_in_parts = _is_among(module, _IN_THREE_PARTS)
    if not (heads := _number(module, _HEADS)) or not (is_in_parts or _is_among(module, _BY_HEADS)):
        return None
    if not (width := _number(module, _WIDTHS) or rows // (3 * heads)):
        return None
    shared = (rows // width - heads) // 2  # the heads of the keys, and of the values
    if shared < 1 or heads % shared:
        return None
    if per_head:
        return (width,) * (heads + 2 * shared)
    is_in_parts |= shared == 1  # then nothing is left to mix
    return (heads * width, shared * width, shared * width) if is_in_parts else None


def _of_single(module: nn.Module, which: str, rows: int) -> Sizes | None:
    heads = _number(module, _HEADS)
    width = _number(module, ("v_head_dim", *_WIDTHS) if which == "v" else _WIDTHS)
    if heads and not width:  # the keys and values may have fewer heads than the queries
        names = [name for name, _ in module.named_children()]
        queries = (_weight(module, n) for n in names if (m := _SINGLE.fullmatch(n)) and m[1] == "q")
        width = next((len(each) // heads for each in queries if each is not None), 0)
    count = rows // width if width else 0
    return (width,) * count if heads and count and heads % count == 0 else None


def _attends(module: nn.Module) -> bool:
    return bool(re.search("attention|attn|mhs?a", type(module).__name__.lower()))


def _is_among(module: nn.Module, patterns: Sequence[str]) -> bool:
    """A subclass counts only if it keeps its forward pass, as FSDP2's and parametrize's do."""
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
    name = f"{owner.__module__}.{owner.__name__}"
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _number(module: nn.Module, keys: Sequence[str]) -> int:
    """The first of these attributes that the module or its configuration has, or else 0."""
    holders = (module, getattr(module, "config", None))
    values = (getattr(holder, key, None) for holder in holders for key in keys)
    return next((value for value in values if isinstance(value, int)), 0)


def _weight(module: nn.Module, name: str) -> Tensor | None:
    part = getattr(module, name, None)
    weight = getattr(part, "weight", part)
    return weight if isinstance(weight, Tensor) else None
