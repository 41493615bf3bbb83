"""Programs written against a release must keep working, so this pins every public name.

After adding to the interface, run this file as a script to write public_interface.txt again. The
script refuses a change that would break a call which works today, unless the newest release in
CHANGELOG.md has a step to take that names what has changed.
"""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest

import fused_optim
from fused_optim._options.argument_docs import descriptions_in

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
PINNED = Path(__file__).with_name("public_interface.txt")
MODULES = [
    *("", ".ops", ".device", ".distributed", ".extras"),
    *(f".compat.{peer}" for peer in ("apex", "colossalai", "deepspeed")),
    *(f".integrations.{framework}" for framework in ("lightning", "transformers")),
]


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


def parse(line):
    """A line's name, its positional arguments in order, and each argument's default or None."""
    name, _, rest = line.partition("(")
    source = re.sub(r"<[^>]*>", lambda match: repr(match[0]), rest or ")")
    arguments = ast.parse(f"def f({source}: pass").body[0].args
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    padding = [None] * (len(positional) - len(arguments.defaults))
    names = [*positional, *(each.arg for each in arguments.kwonlyargs)]
    values = [*padding, *arguments.defaults, *arguments.kw_defaults]
    defaults = {n: value and ast.unparse(value) for n, value in zip(names, values, strict=True)}
    stars = {"*": arguments.vararg, "**": arguments.kwarg}
    return name, positional, defaults | {star: "()" for star, each in stars.items() if each}


def breaks(pinned, current):
    """Why programs written against the first lines might not work with the second.

    Each reason comes with the words that a step in the changelog must name.
    """
    now = {name: rest for name, *rest in map(parse, current)}
    for name, positional, defaults in map(parse, pinned):
        last = name.rpartition(".")[2]
        if name not in now:
            yield f"{name} is gone", {last}
            continue
        new_positional, new_defaults = now[name]
        if new_positional[: len(positional)] != positional:
            yield f"{name} takes other positional arguments", {last}
        for argument, default in defaults.items():
            if argument not in new_defaults:
                yield f"{name} has lost {argument}", {last, argument}
            elif default not in (None, new_defaults[argument]):
                yield f"{name} has another default for {argument}", {last, argument}
        for argument in (a for a, d in new_defaults.items() if d is None and a not in defaults):
            yield f"{name} requires {argument}", {last, argument}


def steps_in(changelog):
    """For each row of the newest release's tables that has a step, the words in its code spans."""
    newest = changelog.split("\n## ")[1]
    rows = re.findall(r"^\|(.*\|\s*[^|\s].*)\|$", newest, re.MULTILINE)
    return [set(re.findall(r"\w+|\*+", " ".join(re.findall("`(.*?)`", row)))) for row in rows]


def pin(file, lines, changelog):
    steps, found = steps_in(changelog), breaks(file.read_text().splitlines(), lines)
    if reasons := [reason for reason, words in found if not any(words <= each for each in steps)]:
        sys.exit("\n".join([f"{file.name} was left as it is, because:", *reasons]))
    file.write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("g(a, b=1, *, c=2, **more)", "f is gone"),
        ("f(a, b=1, **more)", "has lost c"),
        ("f(a, b=1, *, c=2)", r"has lost \*\*"),
        ("f(a, *, b=1, c=2, **more)", "other positional"),
        ("f(a, new=0, b=1, *, c=2, **more)", "other positional"),
        ("f(a, b=3, *, c=2, **more)", "another default for b"),
        ("f(a, b=1, *, c=2, new, **more)", "requires new"),
    ],
)
def test_the_writer_takes_a_break_only_with_a_step_in_the_changelog(line, reason, tmp_path):
    (file := tmp_path / "pinned.txt").write_text(before := "f(a, b=1, *, c=2, **more)\n")
    change = "| `f(b, c, new, **more)` has changed. |"
    stepless = (
        f"# Changelog\n## 2\n{change} |\n| `g` is new. | Call it. |\n## 1\n{change} Mend it. |"
    )
    with pytest.raises(SystemExit, match=reason):
        pin(file, [line], stepless)
    assert file.read_text() == before
    pin(file, wider := ["f(a=<required>, b=1, d=0, *, c=2, e=3, **more)", "g"], stepless)
    assert file.read_text().splitlines() == wider
    file.write_text(before)
    pin(file, [line], f"# Changelog\n## 2\n{change} Mend the call. |")
    assert file.read_text().splitlines() == [line]


def test_names_and_signatures_are_as_pinned():
    assert describe() == PINNED.read_text().splitlines()


def callables():
    """Each public class and function, and each method that this package defines for a class."""
    for module in (importlib.import_module(f"fused_optim{name}") for name in MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                yield from ((f"{name}.{m}", getattr(value, m)) for m in members_of(value))
            is_instance = callable(value) and not hasattr(value, "__name__")
            yield name, value.__call__ if is_instance else value


def test_every_argument_is_documented():
    called_by_frameworks = re.compile(r"FusedStep\.|\.profile_hook_step")
    missing = {
        f"{name}({argument})"
        for name, value in callables()
        if callable(value) and not called_by_frameworks.search(name)
        for argument in inspect.signature(value).parameters.keys() - {"self"}
        if argument not in descriptions_in(inspect.getdoc(value))
    }
    assert missing == set()
    assert "float32 precision" in descriptions_in(fused_optim.FusedLion.__doc__)["master_weights"]
    assert "decay of m" in descriptions_in(fused_optim.FusedLion.__doc__)["betas"]


if __name__ == "__main__":
    pin(PINNED, describe(), CHANGELOG.read_text())
