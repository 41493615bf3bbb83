"""The keys that nanochat, dion and timm put in a group of Muon. Each is followed, or refused."""

from typing import Any, NoReturn

from torch import Tensor

from .._options.groups import Group
from .._options.plain_values import plain
from .._options.rule_spec import NAME_KEY, RuleSpec

_RENAMED = {
    "mu": "momentum",
    "epsilon": "eps",
    "muon_beta2": "beta2",
    "cautious_wd": "cautious_weight_decay",
}
# Our key, and our value for each of theirs.
_CHOICES: dict[str, tuple[str, dict[Any, str]]] = {
    "flatten": ("matrices", {True: "flatten", False: "batch"}),
    "conv_mode": ("matrices", {"flatten": "flatten"}),
    "adjust_lr": (
        "adjust_lr_fn",
        {"spectral_norm": "spectral_unclamped", "rms_norm": "match_rms_adamw"},
    ),
}
# Each with the value that asks for nothing, and what to do instead.
_UNFOLLOWED = {
    "fallback_lr_scale": (1, "multiply the `lr` of the AdamW groups by it"),
    "adamw_lr": (None, "give the AdamW groups that `lr`"),
    "per_head": (False, "give that to muon_groups, or give the group num_heads"),
}
#: A step looks for these.
KEYS = frozenset([*_RENAMED, *_CHOICES, "num_heads", "beta1"])
# These name the group's rule. They stay, because training loops choose their schedules by them.
_RULE_KEYS = ("kind", "algorithm", "algo")
_VARIANTS = {"adam", "lion", "dion", "dion2", "dion3", "nordion2", "adamuon", "normuon"}


def translate(group: Group, spec: RuleSpec) -> None:
    """A hyperparameter of a traced rule keeps its own meaning."""
    theirs = {*group} - {*spec.always_saved}
    for key in theirs & {"use_muon", "use_fallback"}:
        if isinstance(group[key], str):
            raise TypeError(f"a group's {key} must be True or False, not {group[key]!r}")
    # One that says "adamw" comes first, so that the others are compared with it.
    for key in sorted(theirs.intersection(_RULE_KEYS), key=lambda key: str(group[key]).lower()):
        _follow_rule(group, key, spec)
    for key in theirs & _UNFOLLOWED.keys():
        if group[key] not in (None, _UNFOLLOWED[key][0]):
            _refuse(key, group[key], _UNFOLLOWED[key][1])
    gets_adamw = spec.falls_back(group)
    for key in theirs & _RENAMED.keys() - ({"muon_beta2"} if gets_adamw else set()):
        group[_RENAMED[key]] = _newer(group, key, group.get(_RENAMED[key]))
    if "beta1" in theirs and not gets_adamw:
        _refuse("beta1", group["beta1"], "that is for an AdamW group, and Muon has `momentum`")
    if "beta1" in theirs and "betas" in group:
        if group.get("beta2") is None:
            group["beta2"] = group["betas"][1]
        pairs = zip(("beta1", "beta2"), group["betas"], strict=True)
        group["betas"] = tuple(_newer(group, key, ours) for key, ours in pairs)
    for key in theirs & _CHOICES.keys():
        ours, values = _CHOICES[key]
        given = plain(group[key])
        if (given := given.lower() if isinstance(given, str) else given) not in list(values):
            _refuse(key, group[key], f"it can be {' or '.join(map(repr, values))}")
        group[ours] = values[given]
        del group[key]
    if "num_heads" in theirs:
        if (heads := plain(group["num_heads"])) is not None and not gets_adamw:
            group["split_sizes"] = _rows_of_heads(group, heads)
        del group["num_heads"]


def asks_for_normuon(group: Group) -> bool:
    return any(str(group.get(key)).lower() == "normuon" for key in _RULE_KEYS)


def has_dions_betas(group: Group, spec: RuleSpec) -> bool:
    """Whether a schedule may write an AdamW group's betas as two keys."""
    return "beta1" not in spec.always_saved and ("algorithm" in group or "beta1" in group)


def _newer(group: Group, key: str, ours: Any) -> Any:
    """A schedule may write either spelling, so the group notes the value that both last had."""
    theirs, note = group[key], f"{key}_as_followed"
    last = group.get(note)
    is_same = theirs is last or (not isinstance(theirs, Tensor) and theirs == plain(last))
    group[key] = group[note] = value = ours if note in group and is_same else theirs
    return value


def _follow_rule(group: Group, key: str, spec: RuleSpec) -> None:
    name, own = str(group[key]).lower(), spec.marks.get(NAME_KEY, "normuon").lower()
    if name in _VARIANTS - {own}:
        elsewhere = ". fused_optim.extras has AdaMuon" if name == "adamuon" else ""
        _refuse(key, group[key], f"it can be 'muon', {own!r} or 'adamw' here{elsewhere}")
    if name in ("muon", own, "adamw") and key != "algo":  # timm's says nothing of its AdamW groups
        if group.keys().isdisjoint(("use_muon", "use_fallback")) and name == "adamw":
            group["use_muon"] = False
        if spec.falls_back(group) != (name == "adamw"):
            _refuse(key, group[key], "another of its keys names another rule")


def _rows_of_heads(group: Group, heads: object) -> list[int]:
    if not isinstance(given := group["params"], Tensor | set):
        given = group["params"] = list(given)  # it may have been a generator
    items = [given] if isinstance(given, Tensor) else given
    shapes = {(item[1] if isinstance(item, tuple) else item).shape for item in items}
    rows = {shape[0] if len(shape) == 2 else 0 for shape in shapes}
    if not isinstance(heads, int) or heads < 1 or group.get("split_sizes"):
        _refuse("num_heads", heads, "it must be a whole number from 1, without split_sizes")
    if len(rows) != 1 or not (length := rows.pop()) or length % heads:
        _refuse(
            "num_heads",
            heads,
            "the group's parameters must be matrices with equally many rows, which that number "
            f"divides, but they have the shapes {sorted(map(tuple, shapes))}",
        )
    return [length // heads] * heads


def _refuse(key: str, value: object, reason: str) -> NoReturn:
    raise ValueError(f"a group has {key}={value!r}, which cannot be followed: {reason}")
