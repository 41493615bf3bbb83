"""Optimizers made from a Python function."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from .. import _C
from .._jit import programs, source, symbol
from .._jit.nodes import Node
from .._options import signatures
from .._options.argument_docs import arguments_as_in
from .._options.common import KEYWORDS, Params
from .._options.groups import Group, may_get_gradient
from .._options.rule_spec import NAME_KEY, Initial, RuleSpec, copy_of_number
from .._options.settings import RankGroup
from .._tensors import layouts, shards
from .adam import FusedAdam
from .base import FusedOptimizer
from .matrix_spec import FIX, MatrixSpec, rounds_in
from .muon import FusedMuon
from .rule_states import (
    LEVELS,
    RESERVED,
    State,
    check_moments,
    check_shared,
    read_states,
    shared_state,
)


@dataclasses.dataclass(frozen=True)
class TracedSpec(RuleSpec):
    states: Mapping[str, State] = dataclasses.field(default_factory=dict)
    # By a parameter's number of dimensions, why the rule cannot take it.
    refusals: Mapping[int, str] = dataclasses.field(default_factory=dict)

    @property
    def has_same_bits_everywhere(self) -> bool:
        return False

    def initial_values(self, group: Group, defaults: Group) -> Mapping[str, Initial]:
        return {
            name: float(s.init) for name, s in self.states.items() if not isinstance(s.init, str)
        }

    def check_param(self, param: Tensor, group: Group, defaults: Group, what: str) -> None:
        super().check_param(param, group, defaults, what)
        reason = self.refusals.get(min(param.ndim, programs.MOST_DIMENSIONS + 1))
        if reason and may_get_gradient(param):
            raise ValueError(f"{what} has shape {tuple(param.shape)}, and {reason}")
        local = shards.local_part(param)
        if (
            self.schema.flattens(local.ndim)
            and local.numel()
            and len(local) > 1
            and layouts.dense_strides(local)[0] * len(local) != local.numel()
        ):
            raise ValueError(
                f"{what} has its first dimension inside another in memory, so the rule cannot "
                "reduce all the others. Make it contiguous or channels_last"
            )


class _TracedMatrixSpec(MatrixSpec, TracedSpec):
    def initial_values(self, group: Group, defaults: Group) -> Mapping[str, Initial]:
        return {} if self.falls_back(group) else super().initial_values(group, defaults)


_REPLICA_GROUP = Parameter(
    "replica_group", Parameter.KEYWORD_ONLY, default=None, annotation=RankGroup
)
# FusedMuon's options that a rule does not follow, unless it has hyperparameters by their names.
_MUONS_OPTIONS = dict.fromkeys(("beta2", "adjust_lr_fn", "ns_steps", "ns_coefficients", "momentum"))


class RuleOptimizer(FusedOptimizer):
    if TYPE_CHECKING:

        def __init__(self, params: Params, *args: Any, **kwargs: Any) -> None: ...


def rule(
    state: Iterable[str] | Mapping[str, State] = (), *, adam_moments: bool | str = False
) -> Callable[[Callable[..., Any]], type[RuleOptimizer]]:
    """Turns a function of one parameter into an optimizer class, compiled on its first step.

    The function takes the parameter, its gradient and each state in order, and returns the new
    parameter and each new state. Its keyword-only arguments are the hyperparameters, except for
    `step`, which counts from 1. The class takes them, and the options that all optimizers share.

    It may use element-wise operations, and reductions over a whole tensor or along one of its last
    two dimensions, or along all but the first. A rule that calls `orthogonalize` takes FusedMuon's
    groups and its `replica_group`.

    Args:
        state: the names of the arrays that each parameter keeps, or a mapping from them to State.
        adam_moments: promises that the first two states are means of some value and of its square,
            which decay by the hyperparameter `betas`. Give "corrected" if both are corrected for
            bias. With 4-bit state, the first is then kept within what the second allows.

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
    return functools.partial(_make_class, states=read_states(state), adam_moments=adam_moments)


def sum_over_parameters(x: Tensor, *, in_group: bool = False) -> Tensor:
    """In a rule, the sum of `x` over all of the optimizer's parameters that have a gradient.

    The sum spans devices, shards and the ranks of `norm_group`. Called eagerly, it returns `x`.

    Args:
        x: one number, such as a reduction of a whole tensor.
        in_group: add up only the parameters of the same group.

    >>> import torch
    >>> @rule()
    ... def Normalized(param, grad, *, lr=1.0):
    ...     return param - lr * grad / sum_over_parameters(grad.square().sum()).sqrt()
    >>> first, second = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    >>> first.grad, second.grad = torch.tensor([3.0]), torch.tensor([4.0])
    >>> Normalized([first, second]).step()
    >>> first.detach(), second.detach()
    (tensor([-0.6000]), tensor([-0.8000]))
    """
    return x if symbol.terms.get(None) is None else cast(Tensor, symbol.total_of(x, in_group))


def like_adam(cls: type[RuleOptimizer]) -> type[RuleOptimizer]:
    """For a rule whose `betas`, `eps` and `weight_decay` have Adam's ranges, and its keywords."""
    cls._spec.schema.take_ranges_of(_C.ADAM)
    return arguments_as_in(FusedAdam)(cls)


def like_muon(gain: str | None = None) -> Callable[[type[RuleOptimizer]], type[RuleOptimizer]]:
    """For a rule whose hyperparameters have the ranges of FusedMuon's, and its keywords.

    `gain` is the `adjust_lr_fn` that its update amounts to, which sets the AdamW groups' rate.
    """

    def decorate(cls: type[RuleOptimizer]) -> type[RuleOptimizer]:
        cls._spec.schema.take_ranges_of(_C.MUON)
        cls._spec = dataclasses.replace(cls._spec, fixed={**cls._spec.fixed, "adjust_lr_fn": gain})
        return arguments_as_in(FusedMuon)(cls)

    return decorate


def _make_class(
    function: Callable[..., Any], states: dict[str, State], adam_moments: bool | str
) -> type[RuleOptimizer]:
    parameters = list(inspect.signature(function).parameters.values())
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    _check_tensor_arguments(
        [each for each in parameters if each.kind is not each.KEYWORD_ONLY], states
    )
    own = [each for each in keywords if each.name != "step"]
    usual = {each.name: each.default for each in own}
    shared = {name: each for name, each in states.items() if not LEVELS[each.shape]}
    check_shared(shared, usual)
    if adam_moments:
        check_moments(adam_moments, states, usual)
    # Such a default can be only for `orthogonalize`. Until that is known, it is taken as a number.
    schedules = [key for key, value in usual.items() if isinstance(value, str) or rounds_in(value)]
    numeric = [each.replace(default=0.5) if each.name in schedules else each for each in own]
    options = [option for each in numeric for option in _options_of(each)]
    options += [(name, -1, 0, False) for name in shared]
    nodes = [Node(f"option {at}", is_tensor=key in shared) for at, (key, *_) in enumerate(options)]
    inputs: dict[str, Any] = {"step": source.STEP} if len(own) < len(keywords) else {}
    for node, (key, item, *_) in zip(nodes, options, strict=True):
        inputs[key] = node if item < 0 else (*inputs.get(key, ()), node)
    buffers = [
        programs.Buffer(
            name, LEVELS[each.shape], not each.nonnegative, each.encoding, each.init == "param"
        )
        for name, each in states.items()
    ]
    by_ndim, refusals, sharing, places, stored, iteration = programs.programs_of(
        function, buffers, inputs, usual | dict.fromkeys(schedules, 0.5), adam_moments
    )
    constants, keys = iteration or ({}, {})
    if len(places) > _C.MAX_OWN_OPTIONS:
        taken = _C.ITERATION_OPTIONS if iteration else 0
        raise ValueError(
            f"a rule's update may read {_C.MAX_OWN_OPTIONS - taken} numbers of the hyperparameters "
            f"and the shared state, not {len(places) - taken}"
        )
    placed = [(*option, places.get(node, -1)) for option, node in zip(options, nodes, strict=True)]
    # The iteration checks its own arguments, unless the kernels read them too.
    only_its_own = {*keys.values()} - {key for key, *_, place in placed if place >= 0}
    placed = [each for each in placed if each[0] not in only_its_own]
    for each in own:
        if each.name not in only_its_own:
            _options_of(each)  # raises for any of the schedules

    name = getattr(function, "__name__", "Rule")
    members = {
        "__module__": function.__module__,
        "__qualname__": getattr(function, "__qualname__", name),
        "__doc__": function.__doc__,
        "__init__": _constructor(
            own, shared, [*KEYWORDS, _REPLICA_GROUP] if iteration else KEYWORDS
        ),
    }
    described = [
        (each.name, each.is_signed, each.level.space, each.encoding)
        for each in stored
        if each.level
    ]
    spec = (_TracedMatrixSpec if iteration else TracedSpec)(
        _C.traced_schema(placed, described, by_ndim, constants, keys),
        (*usual, *shared),
        fixed=_MUONS_OPTIONS | constants if iteration else {},
        own_settings=(_REPLICA_GROUP.name,) if iteration else (),
        uses_count="step" in inputs or any(each.starts_as_weights for each in buffers),
        lookalikes=(),  # the function may restate any optimizer
        marks={NAME_KEY: name},
        shared=shared_state(shared, sharing) if shared else None,
        totals=[(each.exchange, each.in_group) for each in sharing.totals],
        states=states,
        refusals={k: f"{v}, or {FIX}" for k, v in refusals.items()} if iteration else refusals,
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


def _options_of(parameter: Parameter) -> list[tuple[str, int, int, bool]]:
    """(key, place in a tuple or -1, that tuple's length, may be None) for each of its numbers."""
    name, default = parameter.name, parameter.default
    if name in RESERVED:
        raise ValueError(f"every optimizer has `{name}` already; rename that hyperparameter")
    items = default if isinstance(default, tuple | list) else None
    if default is None:
        return [(name, -1, 0, True)]
    if default is not parameter.empty and not all(
        isinstance(value, numbers.Real) for value in items or [default]
    ):
        raise TypeError(
            f"the default of `{name}` must be None, a number or a tuple of numbers: {default!r}"
        )
    return (
        [(name, item, len(items), False) for item in range(len(items))]
        if items
        else [(name, -1, 0, False)]
    )


def _constructor(
    own: list[Parameter], shared: Mapping[str, State], common: list[Parameter]
) -> Callable[..., None]:
    is_required = [each.default is each.empty for each in own]
    if is_required == sorted(is_required, reverse=True):
        own = [each.replace(kind=each.POSITIONAL_OR_KEYWORD) for each in own]
    first = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
    names = [each.name for each in own]
    signature = inspect.Signature([*first, *own, *(p for p in common if p.name not in names)])

    def __init__(self: RuleOptimizer, *args: Any, **kwargs: Any) -> None:
        given = signatures.bind(vars(__init__)["__signature__"], self, *args, **kwargs).arguments
        values = {name: given.pop(name) for name in names}
        values = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        for name, state in shared.items():
            start = values[state.init] if isinstance(state.init, str) else float(state.init)
            values[name] = copy_of_number(start)
        FusedOptimizer.__init__(given.pop("self"), given.pop("params"), given, **values)

    vars(__init__)["__signature__"] = signature
    return __init__
