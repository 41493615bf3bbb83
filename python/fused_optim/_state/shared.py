"""State that lives in the groups: floats beside weights on the CPU, and 0-d tensors on a GPU.

A step replaces such a tensor, so that a script may keep the old one in a log. Only once a CUDA
graph holds the addresses are the tensors overwritten.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._options.groups import Group
from .._options.rule_spec import SharedState
from .._options.tables import Tables
from .._runtime import cuda_graphs
from .._tensors import shards


def move_to_gpu(shared: SharedState, tables: Tables) -> None:
    """To that of the first parameter which is on one, so that a step can be captured."""
    gpu = next(
        (each.device for each in map(shards.local_part, tables.params()) if each.is_cuda), None
    )
    for group in tables.groups if gpu else ():
        group.update({key: _as_tensor(group[key]).to(gpu) for key in shared.keys})


def before_step(shared: SharedState, groups: list[Group]) -> None:
    """Gives every group the first one's copy of what belongs to the whole optimizer, or raises."""
    for index, group in enumerate(groups[1:], 1):
        for key in shared.agreed:
            if not are_equal(group[key], groups[0][key]):
                raise ValueError(
                    f"group {index} has {key}={group[key]!r} and group 0 has {groups[0][key]!r}, "
                    f"but all groups share the state {shared.of_optimizer}, which depends on "
                    f"`{key}`. Give them one value"
                )
    _copy_from_first(shared, groups)
    if cuda_graphs.is_running() and not all(
        isinstance(g[key], Tensor) for g in groups for key in shared.keys
    ):
        raise RuntimeError(
            f"{shared.keys} must be on the GPU, or a CUDA graph would reset them on every replay: "
            "take one step before capturing"
        )


def advance(
    shared: SharedState,
    groups: list[Group],
    totals_for: Callable[[int], Sequence[Tensor]],
    device: torch.device,
    skipped: Tensor | None,
    in_place: bool,
) -> None:
    """`device` is that of the state. `skipped` is None if the step could not have been."""
    # The first group comes last, because the others read its old values.
    for at, group in reversed(list(enumerate(groups))):
        keys = shared.of_group if at else shared.keys
        write = shared.advance_own if at else shared.advance_all
        if not keys:
            continue
        arguments = group, totals_for(at), 0.0 if skipped is None else skipped
        if in_place and all(isinstance(group[key], Tensor) for key in keys):
            write(*arguments, [group[key] for key in keys])
        else:
            new = torch.empty(len(keys), dtype=torch.float64, device=device)
            write(*arguments, numbers := list(new.unbind()))
            group.update(zip(keys, new.tolist() if new.is_cpu else numbers, strict=True))
    _copy_from_first(shared, groups)


def follow_first(keys: Sequence[str], groups: list[Group]) -> None:
    """Gives the later groups the first one's values of their own state, in their own tensors."""
    for group in groups[1:]:
        for key in keys:
            own, first = group[key], groups[0][key]
            if isinstance(own, Tensor):
                own.fill_(first)
            else:
                group[key] = first.clone() if isinstance(first, Tensor) else first


def _copy_from_first(shared: SharedState, groups: list[Group]) -> None:
    for group in groups[1:]:
        group.update({key: groups[0][key] for key in shared.of_optimizer})


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.reshape(()).double()
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def are_equal(first: Any, second: Any) -> bool:
    """Two tensors on a GPU differ, since comparing them would wait."""
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return all(map(are_equal, first, second))
    is_on_gpu = any(isinstance(each, Tensor) and not each.is_cpu for each in (first, second))
    return first is second or (not is_on_gpu and bool(first == second))
