"""The spelling of parameter groups, and of parameters in messages."""

from typing import Any

from torch import Tensor

from .plain_values import plain

Group = dict[str, Any]

# What DeepSpeed and ColossalAI, and apex, call decoupled_weight_decay.
DECAY_ALIASES = ("adamw_mode", "adam_w_mode")
_TUPLES = ("betas", "ns_coefficients")
# Options that a group may have though `defaults` lacks them.
OPTIONAL = (
    *_TUPLES,
    "eps",
    "maximize",
    "master_weights",
    "stochastic_rounding",
    "seed",
    "ema_decay",
    "ema_warmup",
    "matrices",
    "split_sizes",
    "replicated",
)


def decay_mode(decoupled: bool, *aliases: bool | None) -> bool:
    """decoupled_weight_decay, given its own value (True by default) and its other spellings'."""
    given = {alias for alias in aliases if alias is not None}
    if len(given) > 1 or (not decoupled and True in given):
        raise ValueError("decoupled_weight_decay, adamw_mode and adam_w_mode contradict each other")
    return given.pop() if given else decoupled


def check_betas_alike(betas: Any) -> None:
    if isinstance(betas, tuple | list) and len({isinstance(beta, Tensor) for beta in betas}) > 1:
        raise ValueError("betas must be either both floats or both Tensors")


def normalize(group: Group, known: Group, is_edited: bool = False) -> None:
    """Gives the options in `known`, in place, their usual spelling and plain values.

    In a group that `is_edited`, another spelling is newer than the usual one, and so overrules it.
    """
    for key in (group.keys() & {*known, *OPTIONAL}) - {"state_dtype"}:
        value = group[key] = plain(group[key])
        if isinstance(value, list) and (key in _TUPLES or isinstance(known.get(key), tuple)):
            group[key] = tuple(value)
    if aliases := [group.pop(key) for key in (group.keys() & DECAY_ALIASES) - known.keys()]:
        decoupled = is_edited or group.get("decoupled_weight_decay", True)
        group["decoupled_weight_decay"] = decay_mode(decoupled, *aliases)
    if group.get("replicated") not in (None, False, True):
        raise TypeError(
            f"a group's `replicated` must be True or False, not {group['replicated']!r}"
        )
    if group.get("differentiable"):
        raise RuntimeError("`fused` does not support `differentiable`: use torch.optim for that")


def may_get_gradient(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def describe(group: Group, group_index: int, index: int) -> str:
    names = group.get("param_names", ())
    name = f" ({names[index]!r})" if index < len(names) else ""
    return f"parameter {index}{name} of group {group_index}"


def describe_among(groups: list[Group], param: Tensor, skip: int = 0) -> str:
    """Names a parameter by its first place in the groups, or by a later one."""
    places = [
        (group, group_index, index)
        for group_index, group in enumerate(groups)
        for index, other in enumerate(group["params"])
        if other is param
    ]
    return describe(*places[skip])


def shared_memory_error(
    groups: list[Group], first: Tensor, second: Tensor, skip: int = 0
) -> ValueError:
    """`skip` is 1 if the two are one parameter that is listed twice."""
    return ValueError(
        f"{describe_among(groups, first)} and {describe_among(groups, second, skip)}, or their "
        "state, share memory; give each weight to the optimizer once"
    )
