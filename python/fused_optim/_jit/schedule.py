"""Splitting a traced rule into the passes that csrc/rules/passes.h describes.

Each pass over the elements takes every reduction whose operand is known by then, so there are as
few as the longest chain of reductions allows. Later passes compute again what they need.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from .. import _C
from .nodes import (
    DIRECTION,
    GRAD,
    ORTHOGONAL,
    PARAM,
    Level,
    Node,
    Value,
    level_of,
    operand_of,
    reached,
)

_SIDE_LEVELS = (Level.ROWS, Level.COLUMNS, Level.MATRICES, Level.TENSOR)  # from the finest


@dataclasses.dataclass
class Pass:
    level: Level
    turn: int  # it sees the reductions of earlier turns
    reductions: list[Node] = dataclasses.field(default_factory=list)
    # Values of a side level that it leaves for a pass over the elements.
    kept: list[Node] = dataclasses.field(default_factory=list)
    # By the input whose place they take, the new weights and states that it writes.
    stored: dict[Node, Value] = dataclasses.field(default_factory=dict)
    # Values that an earlier pass has stored, each with the input that now holds it.
    reloaded: Mapping[Node, Node] = dataclasses.field(default_factory=dict)

    def is_given(self, node: Node) -> bool:
        """Whether the pass loads the node or has it among its scalars."""
        if self.level == Level.ELEMENTS and node.level != Level.ELEMENTS:
            return True
        is_loaded = not node.arguments or node.fold is not None or node in self.reloaded
        return is_loaded or node.level == Level.OPTIONS or node.name == ORTHOGONAL

    @property
    def direction(self) -> Node | None:
        """The reduction whose operand it writes for the iteration, if there is one."""
        return next((node for node in self.reductions if node.name == DIRECTION), None)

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
        if self.level != Level.ELEMENTS:
            return self.level != Level.TENSOR
        if _any_along_an_axis(self.reductions):
            return True
        levels = {node.level for node in self.given()}
        return not (self.stored or self.direction) and not levels.isdisjoint(_SIDE_LEVELS[:-1])


def schedule(changes: Mapping[Node, Value], totals: Sequence[Node] = ()) -> list[Pass]:
    """`changes` has the new value of the parameter, and of each state that changes."""
    of_elements = {old: new for old, new in changes.items() if old.level == Level.ELEMENTS}
    passes = _take_reductions(totals, list(changes.values()), of_elements)
    passes = min(_ways_to_store(passes), key=_arrays_moved)
    passes = list(_with_kept_values(passes))
    for level in _SIDE_LEVELS:
        if of_level := {old: new for old, new in changes.items() if old.level == level}:
            _store_side_states(passes, level, of_level)
    return passes


def _any_along_an_axis(reductions: Sequence[Node]) -> bool:
    return any(node.level != Level.TENSOR for node in reductions)


def _needs(values: Sequence[Value]) -> set[Node]:
    """The reductions that the values use directly."""
    nodes = reached(values, lambda node: node.fold is not None)
    return {node for node in nodes if node.fold is not None}


def _take_reductions(
    totals: Sequence[Node], results: list[Value], of_elements: dict[Node, Value]
) -> list[Pass]:
    nodes = reached([*totals, *results])
    waiting = {node: _needs(node.arguments) for node in nodes if node.fold is not None}
    # A sum that only the state in the groups needs can wait for the pass that reads every array.
    fine = [operand for operand in map(operand_of, waiting) if operand.level == Level.ELEMENTS]
    can_wait = {node for node in waiting if node.level == Level.TENSOR} - {*reached(results + fine)}
    done: set[Node] = set()
    passes: list[Pass] = []
    has_moved = False
    for turn in itertools.count():
        if has_moved and not waiting:
            break
        ready = [node for node, needs in waiting.items() if needs <= done]
        by_level = {
            level: [node for node in ready if operand_of(node).level == level] for level in Level
        }
        # Side passes cost little, and may let the next pass over the elements do more.
        new = [Pass(level, turn, by_level[level]) for level in _SIDE_LEVELS if by_level[level]]
        if not new:
            # The old weights and state may be overwritten only by the last pass that needs them.
            left = [node for node in waiting if operand_of(node).level == Level.ELEMENTS]
            has_moved = (
                left == ready
                and not _any_along_an_axis(ready)
                and _needs(list(of_elements.values())) <= done
            )
            ready = [node for node in ready if has_moved or node not in can_wait]
            if _any_along_an_axis(ready):  # such a pass cannot write
                ready = [node for node in ready if node.name != DIRECTION]
            new = [Pass(Level.ELEMENTS, turn, ready, stored=of_elements if has_moved else {})]
        passes += new
        for node in (node for current in new for node in current.reductions):
            del waiting[node]
            done.add(node)
    return passes


def _ways_to_store(passes: list[Pass]) -> Iterator[list[Pass]]:
    """As they are, and then with some states stored by an earlier pass and reloaded by later ones.

    That pays if it spares the later ones the gradient, as in LAMB.
    """
    yield passes
    *earlier, last = (current for current in passes if current.level == Level.ELEMENTS)
    for storing in (current for current in earlier if not _any_along_an_axis(current.reductions)):
        done = {
            node for current in passes if current.turn < storing.turn for node in current.reductions
        }
        known = [
            (old, new)
            for old, new in last.stored.items()
            if old is not PARAM and isinstance(new, Node) and new.arguments
            if level_of(new) == Level.ELEMENTS and _needs([new]) <= done
        ]
        for count in range(1, len(known) + 1):
            for chosen in map(dict, itertools.combinations(known, count)):
                if changed := _stored_early(passes, storing, chosen):
                    yield changed


def _stored_early(passes: list[Pass], storing: Pass, chosen: dict[Node, Node]) -> list[Pass]:
    """Empty if a later pass needs one of the old values."""
    changed = []
    for current in passes:
        if current is storing:
            current = dataclasses.replace(current, stored=dict(chosen))
        elif current.level == Level.ELEMENTS and current.turn > storing.turn:
            stored = {old: new for old, new in current.stored.items() if old not in chosen}
            reloaded = {new: old for old, new in chosen.items()}
            current = dataclasses.replace(current, stored=stored, reloaded=reloaded)
            if not chosen.keys().isdisjoint(current.given()):
                return []
        changed.append(current)
    return changed


def _arrays_moved(passes: list[Pass]) -> tuple[int, int]:
    of_elements = [current for current in passes if current.level == Level.ELEMENTS]
    moved = sum(len(current.arrays_read()) + len(current.stored) for current in of_elements)
    return moved, sum(len(current.reloaded) for current in of_elements)


def _with_kept_values(passes: list[Pass]) -> Iterator[Pass]:
    """Puts before each pass over the elements the side passes that make its inputs."""
    kept: set[Node] = set()
    for current in passes:
        for level in _SIDE_LEVELS if current.level == Level.ELEMENTS else ():
            if wanted := [n for n in current.given() if n.level == level and n not in kept]:
                kept.update(wanted)
                yield Pass(level, current.turn, kept=wanted)
        yield current


def _store_side_states(passes: list[Pass], level: Level, changes: dict[Node, Value]) -> None:
    """In the last pass of their level if that is late enough, and otherwise in a new one."""
    needs = _needs(list(changes.values()))
    ready = max((s.turn + 1 for s in passes if not needs.isdisjoint(s.reductions)), default=0)
    for current in reversed(passes):
        if current.level == level and current.turn >= ready:
            current.stored = changes
            return
        if current.level != Level.ELEMENTS and not changes.keys().isdisjoint(current.given()):
            break
    passes.append(Pass(level, max(ready, passes[-1].turn), stored=changes))


def role_of(node: Node, states: Sequence[Node]) -> int:
    """The bit of csrc/core/operands.h for the array that holds an input."""
    if node in states:
        return _C.buffer_role(states.index(node))
    if node.name == ORTHOGONAL:
        return int(_C.Role.ORTHOGONAL_DIRECTION)
    return int(_C.Role.GRADIENT if node is GRAD else _C.Role.WEIGHTS)
