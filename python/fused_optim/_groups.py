"""The spelling of parameter groups, and of parameters in messages."""

from typing import Any

from torch import Tensor

Group = dict[str, Any]

# What DeepSpeed and ColossalAI, and apex, call decoupled_weight_decay.
_DECAY_ALIASES = ("adamw_mode", "adam_w_mode")
_TUPLES = ("betas", "ns_coefficients")


def unless_default(**options: tuple[Any, Any]) -> Group:
    """Those of key=(value, default) that differ: a key too many breaks a distributed resume."""
    return {key: value for key, (value, default) in options.items() if value != default}


def decay_mode(decoupled: bool, *aliases: bool | None) -> bool:
    """decoupled_weight_decay, given its own value (True by default) and its other spellings'."""
    given = {alias for alias in aliases if alias is not None}
    if len(given) > 1 or (not decoupled and True in given):
        raise ValueError("decoupled_weight_decay, adamw_mode and adam_w_mode contradict each other")
    return given.pop() if given else decoupled


def check_betas_alike(betas: Any) -> None:
    if isinstance(betas, tuple | list) and len({isinstance(beta, Tensor) for beta in betas}) > 1:
        raise ValueError("betas must be either both floats or both Tensors")


def normalize(group: Group, known: Group) -> None:
    """Rewrites, in place, other spellings of the options in `known`."""
    for key, value in group.items():
        if isinstance(value, list) and (key in _TUPLES or isinstance(known.get(key), tuple)):
            group[key] = tuple(value)
    if "betas" in known and any(alias in group for alias in _DECAY_ALIASES):
        aliases = [group.pop(alias, None) for alias in _DECAY_ALIASES]
        decoupled = group.get("decoupled_weight_decay", True)
        group["decoupled_weight_decay"] = decay_mode(decoupled, *aliases)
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
