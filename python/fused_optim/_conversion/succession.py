"""Making a converted optimizer forward to its successor, for whoever still holds the old one."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .._optimizers.base import FusedOptimizer
from .._runtime import step_hooks

_SUCCESSOR = "_fused_optim_successor"
_FORWARDED = ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict")


def latest(optimizer: Optimizer) -> Optimizer:
    while (successor := getattr(optimizer, "__dict__", {}).get(_SUCCESSOR)) is not None:
        optimizer = successor
    return optimizer


def hand_over(old: Optimizer, new: FusedOptimizer) -> None:
    """The old one's state is freed, and its list and dicts of groups become the new one's."""
    if len(old.param_groups) == len(new.param_groups):
        for kept, group in zip(old.param_groups, new.param_groups, strict=True):
            kept.clear()
            kept.update(group)
    else:
        old.param_groups[:] = new.param_groups
    new.param_groups = old.param_groups
    step_hooks.take_over_hooks(old, new)
    new.register_load_state_dict_post_hook(functools.partial(_share_tables, weakref.ref(old)))
    modes = [name for name in ("train", "eval") if hasattr(old, name) and hasattr(new, name)]
    vars(old).update(vars(new), **{name: _forwarder(new, name) for name in (*_FORWARDED, *modes)})
    vars(old)[_SUCCESSOR] = new
    step_hooks.mark_as_forwarding(old)


def _forwarder(new: Optimizer, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(new, name))
    def forward(*args: Any, **kwargs: Any) -> Any:
        return getattr(new, name)(*args, **kwargs)

    return forward


def _share_tables(reference: "weakref.ref[Optimizer]", new: Optimizer) -> None:
    """Loading replaces both of them."""
    if old := reference():
        old.param_groups, old.state = new.param_groups, new.state
