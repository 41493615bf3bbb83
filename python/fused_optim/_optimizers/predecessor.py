"""Keeping one set of groups and state for a converted optimizer and the one that it replaced.

Code may assign to `param_groups` or `state` of either. The new optimizer passes an assignment on at
once, so a table that differs between the two was assigned to the old one.
"""

import weakref

from torch.optim import Optimizer

KEY = "_fused_optim_predecessor"
TABLES = ("param_groups", "state")


def link(old: Optimizer, new: Optimizer) -> None:
    vars(new)[KEY] = weakref.ref(old)


def pass_on(new: Optimizer) -> None:
    """After the new optimizer's tables have been replaced."""
    if old := _of(new):
        vars(old).update({name: vars(new)[name] for name in TABLES})


def follow(new: Optimizer) -> None:
    """Before the new optimizer reads its tables."""
    if old := _of(new):
        vars(new).update({name: vars(old)[name] for name in TABLES})


def _of(new: Optimizer) -> Optimizer | None:
    reference: weakref.ref[Optimizer] | None = vars(new).get(KEY)
    return reference() if reference else None
