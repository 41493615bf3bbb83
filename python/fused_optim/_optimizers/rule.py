"""Optimizers made from a Python function."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import _C
from .._jit import programs, source
from .._jit.nodes import Level
from .._options import signatures
from .._options.argument_docs import arguments_as_in
from .._options.common import DEFAULTS, KEYWORDS, Params
from .._options.groups import Group, may_get_gradient
from .._options.rule_spec import NAME_KEY, RuleSpec
from .._state import formats
from .adam import FusedAdam
from .base import FusedOptimizer

# A rule may have a hyperparameter with one of these names, and then does without that keyword.
_YIELDING = {"offload", "ema_decay", "statistics", "skip_spikes"}
_RESERVED = {"self", "params", "param_names", NAME_KEY, *DEFAULTS} - _YIELDING
_LEVELS = {
    "param": Level.ELEMENTS,
    "rows": Level.ROWS,
    "columns": Level.COLUMNS,
    "scalar": Level.TENSOR,
}


@dataclasses.dataclass(frozen=True)
class State:
    """How one of a rule's arrays of state starts, and is stored.

    Args:
        init: every element's value before the first step.
        nonnegative: promises that it is never below zero, which gives 8-bit state another bit.
        shape: "param" is the parameter's shape. "rows" is that shape with the last dimension
            reduced to 1, and "columns" with the one before it. "scalar" is one number. All but
            the first stay float32.
        exact: keeps it float32 whatever `state_dtype` is.
    """

    init: float = 0.0
    nonnegative: bool = False
    shape: str = "param"
    exact: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.init, numbers.Real):
            raise TypeError(f"init must be a number, not {self.init!r}")
        if self.nonnegative and not self.init >= 0:
            raise ValueError(f"a nonnegative state cannot have init={self.init}")
        if (shape := str(self.shape).lower()) not in _LEVELS:
            raise ValueError(f"shape must be one of {list(_LEVELS)}, not {self.shape!r}")
        object.__setattr__(self, "shape", shape)
        for name, flag in ("nonnegative", self.nonnegative), ("exact", self.exact):
            if isinstance(flag, str):
                raise TypeError(f"{name} must be True or False, not {flag!r}")


@dataclasses.dataclass(frozen=True)
class _TracedSpec(RuleSpec):
    states: Mapping[str, State] = dataclasses.field(default_factory=dict)
    # By a parameter's number of dimensions, why the rule cannot take it.
    refusals: Mapping[int, str] = dataclasses.field(default_factory=dict)

    @property
    def has_same_bits_everywhere(self) -> bool:
        return False

    def initial_values(self, group: Group, defaults: Group) -> Mapping[str, float]:
        return {name: float(state.init) for name, state in self.states.items()}

    def check_param(self, param: Tensor, group: Group, defaults: Group, what: str) -> None:
        super().check_param(param, group, defaults, what)
        reason = self.refusals.get(min(param.ndim, programs.MOST_DIMENSIONS + 1))
        if reason and may_get_gradient(param):
            raise ValueError(f"{what} has shape {tuple(param.shape)}, and {reason}")


class RuleOptimizer(FusedOptimizer):
    if TYPE_CHECKING:

        def __init__(self, params: Params, *args: Any, **kwargs: Any) -> None: ...


def rule(
    state: Iterable[str] | Mapping[str, State] = (),
) -> Callable[[Callable[..., Any]], type[RuleOptimizer]]:
    """Turns a function of one parameter into an optimizer class, compiled on its first step.

    The function takes the parameter, its gradient and each state in order, and returns the new
    parameter and each new state. Its keyword-only arguments are the hyperparameters, except for
    `step`, which counts from 1. The class takes them, and the options that all optimizers share.

    It may use element-wise operations, and reductions over a whole tensor or along one of its last
    two dimensions.

    Args:
        state: the names of the arrays that each parameter keeps, or a mapping from them to State.

    >>> import torch
    >>> @rule(state={"mean_square": State(nonnegative=True)})
    ... def RMSprop(param, grad, mean_square, *, lr=0.01, alpha=0.99, eps=1e-8):
    ...     mean_square = alpha * mean_square + (1 - alpha) * grad**2
    ...     return param - lr * grad / (mean_square.sqrt() + eps), mean_square
    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = RMSprop([weight], lr=0.025)
    >>> weight.grad = torch.tensor([3.0, -0.1])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 1.2500])
    """
    return functools.partial(_make_class, states=_read_states(state))


def like_adam(cls: type[RuleOptimizer]) -> type[RuleOptimizer]:
    """For a rule whose `betas`, `eps` and `weight_decay` have Adam's ranges, and its keywords."""
    cls._spec.schema.take_ranges_of(_C.ADAM)
    return arguments_as_in(FusedAdam)(cls)


def _read_states(given: Iterable[str] | Mapping[str, State]) -> dict[str, State]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"state must list names, as in @rule(state=['exp_avg']), not {given!r}")
    pairs = list(given.items()) if isinstance(given, Mapping) else [(n, State()) for n in given]
    if not all(isinstance(name, str) and isinstance(each, State) for name, each in pairs):
        raise TypeError(f"state must list names, or map them to State, not {given!r}")
    if len(pairs) > _C.MAX_STATES:
        raise ValueError(f"a rule may have {_C.MAX_STATES} states, not {len(pairs)}")
    formats.check_names(tuple(name for name, _ in pairs))
    return dict(pairs)


def _make_class(function: Callable[..., Any], states: dict[str, State]) -> type[RuleOptimizer]:
    parameters = list(inspect.signature(function).parameters.values())
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    _check_tensor_arguments(
        [each for each in parameters if each.kind is not each.KEYWORD_ONLY], states
    )
    own = [each for each in keywords if each.name != "step"]
    options = [option for each in own for option in _options_of(each)]
    if len(options) > _C.MAX_OWN_OPTIONS:
        raise ValueError(f"a rule may have {_C.MAX_OWN_OPTIONS} numbers as hyperparameters")

    inputs: dict[str, Any] = {"step": source.STEP} if len(own) < len(keywords) else {}
    for position, (key, item, _) in enumerate(options):
        node = source.option(position)
        inputs[key] = node if item < 0 else (*inputs.get(key, ()), node)
    usual = {each.name: None if each.default is each.empty else each.default for each in own}
    buffers = [
        programs.Buffer(name, _LEVELS[each.shape], not each.nonnegative, bool(each.exact))
        for name, each in states.items()
    ]
    by_ndim, refusals = programs.programs_of(function, buffers, inputs, usual)

    name = getattr(function, "__name__", "Rule")
    members = {
        "__module__": function.__module__,
        "__qualname__": getattr(function, "__qualname__", name),
        "__doc__": function.__doc__,
        "__init__": _constructor(own),
    }
    described = [(each.name, each.is_signed, each.level.space, each.is_exact) for each in buffers]
    spec = _TracedSpec(
        _C.traced_schema(options, described, by_ndim),
        tuple(usual),
        uses_count="step" in inputs,
        lookalikes=(),  # the function may restate any optimizer
        marks={NAME_KEY: name},
        states=states,
        refusals=refusals,
    )
    return type(name, (RuleOptimizer,), members, spec=spec)


def _check_tensor_arguments(arguments: list[Parameter], states: dict[str, State]) -> None:
    names = [argument.name for argument in arguments]
    kinds = {argument.kind for argument in arguments}
    is_plain = kinds <= {Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD}
    in_order = all(names.index(name) == 2 + at for at, name in enumerate(states) if name in names)
    if not (is_plain and in_order and len(names) == 2 + len(states)):
        expected = ", ".join(["param", "grad", *states])
        raise TypeError(
            f"the rule must take ({expected}, *, its hyperparameters), not ({', '.join(names)})"
        )


def _options_of(parameter: Parameter) -> list[tuple[str, int, int]]:
    """(key, position, length) for each number of a tuple, or (key, -1, 0) for one number."""
    name, default = parameter.name, parameter.default
    if name in _RESERVED:
        raise ValueError(f"every optimizer has `{name}` already; rename that hyperparameter")
    items = default if isinstance(default, tuple | list) else None
    if default is not parameter.empty and not all(
        isinstance(value, numbers.Real) for value in items or [default]
    ):
        raise TypeError(f"the default of `{name}` must be a number or a tuple of them: {default!r}")
    return [(name, item, len(items)) for item in range(len(items))] if items else [(name, -1, 0)]


def _constructor(own: list[Parameter]) -> Callable[..., None]:
    is_required = [each.default is each.empty for each in own]
    if is_required == sorted(is_required, reverse=True):
        own = [each.replace(kind=each.POSITIONAL_OR_KEYWORD) for each in own]
    first = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
    names = [each.name for each in own]
    signature = inspect.Signature([*first, *own, *(p for p in KEYWORDS if p.name not in names)])

    def __init__(self: RuleOptimizer, *args: Any, **kwargs: Any) -> None:
        given = signatures.bind(signature, self, *args, **kwargs).arguments
        values = {name: given.pop(name) for name in names}
        values = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        FusedOptimizer.__init__(given.pop("self"), given.pop("params"), given, **values)

    vars(__init__)["__signature__"] = signature
    return __init__
