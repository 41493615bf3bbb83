"""Finding an optimizer's class from the name that a configuration gives."""

import pkgutil
from collections.abc import Iterable
from typing import TypeGuard

import fused_optim
import fused_optim.extras

from .._optimizers.base import FusedOptimizer


def _is_ours(value: object) -> TypeGuard[type[FusedOptimizer]]:
    return isinstance(value, type) and issubclass(value, FusedOptimizer)


def optimizer_class(given: type | str, other_names: Iterable[str] = ()) -> type[FusedOptimizer]:
    """`given` is a class, its name in any letter case and with or without "Fused", or its path."""
    found: object = given
    if isinstance(given, str) and "." in given:
        found = pkgutil.resolve_name(given.strip())
    elif isinstance(given, str):
        modules = (fused_optim, fused_optim.extras)
        classes = {n: getattr(m, n) for m in modules for n in m.__all__ if _is_ours(getattr(m, n))}
        found = {_key(name): cls for name, cls in classes.items()}.get(_key(given))
        if found is None:
            names = ", ".join([*classes, *other_names])
            raise ValueError(f"there is no optimizer named {given!r}; choose from {names}")
    if not _is_ours(found):
        raise TypeError(
            f"expected one of fused_optim's optimizer classes or its name, not {given!r}"
        )
    return found


def _key(name: str) -> str:
    return name.strip().lower().replace("_", "").removeprefix("fused")
