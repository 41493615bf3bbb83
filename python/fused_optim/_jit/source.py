"""Writing a traced rule as the structs that csrc/rules/passes.h describes.

Nothing of the user's gets in but positions, and the bits of constants.
"""

import collections
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .. import _C
from .nodes import LENGTHS, ORTHOGONAL, PARAM, Level, Node, Value, operand_of
from .schedule import Pass, role_of

STEP = Node("static_cast<double>(step)")

_RULE = """\
#include "rules/functions.h"
#include "rules/iteration.h"
#include "passes/prepare.h"

namespace fo {{

struct Traced {{
  static constexpr int kStates = {states};
  static FO_INLINE constexpr bool is_signed(int k) {{ return {signed_bits} >> k & 1; }}
  static FO_INLINE constexpr Encoding encoding_of(int k, Encoding wanted) {{
    return {plain_bits} >> k & 1 ? Encoding::kPlain
           : {bfloat16_bits} >> k & 1 ? Encoding::kBFloat16 : wanted;
  }}

  template <class Real>
  struct Scalars : {bases}Pack<Real, {scalars}> {{}};

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {{
    Scalars<Real> s{{}};
    {derive}
    return s;
  }}
}};

static_assert(sizeof(TensorScalars<Traced, double>) <= {scalars_bytes});
{passes}
}}  // namespace fo
"""

_PASS = """
struct Pass{index}
    : Over<Traced, Space{{{space}}}, {is_on_grid}, {reads}, {writes}, StepVariants> {{
  FO_SLOTS(kInputs, input, {inputs})
  FO_SLOTS(kOutputs, output, {outputs})

  FO_APPLY({arguments}) {{
    {apply}
  }}
}};
"""
_LIMIT = """
template <class Real, class V>
FO_INLINE void limit_moments(const Traced::Scalars<Real>& s, V& m, V v) {{
  limit_first_moment({most_ratio}, m, v);
}}
"""
_ITERATION = """
struct Pass{} : iteration::FindDivisor<Traced, {}> {{}};
struct Pass{} : iteration::Normalize<Traced> {{}};
"""
_DIRECTION = "state[Traced::kStates]"
_ARGUMENTS = "const Traced::Scalars<Real>& s, V& p, V g, V* state, const V* in, V* out"
_ARGUMENTS_FOR_A_TENSOR = "Traced::Scalars<Real>& s, const V* in, V* out"


class Source(NamedTuple):
    rule: str
    passes: int
    mover: int  # the pass that moves the weights
    takes_statistics: bool = False  # then only that pass is compiled

    @property
    def exported(self) -> Sequence[int]:
        return [self.mover] if self.takes_statistics else range(self.passes)

    def for_variant(self, variant: int, entry_points: str) -> str:
        exports = (
            f"FO_EXPORT_PASS(fo_pass{at}, fo::Pass{index}, {int(self.takes_statistics)})\n"
            for at, index in enumerate(self.exported)
        )
        return (
            f"{self.rule}\n"
            "namespace fo {\n"
            f"using TracedVariant = decltype(variant_at<{variant}>(StepVariants{{}}));\n"
            "}\n"
            f'#include "{entry_points}"\n{"".join(exports)}'
        )


class Stage(NamedTuple):
    """What the engine needs to know of a pass."""

    space: _C.Space
    is_on_grid: bool
    reads: int
    writes: int
    inputs: list[_C.Slot]  # writing the pass finds them
    outputs: list[_C.Slot]
    is_owners: bool = False


class Written(NamedTuple):
    source: Source
    steps: list[Stage | _C.Exchange]
    scalars_bytes: int


def write(
    passes: Sequence[Pass],
    totals: Sequence[Node],
    states: Sequence[Node],
    signed: Sequence[bool],
    encodings: Sequence[_C.Encoding | None],
    options: dict[Node, int],
    most_ratio: Node | None,
) -> Written:
    """`options` has the place of each option that the kernels read, and gains any new one.

    `most_ratio` is that of csrc/rules/limit.h, if the first two states are Adam's moments.
    """
    scalars, slots = _Scalars(options), _Slots(passes, totals, states)
    limit = _LIMIT.format(most_ratio=scalars.item_for(most_ratio)) if most_ratio else ""
    steps: list[Stage | _C.Exchange] = []
    texts: list[str] = []
    turn, mover, iterates = 0, 0, False
    for current in passes:
        steps += [_C.Exchange.SUMS] * (current.turn - turn)
        steps.append(stage := slots.stage_of(current))
        turn, mover = current.turn, len(texts) if PARAM in current.stored else mover
        texts.append(_write_pass(len(texts), current, stage, scalars, slots))
        if current.direction:
            squares = stage.outputs[current.reductions.index(current.direction)]
            steps += [_C.Exchange.SUMS] * (len(current.reductions) > 1) + _iteration(squares)
            texts += [_ITERATION.format(len(texts), squares.index, len(texts) + 1), ""]
            turn, iterates = turn + 1, True
    derive = [f"const double {name} = {text};" for text, name in scalars.expressions.names.items()]
    derive += [f"s[{index}] = {name};" for name, index in scalars.derived()]
    derive += ["Iteration::derive<Real>(s, option);"] * iterates
    count = max(len(scalars.positions), 1)
    # They are doubles at most, have three others beside them, and end on 16 bytes.
    scalars_bytes = _C.SCALARS_HEAD_BYTES + 16 * ((count + 4) // 2) + iterates * _C.ITERATION_BYTES
    rule = _RULE.format(
        states=len(states),
        signed_bits=_bits(signed),
        plain_bits=_bits([each == _C.Encoding.PLAIN for each in encodings]),
        bfloat16_bits=_bits([each == _C.Encoding.BFLOAT16 for each in encodings]),
        bases="Iteration::Scalars<Real>, " * iterates,
        scalars=count,
        derive="\n    ".join(derive),
        scalars_bytes=scalars_bytes,
        passes=limit + "".join(texts),
    )
    return Written(Source(rule, len(texts), mover), steps, scalars_bytes)


def _iteration(squares: _C.Slot) -> list[Stage | _C.Exchange]:
    """As iteration::Orthogonalize in csrc/rules/iteration.h has them."""
    reads, writes = int(_C.Role.DIRECTION), int(_C.Role.UNIT_DIRECTION)
    return [
        Stage(_C.Space.TENSOR, False, 0, 0, [squares], [], is_owners=True),
        Stage(_C.Space.ELEMENTS, False, reads, writes, [], [], is_owners=True),
        _C.Exchange.MATRICES,
    ]


class _Slots:
    """Numbers the sums and the kept values of each space. The totals come first, in their order."""

    def __init__(
        self, passes: Sequence[Pass], totals: Sequence[Node], states: Sequence[Node]
    ) -> None:
        self._states = states
        self._of: dict[tuple[_C.SlotKind, Node], _C.Slot] = {}
        counts = collections.Counter[tuple[_C.SlotKind, Level]]()
        sums = [node for current in passes for node in current.reductions]
        for kind, nodes in (
            (_C.SlotKind.SUM, dict.fromkeys([*totals, *sums])),
            (_C.SlotKind.KEPT, [node for current in passes for node in current.kept]),
        ):
            for node in nodes:
                self._of[kind, node] = _slot(kind, node, counts[kind, node.level])
                counts[kind, node.level] += 1

    def input_for(self, node: Node, current: Pass) -> _C.Slot:
        if current.level == Level.ELEMENTS:
            return self._of[_C.SlotKind.KEPT, node]
        if node in LENGTHS:
            return _slot(_C.SlotKind.LENGTH, node, LENGTHS.index(node))
        return self._stored(node) if node.fold is None else self._of[_C.SlotKind.SUM, node]

    def stage_of(self, current: Pass) -> Stage:
        """The outputs are in the order of reductions, kept values and states."""
        outputs = [self._of[_C.SlotKind.SUM, node] for node in current.reductions]
        if current.level != Level.TENSOR:  # what is kept of a whole tensor joins its scalars
            outputs += [self._of[_C.SlotKind.KEPT, node] for node in current.kept]
        reads = writes = 0
        if current.level == Level.ELEMENTS:
            reads, writes = self._roles(current.arrays_read()), self._roles(current.stored)
            writes |= int(_C.Role.DIRECTION) if current.direction else 0
        else:
            outputs += map(self._stored, current.stored)
        return Stage(current.level.space, current.is_on_grid, reads, writes, [], outputs)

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
    """What derive() computes once for each tensor, and what passes over whole tensors keep."""

    def __init__(self, options: dict[Node, int]) -> None:
        self._options = options
        self.expressions = _Expressions("u", self._input)
        self.positions: dict[str | Node, int] = {}

    def item_for(self, node: Node) -> str:
        key = node if node.level == Level.TENSOR else self.expressions.name(node)
        return f"s[{self.positions.setdefault(key, len(self.positions))}]"

    def derived(self) -> list[tuple[str, int]]:
        return [(key, index) for key, index in self.positions.items() if isinstance(key, str)]

    def _input(self, value: Value) -> str | None:
        if not isinstance(value, Node):
            return _constant(value)
        if value.arguments or value is STEP:
            return None if value.arguments else value.name
        return f"option[kFirstOwnOption + {self._options.setdefault(value, len(self._options))}]"


def _write_pass(index: int, current: Pass, stage: Stage, scalars: _Scalars, slots: _Slots) -> str:
    inputs = stage.inputs

    def given(value: Value) -> str | None:
        if not isinstance(value, Node):
            return f"splat<V>(static_cast<Real>({_constant(value)}))"
        if not current.is_given(value):
            # A side pass computes in double, but what it leaves must fit the parameter's type.
            return "splat<V>(fn::largest(Real{}))" if value.name == "largest" else None
        if value.level == Level.OPTIONS or (value.level, current.level) == (
            Level.TENSOR,
            Level.ELEMENTS,
        ):
            return f"splat<V>({scalars.item_for(value)})"
        if value.level == Level.ELEMENTS:
            loaded = current.reloaded.get(value, value).name
            return f"s.restore * {_DIRECTION}" if loaded == ORTHOGONAL else loaded
        inputs.append(slots.input_for(value, current))
        return f"in[{len(inputs) - 1}]"

    results: list[Value] = [
        *map(operand_of, current.reductions),
        *current.kept,
        *current.stored.values(),
    ]
    targets = [f"out[{at}]" for at in range(len(stage.outputs))]
    if current.level == Level.TENSOR:
        targets = [*map(scalars.item_for, current.kept), *targets]
    targets += [node.name for node in current.stored if node.level == Level.ELEMENTS]
    if current.direction:
        results.append(operand_of(current.direction))
        targets.append(_DIRECTION)
    expressions = _Expressions("v", given)
    stores = [f"{to} = {expressions.name(v)};" for to, v in zip(targets, results, strict=True)]
    lines = [f"const V {name} = {text};" for text, name in expressions.names.items()]
    return _PASS.format(
        index=index,
        space=int(stage.space),
        reads=stage.reads,
        writes=stage.writes,
        is_on_grid=int(stage.is_on_grid),
        inputs=", ".join(map(_spell, inputs)),
        outputs=", ".join(map(_spell, stage.outputs)),
        arguments=_ARGUMENTS_FOR_A_TENSOR if current.level == Level.TENSOR else _ARGUMENTS,
        apply="\n    ".join(lines + stores),
    )


def _spell(slot: _C.Slot) -> str:
    kind, space, fold = int(slot.kind), int(slot.space), int(slot.fold)
    return f"Slot{{Slot::Kind{{{kind}}}, Space{{{space}}}, {slot.index}, Fold{{{fold}}}}}"


def _bits(flags: Sequence[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def _constant(value: float) -> str:
    return f"bit_cast<double>(0x{struct.pack('>d', value).hex()}ull)"
