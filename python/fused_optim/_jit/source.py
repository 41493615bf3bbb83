"""Writing a traced rule as the struct that csrc/rules/rule.h describes.

Nothing of the user's gets in but positions, and the bits of constants.
"""

import struct
from typing import NamedTuple

from .. import _C
from .operations import Node, Value, varies

STEP = Node("static_cast<double>(step)")

_TEMPLATE = """\
#include "rules/functions.h"
#include "passes/prepare.h"
#include "passes/variants.h"

namespace fo {{

struct Traced {{
  static constexpr int kStates = {states};
  static constexpr bool kMeasures = false;
  static FO_INLINE constexpr bool is_signed(int k) {{ return {signed_bits} >> k & 1; }}

  template <class Real>
  using Scalars = Pack<Real, {scalars}>;

  template <class Real>
  static FO_INLINE Scalars<Real> derive(const double* option, u64 step) {{
    Scalars<Real> s{{}};
    {derive}
    return s;
  }}

  template <class V, class Real>
  static FO_INLINE void apply(const Scalars<Real>& s, V& p, V g, V* state) {{
    {apply}
  }}
}};

static_assert(sizeof(TensorScalars<Traced, double>) <= {scalars_bytes});

}}  // namespace fo
"""


class Source(NamedTuple):
    rule: str
    states: int
    scalars_bytes: int

    def for_variant(self, variant: int, entry_points: str) -> str:
        return (
            f"{self.rule}\n"
            "namespace fo {\n"
            f"using TracedVariant = decltype(variant_at<{variant}>(StepVariants{{}}));\n"
            "}\n"
            f'#include "{entry_points}"\n'
        )


def option(position: int) -> Node:
    return Node(f"option[kFirstOwnOption + {position}]")


def write(results: list[Value], signed: list[bool]) -> Source:
    writer = _Writer()
    values = [writer.per_element(result) for result in results]
    targets = ["p", *(f"state[{index}]" for index in range(len(signed)))]
    derive = [f"const double {name} = {text};" for text, name in writer.once.items()]
    derive += [f"s[{index}] = {name};" for name, index in writer.scalars.items()]
    apply = [f"const V {name} = {text};" for text, name in writer.each.items()]
    apply += [f"{target} = {value};" for target, value in zip(targets, values, strict=True)]

    scalars = max(len(writer.scalars), 1)
    scalars_bytes = _C.SCALARS_HEAD_BYTES + 16 * (
        scalars // 2 + 1
    )  # doubles, and the gradient's factor
    rule = _TEMPLATE.format(
        states=len(signed),
        signed_bits=sum(bit << index for index, bit in enumerate(signed)),
        scalars=scalars,
        derive="\n    ".join(derive),
        apply="\n    ".join(apply),
        scalars_bytes=scalars_bytes,
    )
    return Source(rule, len(signed), scalars_bytes)


class _Writer:
    """Gives each distinct expression a name."""

    def __init__(self) -> None:
        self.once: dict[str, str] = {}
        self.each: dict[str, str] = {}
        self.scalars: dict[str, int] = {}
        self._names: dict[Node, str] = {}

    def per_element(self, value: Value) -> str:
        if isinstance(value, Node) and varies(value):
            return self._name(value)
        if isinstance(value, Node):
            text = f"s[{self.scalars.setdefault(self._name(value), len(self.scalars))}]"
        else:
            text = f"static_cast<Real>({_constant(value)})"
        return self.each.setdefault(f"splat<V>({text})", f"v{len(self.each)}")

    def _per_tensor(self, value: Value) -> str:
        return self._name(value) if isinstance(value, Node) else _constant(value)

    def _name(self, node: Node) -> str:
        if node not in self._names:
            arguments = map(self.per_element if node.varies else self._per_tensor, node.arguments)
            text = f"fn::{node.name}({', '.join(arguments)})" if node.arguments else node.name
            names, prefix = (self.each, "v") if node.varies else (self.once, "u")
            self._names[node] = names.setdefault(text, f"{prefix}{len(names)}")
        return self._names[node]


def _constant(value: float) -> str:
    return f"bit_cast<double>(0x{struct.pack('>d', value).hex()}ull)"
