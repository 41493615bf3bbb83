"""Which modules' weights travel together, and how many of those blocks the device holds."""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch.nn import Module, ModuleDict, ModuleList, Sequential

Choice = Module | type | str
# Blocks are fetched ahead until they have this many times the `usual_bytes`.
_AHEAD = 2


def chosen(model: Module, blocks: Choice | Iterable[Choice] | None) -> list[Module]:
    """The modules that travel with all that is inside them."""
    if blocks is None:
        return list(_members_of_stacks(model))
    is_one = isinstance(blocks, str | type) or (isinstance(blocks, Module) and _computes(blocks))
    choices: Any = [blocks] if is_one or not isinstance(blocks, Iterable) else blocks
    found = [module for choice in choices for module in _matching(model, choice)]
    return [each for module in found for each in _callable_parts(module)]


def outer_modules(model: Module, whole: Collection[Module]) -> Iterator[Module]:
    """The model, and each module that has weights in it and is not inside a whole block."""
    yield model
    for child in () if model in whole else filter(_has_weights, model.children()):
        yield from outer_modules(child, whole)


def usual_bytes(sizes: Mapping[Module, int], whole: Collection[Module]) -> int:
    """Those of the largest whole block. An embedding table, which may be far larger, is none."""
    of_whole = [size for module, size in sizes.items() if module in whole]
    return max(of_whole or sizes.values(), default=0)


def ahead(coming: Iterable[Module], sizes: Mapping[Module, int], usual: int) -> Iterator[Module]:
    limit = _AHEAD * usual
    for module in coming:
        if limit <= 0:
            return
        limit -= sizes.get(module, 0)
        yield module


def first_within(budget: float, sizes: Mapping[Module, int]) -> Iterator[Module]:
    for module, size in sizes.items():
        if 0 < size <= budget:
            budget -= size
            yield module


def _matching(model: Module, choice: object) -> list[Module]:
    if not isinstance(choice, Choice):
        raise TypeError(f"blocks must be modules, or their classes or names, not {choice!r}")
    found = [
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if module is choice
        or (isinstance(choice, type) and isinstance(module, choice))
        or (isinstance(choice, str) and choice.strip() in (name, type(module).__name__))
    ]
    if not found:
        what = f"that {type(choice).__name__}" if isinstance(choice, Module) else repr(choice)
        classes = sorted({type(each).__name__ for each in model.modules() if _has_weights(each)})
        raise ValueError(
            f"blocks has {what}, but the model has no such module. Its classes that have weights "
            f"are {', '.join(classes)}"
        )
    return found


def _members_of_stacks(module: Module) -> Iterator[Module]:
    children = list(filter(_has_weights, module.children()))
    repeats = max(collections.Counter(map(type, children)).values(), default=0) > 1
    is_stack = isinstance(module, ModuleList) or (
        repeats and isinstance(module, Sequential | ModuleDict)
    )
    for child in children:
        yield from _callable_parts(child) if is_stack else _members_of_stacks(child)


def _callable_parts(module: Module) -> Iterator[Module]:
    """A container such as a ModuleList stands for its members."""
    if _computes(module):
        yield module
    else:
        for child in module.children():
            yield from _callable_parts(child)


def _computes(module: Module) -> bool:
    return type(module).forward is not Module.forward or "forward" in vars(module)


def _has_weights(module: Module) -> bool:
    return next(module.parameters(), None) is not None
