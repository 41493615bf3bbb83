"""The keys that nanochat, dion and timm put in a group of Muon. Each is followed, or refused."""

from typing import Any, NoReturn

from torch import Tensor

from .._options.groups import Group
from .._options.plain_values import plain
from .._options.rule_spec import RuleSpec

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
#: These leave the group once they have been followed.
KEYS = frozenset([*_RENAMED, *_CHOICES, "num_heads", "beta1"])
# These name the group's rule. They stay, because training loops choose their schedules by them.
_RULE_KEYS = ("kind", "algorithm", "algo")
_OTHER_RULES = {"adam", "lion", "dion", "dion2", "dion3", "nordion2", "adamuon"}


def translate(group: Group, spec: RuleSpec) -> None:
    """A hyperparameter of a traced rule keeps its own meaning."""
    theirs = {*group} - {*spec.always_saved}
    for key in theirs.intersection(_RULE_KEYS):
        _follow_rule(group, key, spec)
    gets_adamw = spec.falls_back(group)
    for key in theirs & _RENAMED.keys():
        value = group.pop(key)
        if not (gets_adamw and key == "muon_beta2"):
            group[_RENAMED[key]] = value
    for key in theirs & _CHOICES.keys():
        ours, values = _CHOICES[key]
        given = plain(group[key])
        if (given := given.lower() if isinstance(given, str) else given) not in list(values):
            _refuse(key, group[key], f"it can be {' or '.join(map(repr, values))}")
        group[ours] = values[given]
        del group[key]
    if "beta1" in theirs:
        if not gets_adamw:
            _refuse("beta1", group["beta1"], "that is for an AdamW group, and Muon has `momentum`")
        beta2 = group["betas"][1] if "betas" in group else group.get("beta2", 0.95)
        group["betas"] = (group.pop("beta1"), beta2)
    if "num_heads" in theirs:
        if (heads := plain(group["num_heads"])) is not None and not gets_adamw:
            group["split_sizes"] = _rows_of_heads(group, heads)
        del group["num_heads"]


def asks_for_normuon(group: Group) -> bool:
    return any(str(group.get(key)).lower() == "normuon" for key in _RULE_KEYS)


def _follow_rule(group: Group, key: str, spec: RuleSpec) -> None:
    name = str(group[key]).lower()
    if name in _OTHER_RULES:
        _refuse(key, group[key], "a group can have 'muon', 'normuon' or 'adamw'")
    if name == "adamw":
        group.setdefault("use_muon", False)
    # timm's `algo` says nothing about its AdamW groups.
    is_named = name in ("muon", "normuon", "adamw") and key != "algo"
    if is_named and spec.falls_back(group) != (name == "adamw"):
        _refuse(key, group[key], "its use_muon or use_fallback says otherwise")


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
