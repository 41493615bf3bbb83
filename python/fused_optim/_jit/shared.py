"""The parts of a trace that span parameters: totals, and the state that lives in the groups.

A *total* is what sum_over_parameters returns. The kernels read a state of the groups as they read a
hyperparameter, and a formula advances that state after the step.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _C
from .formula import formula_of
from .nodes import Level, Node, Value, merged, reached, substituted, total_input
from .operations import OPERATIONS, where
from .schedule import Pass
from .symbol import Unsupported

_SKIPPED = Node("skipped")


class Total(NamedTuple):
    in_group: bool
    exchange: int  # the number of the one that adds it up
    is_awaited: bool  # by a pass, and not only by the state in the groups


class Sharing(NamedTuple):
    # The new value of each state, in terms of the group's options and of total_input.
    updates: Mapping[str, Value]
    # The key of each option, and its place in any tuple.
    options: Mapping[Node, tuple[str, int | None]]
    # For each total_input, its slot among the sums over whole tensors.
    slots: Mapping[Node, int]
    totals: Sequence[Total]  # by their slots

    def keys_read_by(self, names: Sequence[str]) -> set[str]:
        read = reached(self.updates[name] for name in names)
        return {self.options[node][0] for node in read if node in self.options}

    def reads_a_groups_total(self, name: str) -> bool:
        read = reached([self.updates[name]])
        return any(self.totals[self.slots[node]].in_group for node in read if node in self.slots)

    def advancing(self, names: Sequence[str]) -> Callable[..., None]:
        """A function that writes the new values of those states into float64 tensors."""
        old = {key: node for node, (key, _) in self.options.items()}
        formula = formula_of([where(_SKIPPED, old[name], self.updates[name]) for name in names])

        def advance(
            group: Mapping[str, Any], totals: Sequence[Tensor], skipped: Any, results: list[Tensor]
        ) -> None:
            def value_of(node: Node) -> Any:
                if node not in self.options:
                    return skipped if node is _SKIPPED else totals[self.slots[node]]
                key, item = self.options[node]
                value = group[key] if item is None else group[key][item]
                return math.nan if value is None else value

            inputs = [*map(value_of, formula.inputs), *formula.constants]
            formula.calls.evaluate(results[0].get_device(), inputs, results)

        return advance


def with_totals(traced: Sequence[Value], results: int) -> tuple[list[Value], dict[Node, Node]]:
    """Puts a reduction in the place of each total_input. In `traced`, the terms follow the results.

    Returns the results, and the reduction for each total_input.
    """
    values, inputs, used = list(traced), [], set(reached(traced))
    for at in range(len(traced) - results):
        of_all, of_group = total_input(at, False), total_input(at, True)
        for given in [each for each in (of_all, of_group) if each in used] or [of_all]:
            term = OPERATIONS["full_like"](given, values[results + at])  # even a constant
            name = "add_in_group" if given is of_group else "add"
            total = Node(name, (term,), Level.TENSOR, is_tensor=True, fold=_C.Fold.ADD)
            values = merged(substituted([*values, given], {given: total}))
            inputs.append(given)
    totals = [each for each in values[len(traced) :] if isinstance(each, Node)]
    return values[:results], dict(zip(inputs, totals, strict=True))


def sharing_of(
    updates: Mapping[str, Value],
    options: Mapping[str, Any],
    totals: Mapping[Node, Node],
    passes: Sequence[Pass],
) -> Sharing:
    """Raises if a state depends on anything that belongs to one parameter."""
    places = {
        node: (key, item if isinstance(given, tuple) else None)
        for key, given in options.items()
        for item, node in enumerate(given if isinstance(given, tuple) else [given])
        if key != "step"
    }
    for name, new in updates.items():
        if any(not (node.arguments or node in places or node in totals) for node in reached([new])):
            raise Unsupported(
                f"the state {name!r} is not one parameter's, so it may depend only on "
                "hyperparameters, on other such state and on sum_over_parameters. To count the "
                "steps, give it a further state"
            )
    turns = {node: each.turn for each in passes for node in each.reductions}
    awaited = {node for each in passes for node in each.given()}
    distinct = list(dict.fromkeys(totals.values()))
    return Sharing(
        updates,
        places,
        {given: distinct.index(total) for given, total in totals.items()},
        [Total(each.name == "add_in_group", turns[each], each in awaited) for each in distinct],
    )


def of_all_programs(sharings: Sequence[Sharing]) -> Sharing:
    """The totals that no pass awaits are added up together, once all programs have their terms."""
    first, count = sharings[0], len(sharings[0].updates)
    for other in sharings:
        both = merged([*first.updates.values(), *other.updates.values()])
        if both[:count] != both[count:] or first.slots != other.slots:
            raise _unlike()
    totals, last = [], max((t.exchange for each in sharings for t in each.totals), default=0)
    for same in zip(*(each.totals for each in sharings), strict=True):
        awaited_in = {each.exchange for each in same if each.is_awaited}
        if awaited_in and awaited_in != {max(same).exchange}:
            raise _unlike()
        totals.append(Total(same[0].in_group, max(awaited_in, default=last), bool(awaited_in)))
    return first._replace(totals=totals)


def _unlike() -> Unsupported:
    return Unsupported(
        "whatever a parameter's number of dimensions is, a rule must compute its shared state "
        "in one way, and call sum_over_parameters as often and after as many passes"
    )
