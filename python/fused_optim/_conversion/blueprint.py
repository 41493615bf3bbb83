"""All that is needed to make our optimizer in the place of another."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._optimizers.base import FusedOptimizer, core_of, spec_of
from .._options.groups import DECAY_ALIASES, Group
from .._options.tables import Tables
from .._state.builder import Entry
from . import succession
from .overruling import overrule


@dataclasses.dataclass(frozen=True)
class Translation:
    """Each function changes a copy from the other library's form to ours, and leaves ours alone."""

    group: Callable[[Group], None] = lambda group: None
    entry: Callable[[Entry, Tensor], None] = lambda entry, param: None
    # The keys that `group` deals with, which a program may go on to write after the conversion.
    keys: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Blueprint:
    cls: type[FusedOptimizer]
    keywords: Mapping[str, Any]
    groups: list[Group]  # translated copies
    state: Mapping[Any, Any]  # as the other optimizer keeps it
    translation: Translation | None = None

    def with_options(self, options: Mapping[str, Any]) -> "Blueprint":
        groups, given = [dict(group) for group in self.groups], dict(options)
        spec_of(self.cls).respell(given)
        overrule(groups, self.keywords, given)
        for group in () if self.state else groups:
            spec_of(self.cls).restart(group)
        keywords = dict(self.keywords)
        if given.keys() & DECAY_ALIASES:
            keywords.pop("decoupled_weight_decay", None)
        return dataclasses.replace(self, keywords=keywords | given, groups=groups)

    def replace(self, old: Optimizer) -> FusedOptimizer:
        """Makes the optimizer. `old` changes only once that has succeeded."""
        new = self.cls([dict(group) for group in self.groups], **self.keywords)  # type: ignore[call-arg]
        cycled = "betas" if "betas" in old.defaults else "momentum"
        if cycled not in new.defaults and any("max_momentum" in group for group in self.groups):
            raise ValueError(
                f"this optimizer's scheduler cycles `{cycled}`, which {self.cls.__name__} does not "
                "have. Make the scheduler afterwards, or give it cycle_momentum=False"
            )
        if self.translation:  # so that the other library's checkpoints load too
            new.register_load_state_dict_pre_hook(functools.partial(_translate, self.translation))
            core_of(new).follow_spellings(self.translation.keys, self.translation.group)
        if self.state:
            self._load_state(new)
        succession.hand_over(old, new)
        return new

    def _load_state(self, new: FusedOptimizer) -> None:
        groups, counts = new.param_groups, core_of(new).counts.group_keys
        numbers = {id(param): number for number, param in enumerate(Tables.of(new).params())}
        saved = [{**group, "params": [numbers[id(p)] for p in group["params"]]} for group in groups]
        new.state.update(self.state)  # so that an array which fits is taken over without a copy
        state = {numbers.get(id(key), key): entry for key, entry in self.state.items()}
        new.load_state_dict({"state": state, "param_groups": saved})
        for loaded, group in zip(new.param_groups, groups, strict=True):  # loading made copies
            loaded.update({key: group[key] for key in (group.keys() & loaded) - {*counts}})


def _translate(translation: Translation, optimizer: Optimizer, saved: Any) -> Any:
    """A hook before loading. The loader reports whatever does not fit."""
    groups, state = saved.get("param_groups"), saved.get("state")
    if not (isinstance(groups, list | tuple) and isinstance(state, Mapping)):
        return saved
    groups, state = [dict(group) for group in groups], dict(state)
    for group, live in zip(groups, optimizer.param_groups, strict=False):
        translation.group(group)
        for key, param in zip(group.get("params", ()), live["params"], strict=False):
            if isinstance(state.get(key), Mapping):
                state[key] = dict(state[key])
                translation.entry(state[key], param)
    return {**saved, "param_groups": groups, "state": state}
