"""The parts of a trace that span parameters: totals, and the state that lives in the groups.

A *total* is what sum_over_parameters returns. The kernels read a state of the groups as they read a
hyperparameter, and Python advances that state after the step.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .evaluate import evaluate
from .nodes import Level, Node, Value, merged, reached, substituted, total_input
from .operations import OPERATIONS
from .schedule import Pass
from .symbol import Unsupported


class Sharing(NamedTuple):
    # The new value of each state, in terms of the group's options and of total_input.
    updates: Mapping[str, Value]
    # By the name of its node, the key of each option that is read, and its place in any tuple.
    options: Mapping[str, tuple[str, int | None]]
    # For each total, its slot among the sums over whole tensors.
    slots: Sequence[int]
    # For each of those slots, the number of the exchange that adds it up.
    exchanges: Sequence[int]

    def keys_read_by(self, names: Sequence[str]) -> set[str]:
        read = reached(self.updates[name] for name in names)
        return {self.options[node.name][0] for node in read if node.name in self.options}

    def advanced(
        self, names: Sequence[str], group: Mapping[str, Any], totals: Sequence[Tensor]
    ) -> list[Tensor]:
        """The new values of those states. `totals` is in the order of the slots."""
        inputs: dict[str, Any] = {
            total_input(at).name: totals[slot] for at, slot in enumerate(self.slots)
        }
        for name, (key, item) in self.options.items():
            value = group[key] if item is None else group[key][item]
            inputs[name] = math.nan if value is None else value
        new = evaluate([self.updates[name] for name in names], inputs, torch.float64, ())
        return [each.reshape(()) for each in new]


def with_totals(traced: Sequence[Value], results: int) -> tuple[list[Value], list[Node]]:
    """Puts a reduction in the place of each total_input. The terms follow the results."""
    values = list(traced)
    for at in range(len(traced) - results):
        term = OPERATIONS["full_like"](total_input(at), values[results + at])  # even a constant
        total = Node("add", (term,), Level.TENSOR, is_tensor=True, fold=_C.Fold.ADD)
        values[results + at] = total_input(at)
        values = merged(substituted(values, {total_input(at): total}))
    return values[:results], [each for each in values[results:] if isinstance(each, Node)]


def sharing_of(
    updates: Mapping[str, Value],
    options: Mapping[str, Any],
    totals: Sequence[Node],
    passes: Sequence[Pass],
) -> Sharing:
    """Raises if a state depends on anything that belongs to one parameter."""
    places = {
        node.name: (key, item if isinstance(given, tuple) else None)
        for key, given in options.items()
        for item, node in enumerate(given if isinstance(given, tuple) else [given])
        if key != "step"
    }
    allowed = {*places, *(total_input(at).name for at in range(len(totals)))}
    for name, new in updates.items():
        if any(not (node.arguments or node.name in allowed) for node in reached([new])):
            raise Unsupported(
                f"the state {name!r} is not one parameter's, so it may depend only on "
                "hyperparameters, on other such state and on sum_over_parameters. To count the "
                "steps, give it a further state"
            )
    read = {
        node.name: places[node.name] for node in reached(updates.values()) if node.name in places
    }
    turns = {node: each.turn for each in passes for node in each.reductions if node.is_total}
    return Sharing(updates, read, [list(turns).index(each) for each in totals], [*turns.values()])


def check_alike(first: Sharing, other: Sharing) -> None:
    """Of two programs of one rule."""
    both = merged([*first.updates.values(), *other.updates.values()])
    count = len(first.updates)
    if both[:count] != both[count:] or first[2:] != other[2:]:
        raise Unsupported(
            "whatever a parameter's number of dimensions is, a rule must compute its shared state "
            "in one way, and call sum_over_parameters as often and after as many passes"
        )
