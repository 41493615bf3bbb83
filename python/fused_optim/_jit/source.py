"""Writing a traced rule as the structs that csrc/rules/sweeps.h describes.

Nothing of the user's gets in but positions, and the bits of constants.
"""

import collections
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .. import _C
from .nodes import LENGTHS, Level, Node, Value, operand_of
from .schedule import Sweep, role_of

STEP = Node("static_cast<double>(step)")

_RULE = """\
#include "rules/functions.h"
#include "rules/sweeps.h"
#include "passes/prepare.h"
#include "passes/variants.h"

namespace fo {{

struct Traced {{
  static constexpr int kStates = {states};
  static FO_INLINE constexpr bool is_signed(int k) {{ return {signed_bits} >> k & 1; }}
  static FO_INLINE constexpr bool is_exact(int k) {{ return {exact_bits} >> k & 1; }}

  template <class Real>
  using Scalars = Pack<Real, {scalars}>;

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {{
    Scalars<Real> s{{}};
    {derive}
    return s;
  }}
}};

static_assert(sizeof(TensorScalars<Traced, double>) <= {scalars_bytes});
{sweeps}
}}  // namespace fo
"""

_SWEEP = """
struct Sweep{index} {{
  static constexpr Space kSpace = Space{{{space}}};
  static constexpr u16 kReads = {reads}, kWrites = {writes};
  static constexpr bool kOnGrid = {is_on_grid};
  FO_SLOTS(kInputs, input, {inputs})
  FO_SLOTS(kOutputs, output, {outputs})

  template <class V, class Real>
  static FO_INLINE void apply(const Traced::Scalars<Real>& s, V& p, V g, V* state, const V* in,
                              V* out) {{
    {apply}
  }}
}};
"""


class Source(NamedTuple):
    rule: str
    sweeps: int

    def for_variant(self, variant: int, entry_points: str) -> str:
        exports = (f"FO_EXPORT_SWEEP(fo_sweep{at}, fo::Sweep{at})\n" for at in range(self.sweeps))
        return (
            f"{self.rule}\n"
            "namespace fo {\n"
            f"using TracedVariant = decltype(variant_at<{variant}>(StepVariants{{}}));\n"
            "}\n"
            f'#include "{entry_points}"\n{"".join(exports)}'
        )


class Stage(NamedTuple):
    """What the engine needs to know of a sweep."""

    turn: int
    space: _C.Space
    is_on_grid: bool
    reads: int
    writes: int
    outputs: list[_C.Slot]


class Written(NamedTuple):
    source: Source
    stages: list[Stage]
    scalars_bytes: int


def option(position: int) -> Node:
    return Node(f"option[kFirstOwnOption + {position}]")


def write(
    sweeps: Sequence[Sweep], states: Sequence[Node], signed: Sequence[bool], exact: Sequence[bool]
) -> Written:
    scalars, slots = _Scalars(), _Slots(sweeps, states)
    stages = [slots.stage_of(sweep) for sweep in sweeps]
    texts = [
        _write_sweep(index, sweep, stages[index], scalars, slots)
        for index, sweep in enumerate(sweeps)
    ]
    derive = [f"const double {name} = {text};" for text, name in scalars.expressions.names.items()]
    derive += [f"s[{index}] = {name};" for name, index in scalars.positions.items()]
    count = max(len(scalars.positions), 1)
    # They are doubles at most, follow two others, and end on 16 bytes.
    scalars_bytes = _C.SCALARS_HEAD_BYTES + 16 * ((count + 3) // 2)
    rule = _RULE.format(
        states=len(states),
        signed_bits=_bits(signed),
        exact_bits=_bits(exact),
        scalars=count,
        derive="\n    ".join(derive),
        scalars_bytes=scalars_bytes,
        sweeps="".join(texts),
    )
    return Written(Source(rule, len(sweeps)), stages, scalars_bytes)


class _Slots:
    """Numbers the sums and the kept values of each space."""

    def __init__(self, sweeps: Sequence[Sweep], states: Sequence[Node]) -> None:
        self._states = states
        self._of: dict[tuple[_C.SlotKind, Node], _C.Slot] = {}
        counts = collections.Counter[tuple[_C.SlotKind, Level]]()
        for sweep in sweeps:
            for kind, nodes in (_C.SlotKind.SUM, sweep.reductions), (_C.SlotKind.KEPT, sweep.kept):
                for node in nodes:
                    self._of[kind, node] = _slot(kind, node, counts[kind, node.level])
                    counts[kind, node.level] += 1

    def input_for(self, node: Node, sweep: Sweep) -> _C.Slot:
        if sweep.level == Level.ELEMENTS:
            return self._of[_C.SlotKind.KEPT, node]
        if node in LENGTHS:
            return _slot(_C.SlotKind.LENGTH, node, LENGTHS.index(node))
        return self._stored(node) if node.fold is None else self._of[_C.SlotKind.SUM, node]

    def stage_of(self, sweep: Sweep) -> Stage:
        """The outputs are in the order of reductions, kept values and states."""
        outputs = [self._of[_C.SlotKind.SUM, node] for node in sweep.reductions]
        outputs += [self._of[_C.SlotKind.KEPT, node] for node in sweep.kept]
        reads = writes = 0
        if sweep.level == Level.ELEMENTS:
            reads, writes = self._roles(sweep.arrays_read()), self._roles(sweep.stored)
        else:
            outputs += map(self._stored, sweep.stored)
        return Stage(sweep.turn, sweep.level.space, sweep.is_on_grid, reads, writes, outputs)

    def _stored(self, state: Node) -> _C.Slot:
        return _slot(_C.SlotKind.STORED, state, self._states.index(state))

    def _roles(self, inputs: Iterable[Node]) -> int:
        return sum(role_of(node, self._states) for node in inputs)


def _slot(kind: _C.SlotKind, node: Node, index: int) -> _C.Slot:
    return _C.Slot(kind, node.level.space, index, _C.Fold.ADD if node.fold is None else node.fold)


class _Expressions:
    """Gives each distinct expression a name. `given` spells a value that is not to be computed."""

    def __init__(self, prefix: str, given: Callable[[Value], str | None]) -> None:
        self.names: dict[str, str] = {}
        self._prefix, self._given = prefix, given
        self._of_nodes: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        if isinstance(value, Node) and value in self._of_nodes:
            return self._of_nodes[value]
        if (text := self._given(value)) is None:
            assert isinstance(value, Node)
            text = f"fn::{value.name}({', '.join(map(self.name, value.arguments))})"
        name = self.names.setdefault(text, f"{self._prefix}{len(self.names)}")
        self._of_nodes[value] = name
        return name


class _Scalars:
    """What derive() computes once for each tensor."""

    def __init__(self) -> None:
        self.expressions = _Expressions("u", self._input)
        self.positions: dict[str, int] = {}

    def item_for(self, node: Node) -> str:
        return f"s[{self.positions.setdefault(self.expressions.name(node), len(self.positions))}]"

    @staticmethod
    def _input(value: Value) -> str | None:
        if not isinstance(value, Node):
            return _constant(value)
        return None if value.arguments else value.name


def _write_sweep(index: int, sweep: Sweep, stage: Stage, scalars: _Scalars, slots: _Slots) -> str:
    inputs: list[_C.Slot] = []

    def given(value: Value) -> str | None:
        if not isinstance(value, Node):
            return f"splat<V>(static_cast<Real>({_constant(value)}))"
        if not sweep.is_given(value):
            # A side sweep computes in double, but what it leaves must fit the parameter's type.
            return "splat<V>(fn::largest(Real{}))" if value.name == "largest" else None
        if value.level == Level.OPTIONS:
            return f"splat<V>({scalars.item_for(value)})"
        if value.level == Level.ELEMENTS:
            return sweep.reloaded.get(value, value).name
        inputs.append(slots.input_for(value, sweep))
        return f"in[{len(inputs) - 1}]"

    results: list[Value] = [*map(operand_of, sweep.reductions), *sweep.kept, *sweep.stored.values()]
    targets = [f"out[{at}]" for at in range(len(stage.outputs))]
    targets += [node.name for node in sweep.stored if node.level == Level.ELEMENTS]
    expressions = _Expressions("v", given)
    stores = [f"{to} = {expressions.name(v)};" for to, v in zip(targets, results, strict=True)]
    lines = [f"const V {name} = {text};" for text, name in expressions.names.items()]
    return _SWEEP.format(
        index=index,
        space=int(stage.space),
        reads=stage.reads,
        writes=stage.writes,
        is_on_grid=int(stage.is_on_grid),
        inputs=", ".join(map(_spell, inputs)),
        outputs=", ".join(map(_spell, stage.outputs)),
        apply="\n    ".join(lines + stores),
    )


def _spell(slot: _C.Slot) -> str:
    kind, space, fold = int(slot.kind), int(slot.space), int(slot.fold)
    return f"Slot{{Slot::Kind{{{kind}}}, Space{{{space}}}, {slot.index}, Fold{{{fold}}}}}"


def _bits(flags: Sequence[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def _constant(value: float) -> str:
    return f"bit_cast<double>(0x{struct.pack('>d', value).hex()}ull)"
