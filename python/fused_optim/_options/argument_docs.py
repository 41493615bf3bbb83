"""Docstrings that describe every argument, where many classes share the same ones."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import TypeVar

_Documented = TypeVar("_Documented", bound=Callable[..., object])

_SECTION = re.compile(r"^Args:\n((?: {4}.*\n?)*)", re.MULTILINE)
_ENTRY = re.compile(r"^\**(\w+(?:, \w+)*): (.*(?:\n {4}.*)*)", re.MULTILINE)


def descriptions_in(docstring: str | None) -> dict[str, str]:
    """What the section "Args:" says of each argument. One entry may name several."""
    section = _SECTION.search(inspect.cleandoc(docstring or ""))
    entries = _ENTRY.findall(textwrap.dedent(section[1])) if section else []
    return {name: text for names, text in entries for name in names.split(", ")}


def arguments_as_in(*sources: type | Mapping[str, str]) -> Callable[[_Documented], _Documented]:
    """Completes a docstring's "Args:" so that `help` shows every argument.

    A source is a documented class, or descriptions by name. The docstring's own descriptions win,
    and then those of the earlier sources.
    """

    def complete(target: _Documented) -> _Documented:
        known: dict[str, str] = {}
        for source in reversed([target, *sources]):
            known |= source if isinstance(source, Mapping) else descriptions_in(source.__doc__)
        names = [name for name in inspect.signature(target).parameters if name in known]
        entries = "\n".join(f"{name}: {known[name]}" for name in names)
        rest = _SECTION.sub("", inspect.cleandoc(target.__doc__ or "")).replace("\n\n\n", "\n\n")
        target.__doc__ = f"{rest.strip()}\n\nArgs:\n{textwrap.indent(entries, '    ')}"
        return target

    return complete
