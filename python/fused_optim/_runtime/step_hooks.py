"""torch.optim's step hooks and its range in the profiler."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .entry import never_compiled

_P = ParamSpec("_P")
_R = TypeVar("_R")


def around(step: Callable[_P, _R]) -> Callable[_P, _R]:
    """Wraps step() as torch does. That costs as much as a small step, so is skipped if unused."""
    watched = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (watched if _is_watched(args[0]) else step)(*args, **kwargs)

    # torch.compile would warn about the profiler's range, and finds nothing to compile here.
    return never_compiled(run)


def note_step_for_schedulers(optimizer: Optimizer) -> None:
    """A scheduler warns if it is stepped before it has seen this."""
    vars(optimizer)["_opt_called"] = True


def before_step(optimizer: Optimizer) -> list[Callable[..., Any]]:
    return list(optimizer._optimizer_step_pre_hooks.values())


def call_before_step(optimizer: Optimizer) -> None:
    _call(optimizer, _global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks)


def call_after_step(optimizer: Optimizer) -> None:
    _call(optimizer, optimizer._optimizer_step_post_hooks, _global_optimizer_post_hooks)


def _call(optimizer: Optimizer, *tables: dict[int, Any]) -> None:
    for hook in itertools.chain.from_iterable(hooks.values() for hooks in tables):
        hook(optimizer, (optimizer,), {})


def has_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def mark_as_forwarding(optimizer: Optimizer, before_own_step: Callable[..., Any]) -> None:
    """For an optimizer whose steps another one takes. Schedulers and GradScalers read these."""
    vars(optimizer)["_optimizer_step_pre_hooks"] = {0: before_own_step}
    vars(optimizer.step)["_wrapped_by_lr_sched"] = True
    note_step_for_schedulers(optimizer)
    vars(optimizer)["_step_supports_amp_scaling"] = False  # the other would not find the scale


def take_over_hooks(old: Optimizer, new: Optimizer) -> None:
    """The hooks' handles go on working."""
    for name, hooks in vars(old).items():
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            hooks.update(vars(new)[name])
            vars(new)[name] = hooks


def _is_watched(optimizer: Any) -> bool:
    return has_hooks(optimizer) or getattr(profiler, "_is_profiler_enabled", True)
