"""Checks that each folder of csrc/ includes only from itself and from the layers below it."""

import re
import sys
from pathlib import Path

# From the top down. The folders of one layer may not include each other.
LAYERS = [
    ["bindings"],
    ["planner"],
    ["torch"],
    ["engine"],
    ["cpu", "cuda"],
    ["backend"],
    ["passes"],
    ["rules", "formats"],
    ["core"],
]
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}
# The engine works on any backend, so it may not name one. Nothing below torch/ may see Python.
FORBIDDEN = {("engine", "cpu"), ("engine", "cuda")}
DEPTH["pybind11"] = DEPTH["torch"]


def violations(root: Path) -> list[str]:
    found = []
    for file in sorted(root.glob("*/**/*.*")):
        own = file.relative_to(root).parts[0]
        if own not in DEPTH:
            found.append(f"{file}: {own}/ is in no layer")
            continue
        for other in re.findall(r'^#include ["<](\w+)/', file.read_text(), re.MULTILINE):
            is_below = DEPTH.get(other, len(LAYERS)) + (other == "pybind11") > DEPTH[own]
            if other != own and (not is_below or (own, other) in FORBIDDEN):
                found.append(f"{file}: {own}/ may not include from {other}/")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).parent.parent / "csrc")) or None)
