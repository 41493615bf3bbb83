"""The checkpoints of timm's Muon and of Keller Jordan's: each is followed exactly, or refused."""

from collections.abc import Mapping
from typing import Any

import torch

from .._options.groups import Group, describe

_Round = tuple[float, float, float]

# What timm means by each name. Its "polar_express" has another margin of safety than ours.
_TIMMS_SCHEDULES: dict[str, list[_Round]] = {
    "original": [(3.4445, -4.775, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.237312490495555, -23.157747414558198, 16.680568411445915),
        (4.082441999064835, -2.893047735332586, 0.5252849256975648),
        (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
        (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
        (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
        (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
        (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
        (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
    ],
    "polar_express_safer": [
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.0429299351667245, -2.808917465908704, 0.5000178451051299),
        (3.8916678022926563, -2.7724841532176825, 0.5060648178503389),
        (3.285753657755658, -2.3681294933425394, 0.46449024233003117),
        (2.3005307116270983, -1.6111665557258408, 0.3833374427545273),
        (1.8631210546382593, -1.2042160621002727, 0.3421879560523383),
        (1.8382572152247512, -1.1779263289537742, 0.3396513038637379),
        (1.8749999923301852, -1.2499999836060613, 0.374999991275876),
    ],
}
# Options that only timm has. They leave the group once they have been followed.
_TIMMS_KEYS = (
    *("adamw_lr", "algo", "capturable", "conv_mode", "fallback_lr_scale"),
    *("normalize_spatial", "safety_factor", "scale_eps", "verbose"),
)
# Keller Jordan's classes have no options for these.
_JORDANS_OPTIONS = {
    "nesterov": True,
    "ns_coefficients": _TIMMS_SCHEDULES["original"][0],
    "ns_steps": 5,
    "eps": 1e-7,
    "adjust_lr_fn": None,
}


def is_timms(saved: object) -> bool:
    return isinstance(saved, Mapping) and "conv_mode" in saved


def _is_jordans(saved: Mapping[str, Any]) -> bool:
    others = {*_JORDANS_OPTIONS, "betas", "dampening"}
    return saved.keys() >= {"lr", "momentum", "weight_decay"} and others.isdisjoint(saved)


def translate_group(saved: Group, index: int, gets_adamw: bool) -> None:
    """Gives a copy of a checkpoint's group the options with which FusedMuon takes the same step."""
    if is_timms(saved):
        _check_timms_options(saved, index, gets_adamw)
        _translate_timms_iteration(saved, gets_adamw)
        for key in _TIMMS_KEYS:
            saved.pop(key, None)
    elif saved.keys() >= {"mu", "algorithm"} and "nesterov" in saved and "eps" not in saved:
        raise ValueError(
            f"the checkpoint's group {index} is from dion, whose momentum and iteration differ "
            "from FusedMuon's. Resume with dion, or load only the model"
        )
    elif _is_jordans(saved):
        saved.update(_JORDANS_OPTIONS)
    elif "ns_steps" in saved and "ns_coefficients" not in saved and not gets_adamw:
        raise ValueError(
            f"the checkpoint's group {index} has no 'ns_coefficients', so it is from a variant of "
            "Muon whose momentum and gain FusedMuon cannot know. Resume with that optimizer, or "
            "give the group the 'ns_coefficients' and 'adjust_lr_fn' that it used, and multiply "
            "its buffers by 1 - momentum if they are sums of gradients"
        )


def _check_timms_options(saved: Group, index: int, gets_adamw: bool) -> None:
    followed: dict[str, tuple[object, ...]] = {
        "algo": ("muon",),
        "conv_mode": ("flatten",),
        "scale_eps": (False,),
        "adjust_lr_fn": ("original", "match_rms_adamw", "rms_to_rms"),  # None is a gain of 1 there
    }
    if gets_adamw:
        # Older releases of timm saved the rate itself, which timm now reads as a scale.
        rate = saved.get("initial_lr", saved["lr"])
        if rate and saved.get("adamw_lr") is not None:
            saved.setdefault("fallback_lr_scale", float(saved["adamw_lr"] / rate))
        # A scale cannot go into `lr`, which a scheduler would overwrite. nesterov means NAdamW.
        followed = {"fallback_lr_scale": (1.0,), "nesterov": (False,)}
    for key, values in followed.items():
        if key in saved and saved[key] not in values:
            rates = ", and multiply the rate and the schedule of the AdamW groups by the old value"
            raise ValueError(
                f"the checkpoint is from timm's Muon, and FusedMuon cannot follow "
                f"{key}={saved[key]!r} in group {index}. Resume with timm's optimizer; or, to go "
                f"on without that option, set it to {values[0]!r} in the checkpoint's groups"
                + (rates if key == "fallback_lr_scale" else "")
            )


def _translate_timms_iteration(saved: Group, gets_adamw: bool) -> None:
    if gets_adamw:
        for key in ("ns_coefficients", "adjust_lr_fn"):  # unused, and perhaps unknown to us
            saved.pop(key, None)
        return
    given, count = saved["ns_coefficients"], saved["ns_steps"]
    if isinstance(given, str):
        if given not in _TIMMS_SCHEDULES:
            raise ValueError(
                f"FusedMuon does not know timm's ns_coefficients={given!r}. Put the list of "
                "triples that the name stands for into the checkpoint's groups"
            )
        given = _TIMMS_SCHEDULES[given]
    listed = given if isinstance(given[0], list | tuple) else [given]
    # timm cuts the list short, or repeats its last round.
    rounds = [tuple(listed[min(at, len(listed) - 1)]) for at in range(count)] or [(1.0, 0.0, 0.0)]
    # timm divides the first round's input by this too.
    safety = saved.get("safety_factor", 1.0)
    rounds[0] = tuple(
        value / safety**power for value, power in zip(rounds[0], (1, 3, 5), strict=True)
    )
    saved.update(ns_coefficients=rounds, ns_steps=len(rounds), eps=saved["eps"] / safety)
    if saved.get("adjust_lr_fn") == "rms_to_rms":
        saved["adjust_lr_fn"] = "spectral_unclamped"
    saved["matrices"] = "flatten"
    saved.pop("betas", None)


def arrange_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """A hook before loading, for what only the state shows. The loader reports all other faults."""
    groups, state = state_dict.get("param_groups"), state_dict.get("state")
    if not (isinstance(groups, list | tuple) and isinstance(state, Mapping)):
        return state_dict
    arranged = list(groups)
    for index, saved in enumerate(groups):
        if not (isinstance(saved, Mapping) and isinstance(saved.get("params"), list | tuple)):
            continue
        entries = [e if isinstance(e := state.get(key), Mapping) else {} for key in saved["params"]]
        if is_timms(saved):
            arranged[index] = {**saved, **_timms_choice(saved, entries, index)}
        elif _is_jordans(saved) and len(groups) == len(optimizer.param_groups):
            order = _jordans_order(optimizer.param_groups[index], entries, index)
            arranged[index] = {**saved, "params": [saved["params"][at] for at in order]}
    return {**state_dict, "param_groups": arranged}


def _timms_choice(saved: Mapping[str, Any], entries: list[Mapping[str, Any]], index: int) -> Group:
    """timm chooses between Muon and AdamW for each parameter, and keeps that in its entry."""
    choices = {bool(entry["use_muon"]) for entry in entries if "use_muon" in entry}
    if len(choices) > 1 or (True in choices and saved.get("use_fallback")):
        raise ValueError(
            f"the checkpoint is from timm's Muon, which gave some parameters of group {index} Muon "
            "and others AdamW. Make the optimizer with timm's factory and the name "
            "'fused-optim-muon', which divides the groups in the same way"
        )
    return {"use_fallback": True} if False in choices else {}


def _jordans_order(live: Group, entries: list[Mapping[str, Any]], index: int) -> list[int]:
    """The place in the saved group of each parameter. His distributed classes sort by shape."""
    shapes = [param.shape for param in live["params"]]
    saved = [getattr(entry.get("momentum_buffer"), "shape", None) for entry in entries]
    if None in saved and any(saved):
        raise ValueError(
            f"group {index} of this checkpoint of Keller Jordan's Muon has the momentum of one "
            "rank's parameters only. Merge the 'state' dicts of all the ranks that trained"
        )
    for at, shape in enumerate(shapes):
        is_flattened = len(shape) == 4 and live.get("matrices") != "batch"
        is_stack = len(shape) != 4 and live.get("matrices") == "batch"
        # His gain for a filter goes by its last two sizes, and ours by its flattened shape.
        has_gain_1 = is_flattened and shape[0] <= shape[1:].numel() and shape[2] <= shape[3]
        if len(shape) > 2 and not (is_stack or has_gain_1):
            raise ValueError(
                f"Keller Jordan's Muon gives {describe(live, index, at)}, of shape {tuple(shape)}, "
                "other matrices or another gain than FusedMuon does. Resume with that optimizer; "
                f"or, to go on with FusedMuon's, add {_JORDANS_OPTIONS} to the checkpoint's group"
            )
    if saved != sorted(shapes, reverse=True):
        return list(range(len(entries)))
    by_shape = sorted(range(len(shapes)), key=lambda at: shapes[at], reverse=True)
    return sorted(range(len(shapes)), key=by_shape.__getitem__)
