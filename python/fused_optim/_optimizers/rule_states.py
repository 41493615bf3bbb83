"""What a rule says of its state, and which names its state and hyperparameters may have."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _C
from .._jit import symbol
from .._jit.nodes import Level
from .._jit.shared import Sharing
from .._options.common import DEFAULTS
from .._options.rule_spec import NAME_KEY, SharedState
from .._state import formats

# A rule may have a hyperparameter with one of these names, and then does without that keyword.
_YIELDING = {"offload", "ema_decay", "ema_warmup", "statistics", "skip_spikes"}
RESERVED = {"self", "params", "param_names", NAME_KEY, *DEFAULTS} - _YIELDING
LEVELS = {
    "param": Level.ELEMENTS,
    "rows": Level.ROWS,
    "columns": Level.COLUMNS,
    "scalar": Level.TENSOR,
    "group": Level.OPTIONS,
    "shared": Level.OPTIONS,
}


@dataclasses.dataclass(frozen=True)
class State:
    """How one of a rule's arrays of state starts, and is stored.

    Args:
        init: every element's value before the first step. "param" starts the state as the weights,
            and makes it exact. State that lives in the groups may name a hyperparameter.
        nonnegative: promises that it is never below zero, which gives 8-bit state another bit.
        shape: "param" is the parameter's shape. "rows" is that shape with the last dimension
            reduced to 1, and "columns" with the one before it. "scalar" is one number. These
            three stay float32. "shared" is one number for the whole optimizer, and "group" one for
            each group. These two are float64, and live in `param_groups` under their names.
        exact: keeps it float32 whatever `state_dtype` is.
        bfloat16: rounds it to the nearest bfloat16, and keeps it so whatever `state_dtype` is.
    """

    init: float | str = 0.0
    nonnegative: bool = False
    shape: str = "param"
    exact: bool = False
    bfloat16: bool = False

    def __post_init__(self) -> None:
        if (shape := str(self.shape).lower()) not in LEVELS:
            raise ValueError(f"shape must be one of {list(LEVELS)}, not {self.shape!r}")
        object.__setattr__(self, "shape", shape)
        if isinstance(self.init, str) and self.init.lower() == "param" == shape:
            object.__setattr__(self, "init", "param")
            object.__setattr__(self, "exact", True)
        elif not isinstance(self.init, str | numbers.Real) or (
            isinstance(self.init, str) and LEVELS[shape]
        ):
            raise TypeError(
                "init must be a number, or 'param' for a state of the parameter's shape, or a "
                f"hyperparameter's name for a shared one, not {self.init!r}"
            )
        if self.nonnegative and (
            self.init == "param" or not (isinstance(self.init, str) or self.init >= 0)
        ):
            raise ValueError(f"a nonnegative state cannot have init={self.init}")
        for name in ("nonnegative", "exact", "bfloat16"):
            if isinstance(flag := getattr(self, name), str):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        if self.bfloat16 and (self.exact or shape != "param"):
            raise ValueError(
                "a bfloat16 state must have shape='param', and can have neither exact=True "
                "nor init='param', which keep it float32"
            )

    @property
    def encoding(self) -> _C.Encoding | None:
        """None if it follows `state_dtype`."""
        if self.exact or self.shape != "param":
            return _C.Encoding.PLAIN
        return _C.Encoding.BFLOAT16 if self.bfloat16 else None


def read_states(given: Iterable[str] | Mapping[str, State]) -> dict[str, State]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"state must list names, as in @rule(state=['exp_avg']), not {given!r}")
    pairs = list(given.items()) if isinstance(given, Mapping) else [(n, State()) for n in given]
    if not all(isinstance(name, str) and isinstance(each, State) for name, each in pairs):
        raise TypeError(f"state must list names, or map them to State, not {given!r}")
    if (arrays := sum(bool(LEVELS[each.shape]) for _, each in pairs)) > _C.MAX_STATES:
        raise ValueError(f"a rule may have {_C.MAX_STATES} states for each parameter, not {arrays}")
    formats.check_names(tuple(name for name, _ in pairs))
    return dict(pairs)


def check_moments(kind: object, states: Mapping[str, State], defaults: Mapping[str, Any]) -> None:
    if kind not in (True, "corrected"):
        raise ValueError(f"adam_moments must be True, False or 'corrected', not {kind!r}")
    betas = defaults.get("betas")
    has_betas = isinstance(betas, tuple | list) and len(betas) >= 2
    if not has_betas or list(states.values())[:2] != [State(), State(nonnegative=True)]:
        raise ValueError(
            "with adam_moments, the first two states must be State() and State(nonnegative=True), "
            "and the default of the hyperparameter `betas` must start with their two decays"
        )


def check_shared(shared: Mapping[str, State], defaults: Mapping[str, Any]) -> None:
    for name, state in shared.items():
        if name in {*RESERVED, *_YIELDING, "lr", "initial_lr"}:
            raise ValueError(
                f"a shared state cannot be named {name!r}: groups have that key already"
            )
        if isinstance(state.init, str) and isinstance(
            defaults.get(state.init), tuple | list | None
        ):
            raise ValueError(
                f"the state {name!r} has init={state.init!r}, but no hyperparameter of that "
                "name is a number"
            )


def shared_state(shared: Mapping[str, State], sharing: Sharing) -> SharedState:
    of_optimizer, of_group = (
        tuple(name for name, each in shared.items() if each.shape == shape)
        for shape in ("shared", "group")
    )
    starts = {name: each.init for name, each in shared.items() if isinstance(each.init, str)}
    read = sharing.keys_read_by(of_optimizer) - {*of_optimizer}
    read |= {starts[name] for name in starts.keys() & of_optimizer}
    if mixed := read.intersection(of_group):
        raise symbol.Unsupported(
            f"the whole optimizer's state cannot depend on {min(mixed)!r}, which is one group's"
        )
    if name := next(filter(sharing.reads_a_groups_total, of_optimizer), None):
        raise symbol.Unsupported(
            f"{name!r} is the whole optimizer's state, and cannot depend on a sum over one group"
        )
    advance = sharing.advancing(of_optimizer + of_group), sharing.advancing(of_group)
    return SharedState(of_optimizer, of_group, tuple(sorted(read)), starts, *advance)
