"""Checks that each folder of csrc/ includes only from itself and from the layers below it, and
that only vendor/ uses what belongs to one vendor of GPUs.
"""

import re
import sys
from pathlib import Path

# From the top down. The folders of one layer may not include each other.
LAYERS = [
    ["bindings"],
    ["planner"],
    ["torch"],
    ["engine"],
    ["cpu", "gpu"],
    ["backend"],
    ["passes"],
    ["rules"],
    ["formats"],
    ["vendor"],
    ["core"],
]
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}
# The engine works on any backend, so it may not name one. Nothing below torch/ may see Python.
FORBIDDEN = {("engine", "cpu"), ("engine", "gpu")}
DEPTH["pybind11"] = DEPTH["torch"]
# A GPU compiler's macros, a runtime's names and headers, and whatever knows the width of a wave.
VENDORS_OWN = re.compile(
    r"__(CUDA|HIP|AMDGCN)\w*|\bFO_PORTABLE"
    r"|\b(cuda|hip|cu)[A-Z][a-z]\w+|<(cuda|hip)\w*|vendor/(nvidia|amd)/"
    r"|\bwarpSize|__(shfl|ballot|any|all|activemask|syncwarp|match|reduce|builtin_amdgcn)\w*"
)


def violations(root: Path) -> list[str]:
    found = []
    for file in sorted(root.glob("*/**/*.*")):
        own = file.relative_to(root).parts[0]
        if own not in DEPTH:
            found.append(f"{file}: {own}/ is in no layer")
            continue
        is_vendors = own == "vendor" or file == root / "core/portable.h"
        if not is_vendors and (word := VENDORS_OWN.search(file.read_text())):
            found.append(f"{file}: only vendor/ may use {word[0]}")
        for other in re.findall(r'^#include ["<](\w+)/', file.read_text(), re.MULTILINE):
            is_below = DEPTH.get(other, len(LAYERS)) + (other == "pybind11") > DEPTH[own]
            if other != own and (not is_below or (own, other) in FORBIDDEN):
                found.append(f"{file}: {own}/ may not include from {other}/")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).parent.parent / "csrc")) or None)
