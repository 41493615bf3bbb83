"""Making a converted optimizer forward to its successor, for whoever still holds the old one."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch.optim import Optimizer

from .._optimizers import predecessor
from .._optimizers.base import FusedOptimizer
from .._runtime import step_hooks

_SUCCESSOR = "_fused_optim_successor"
_FORWARDED = (
    *("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict"),
    "register_step_pre_hook",  # the old one's own table has only `_refuse_the_old_step`
)


def latest(optimizer: Optimizer) -> Optimizer:
    while (successor := getattr(optimizer, "__dict__", {}).get(_SUCCESSOR)) is not None:
        optimizer = successor
    return optimizer


def hand_over(old: Optimizer, new: FusedOptimizer) -> None:
    """The old one's buffers are freed, and its lists and dicts become the new one's."""
    if len(old.param_groups) == len(new.param_groups):
        for kept, group in zip(old.param_groups, new.param_groups, strict=True):
            kept.clear()
            kept.update(group)
    else:
        old.param_groups[:] = new.param_groups
    old.state.clear()
    old.state.update(new.state)
    new.param_groups, new.state = old.param_groups, old.state
    step_hooks.take_over_hooks(old, new)
    modes = [name for name in ("train", "eval") if hasattr(old, name) and hasattr(new, name)]
    vars(old).update(vars(new), **{name: _forwarder(new, name) for name in (*_FORWARDED, *modes)})
    vars(old)[_SUCCESSOR] = new
    # A copy or a pickle of the old one is one of the new one.
    vars(old)["__reduce_ex__"] = lambda _: (operator.getitem, ([new], 0))
    step_hooks.mark_as_forwarding(old, _refuse_the_old_step)
    predecessor.link(old, new)


def _forwarder(new: Optimizer, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(new, name))
    def forward(*args: Any, **kwargs: Any) -> Any:
        predecessor.follow(new)
        return getattr(new, name)(*args, **kwargs)

    return forward


def _refuse_the_old_step(old: Optimizer, *_: object) -> NoReturn:
    raise RuntimeError(
        f"this {type(old).__name__} has been converted, but something has kept its `step` from "
        "before. Convert the optimizer first, and then wrap it"
    )
