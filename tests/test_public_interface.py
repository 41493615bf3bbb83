"""Programs written against a release must keep working, so this pins every public name.

After adding to the interface, run this file as a script to write public_interface.txt again. No
line there may go, and no signature may change but by new keywords with defaults.
"""

import importlib
import inspect
from pathlib import Path

PINNED = Path(__file__).with_name("public_interface.txt")
MODULES = ["", ".ops", ".device", ".compat.apex", ".compat.colossalai", ".compat.deepspeed"]


def signature_of(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members_of(cls):
    """Those that this package defines."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fused_optim")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def describe():
    lines = []
    for module in (importlib.import_module(f"fused_optim{name}") for name in MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            has_torchs_signature = name == "GradScaler"
            lines.append(path + ("" if has_torchs_signature else signature_of(value)))
            for member in members_of(value) if inspect.isclass(value) else ():
                lines.append(f"{path}.{member}{signature_of(getattr(value, member))}")
    return lines


def test_names_and_signatures_are_as_pinned():
    assert describe() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()) + "\n")
