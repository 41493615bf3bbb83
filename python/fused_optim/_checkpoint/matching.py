"""Pairing a checkpoint's groups and parameters with those of the optimizer."""

from collections.abc import Mapping
from typing import Any

from .._options.groups import Group


def parts_of(
    state_dict: dict[str, Any], groups: list[Group], remedy: str
) -> tuple[list[Group], Mapping[Any, Any]]:
    """Copies of the saved groups, with their parameters in the order of `groups`, and the state.

    `remedy` ends the message of an error about the groups' number or sizes.
    """
    saved_groups, saved_state = state_dict.get("param_groups"), state_dict.get("state")
    if not isinstance(saved_groups, list | tuple) or not isinstance(saved_state, Mapping):
        raise ValueError("an optimizer's state dict has a 'state' dict and a 'param_groups' list")
    if len(saved_groups) != len(groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, not {len(groups)}{remedy}"
        )
    for index, (saved, group) in enumerate(zip(saved_groups, groups, strict=True)):
        if not isinstance(saved, Mapping) or not isinstance(saved.get("params"), list | tuple):
            raise ValueError(f"the checkpoint's group {index} must be a dict with a 'params' list")
        if len(saved["params"]) != len(group["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {index} has {len(saved['params'])} parameters, "
                f"not {len(group['params'])}{remedy}"
            )
    copies = [dict(group) for group in saved_groups]
    _order_by_name(copies, groups)
    return copies, saved_state


def _order_by_name(saved_groups: list[Group], groups: list[Group]) -> None:
    """If the model has been renamed, or a name is not unique, the positions have to decide."""
    own, theirs = (
        [unwrapped(name) for group in each for name in group.get("param_names", ())]
        for each in (groups, saved_groups)
    )
    has_same_names = own and sorted(own) == sorted(set(theirs))
    for index, (saved, group) in enumerate(zip(saved_groups, groups, strict=True)):
        if any(isinstance(key, str) for key in saved["params"]):
            # torch's set_state_dict has reordered the parameters, but not their names.
            saved.pop("param_names", None)
        elif has_same_names:
            keys = dict(zip(map(unwrapped, saved.pop("param_names")), saved["params"], strict=True))
            names = [unwrapped(name) for name in group["param_names"]]
            if missing := set(names) - keys.keys():
                raise ValueError(
                    f"{min(missing)!r} is in group {index} here, but in another group in the "
                    "checkpoint"
                )
            saved["params"] = [keys[name] for name in names]


def unwrapped(name: str) -> str:
    """Without what DDP, torch.compile and activation checkpointing add to a parameter's name."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers).removeprefix(
        "module."
    )
