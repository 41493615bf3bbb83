"""Splitting a traced rule into the sweeps that csrc/rules/sweeps.h describes.

Each sweep over the elements takes every reduction whose operand is known by then, so there are as
few as the longest chain of reductions allows. Later sweeps compute again what they need.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from .. import _C
from .nodes import GRAD, PARAM, Level, Node, Value, level_of, operand_of, reached

_SIDE_LEVELS = (Level.ROWS, Level.COLUMNS, Level.MATRICES, Level.TENSOR)  # from the finest


@dataclasses.dataclass
class Sweep:
    level: Level
    turn: int  # it sees the reductions of earlier turns
    reductions: list[Node] = dataclasses.field(default_factory=list)
    # Values of a side level that it leaves for a sweep over the elements.
    kept: list[Node] = dataclasses.field(default_factory=list)
    # By the input whose place they take, the new weights and states that it writes.
    stored: dict[Node, Value] = dataclasses.field(default_factory=dict)
    # Values that an earlier sweep has stored, each with the input that now holds it.
    reloaded: Mapping[Node, Node] = dataclasses.field(default_factory=dict)

    def is_given(self, node: Node) -> bool:
        """Whether the sweep loads the node or has it among its scalars."""
        if self.level == Level.ELEMENTS and node.level != Level.ELEMENTS:
            return True
        is_loaded = not node.arguments or node.fold is not None or node in self.reloaded
        return is_loaded or node.level == Level.OPTIONS

    def given(self) -> list[Node]:
        """What it loads, with its scalars."""
        wanted = [*map(operand_of, self.reductions), *self.kept, *self.stored.values()]
        return list(filter(self.is_given, reached(wanted, self.is_given)))

    def arrays_read(self) -> set[Node]:
        """The inputs, among those that have a number for each element."""
        nodes = {self.reloaded.get(node, node) for node in self.given()}
        return {node for node in nodes if node.level == Level.ELEMENTS} | ({PARAM} & {*self.stored})

    @property
    def is_on_grid(self) -> bool:
        if self.level != Level.ELEMENTS or _any_along_an_axis(self.reductions):
            return True
        levels = {node.level for node in self.given()}
        return not self.stored and not levels.isdisjoint(_SIDE_LEVELS[:-1])


def schedule(changes: Mapping[Node, Value]) -> list[Sweep]:
    """`changes` has the new value of the parameter, and of each state that changes."""
    of_elements = {old: new for old, new in changes.items() if old.level == Level.ELEMENTS}
    sweeps = _take_reductions(list(changes.values()), of_elements)
    sweeps = min(_ways_to_store(sweeps), key=_arrays_moved)
    sweeps = list(_with_kept_values(sweeps))
    for level in _SIDE_LEVELS:
        if of_level := {old: new for old, new in changes.items() if old.level == level}:
            _store_side_states(sweeps, level, of_level)
    return sweeps


def _any_along_an_axis(reductions: Sequence[Node]) -> bool:
    return any(node.level != Level.TENSOR for node in reductions)


def _needs(values: Sequence[Value]) -> set[Node]:
    """The reductions that the values use directly."""
    nodes = reached(values, lambda node: node.fold is not None)
    return {node for node in nodes if node.fold is not None}


def _take_reductions(results: list[Value], of_elements: dict[Node, Value]) -> list[Sweep]:
    waiting = {node: _needs(node.arguments) for node in reached(results) if node.fold is not None}
    done: set[Node] = set()
    sweeps: list[Sweep] = []
    has_moved = False
    for turn in itertools.count():
        if has_moved and not waiting:
            break
        ready = [node for node, needs in waiting.items() if needs <= done]
        by_level = {
            level: [node for node in ready if operand_of(node).level == level] for level in Level
        }
        # Side sweeps cost little, and may let the next sweep over the elements do more.
        new = [Sweep(level, turn, by_level[level]) for level in _SIDE_LEVELS if by_level[level]]
        if not new:
            # The old weights and state may be overwritten only by the last sweep that needs them.
            left = [node for node in waiting if operand_of(node).level == Level.ELEMENTS]
            has_moved = (
                left == ready
                and not _any_along_an_axis(ready)
                and _needs(list(of_elements.values())) <= done
            )
            new = [Sweep(Level.ELEMENTS, turn, ready, stored=of_elements if has_moved else {})]
        sweeps += new
        for node in (node for sweep in new for node in sweep.reductions):
            del waiting[node]
            done.add(node)
    return sweeps


def _ways_to_store(sweeps: list[Sweep]) -> Iterator[list[Sweep]]:
    """As they are, and then with some states stored by an earlier sweep and reloaded by later ones.

    That pays if it spares the later ones the gradient, as in LAMB.
    """
    yield sweeps
    *earlier, last = (sweep for sweep in sweeps if sweep.level == Level.ELEMENTS)
    for storing in (sweep for sweep in earlier if not _any_along_an_axis(sweep.reductions)):
        done = {node for sweep in sweeps if sweep.turn < storing.turn for node in sweep.reductions}
        known = [
            (old, new)
            for old, new in last.stored.items()
            if old is not PARAM and isinstance(new, Node) and new.arguments
            if level_of(new) == Level.ELEMENTS and _needs([new]) <= done
        ]
        for count in range(1, len(known) + 1):
            for chosen in map(dict, itertools.combinations(known, count)):
                if changed := _stored_early(sweeps, storing, chosen):
                    yield changed


def _stored_early(sweeps: list[Sweep], storing: Sweep, chosen: dict[Node, Node]) -> list[Sweep]:
    """Empty if a later sweep needs one of the old values."""
    changed = []
    for sweep in sweeps:
        if sweep is storing:
            sweep = dataclasses.replace(sweep, stored=dict(chosen))
        elif sweep.level == Level.ELEMENTS and sweep.turn > storing.turn:
            stored = {old: new for old, new in sweep.stored.items() if old not in chosen}
            reloaded = {new: old for old, new in chosen.items()}
            sweep = dataclasses.replace(sweep, stored=stored, reloaded=reloaded)
            if not chosen.keys().isdisjoint(sweep.given()):
                return []
        changed.append(sweep)
    return changed


def _arrays_moved(sweeps: list[Sweep]) -> tuple[int, int]:
    of_elements = [sweep for sweep in sweeps if sweep.level == Level.ELEMENTS]
    moved = sum(len(sweep.arrays_read()) + len(sweep.stored) for sweep in of_elements)
    return moved, sum(len(sweep.reloaded) for sweep in of_elements)


def _with_kept_values(sweeps: list[Sweep]) -> Iterator[Sweep]:
    """Puts before each sweep over the elements the side sweeps that make its inputs."""
    kept: set[Node] = set()
    for sweep in sweeps:
        for level in _SIDE_LEVELS if sweep.level == Level.ELEMENTS else ():
            if wanted := [n for n in sweep.given() if n.level == level and n not in kept]:
                kept.update(wanted)
                yield Sweep(level, sweep.turn, kept=wanted)
        yield sweep


def _store_side_states(sweeps: list[Sweep], level: Level, changes: dict[Node, Value]) -> None:
    """In the last sweep of their level if that is late enough, and otherwise in a new one."""
    needs = _needs(list(changes.values()))
    ready = max((s.turn + 1 for s in sweeps if not needs.isdisjoint(s.reductions)), default=0)
    for sweep in reversed(sweeps):
        if sweep.level == level and sweep.turn >= ready:
            sweep.stored = changes
            return
        if sweep.level != Level.ELEMENTS and not changes.keys().isdisjoint(sweep.given()):
            break
    sweeps.append(Sweep(level, max(ready, sweeps[-1].turn), stored=changes))


def role_of(node: Node, states: Sequence[Node]) -> int:
    """The bit of csrc/core/operands.h for the array that holds an input."""
    if node in states:
        return _C.buffer_role(states.index(node))
    return int(_C.Role.GRADIENT if node is GRAD else _C.Role.WEIGHTS)
