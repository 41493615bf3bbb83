"""What Python needs to know of a rule. Each optimizer class has one RuleSpec."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _C
from .._tensors import shards
from .common import GROUP_DEFAULTS
from .groups import Group, may_get_gradient

NAME_KEY = "rule_name"
# What a buffer starts as: a number, or a function that gives this rank's part for a parameter.
Initial = float | Callable[[Tensor], Tensor]


def copy_of_number(value: Any) -> Any:
    """A scheduler or a graph may overwrite a tensor. What is no number is left to the schema."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


class Lookalike(NamedTuple):
    """Another optimizer whose checkpoint no single key gives away, but a set of them does."""

    name: str
    has: tuple[str, ...]
    lacks: tuple[str, ...]


# RAdam has Adam's state, and Adam's groups but for `amsgrad`.
RADAM = Lookalike(
    "RAdam",
    has=("betas", "eps", "decoupled_weight_decay", "foreach"),
    lacks=("amsgrad", "grad_averaging", "ns_steps"),
)


class SharedState(NamedTuple):
    """Numbers of a rule's state that live in the groups, beside the options."""

    of_optimizer: tuple[str, ...]  # the first group's count, and the others have copies
    of_group: tuple[str, ...]
    # The options that the first kind depends on, so that all groups must have the same.
    agreed: tuple[str, ...]
    # For each that starts as an option, that option's key.
    starts: Mapping[str, str]
    # These write the new values of all the keys, and of one group's own. Each takes a group, the
    # sums over parameters, whether the step was skipped, and the tensors to write.
    advance_all: Callable[..., None]
    advance_own: Callable[..., None]

    @property
    def keys(self) -> tuple[str, ...]:
        return self.of_optimizer + self.of_group


@dataclasses.dataclass(frozen=True)
class RuleSpec:
    """A rule that needs more than these fields can say overrides the methods."""

    schema: _C.Schema
    # The keywords that every group has.
    always_saved: tuple[str, ...]
    # The rule's own keywords that a group has only when they differ from these values.
    saved_if_not: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Other optimizers' options that this rule does not read, and the values that it acts by.
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Other libraries' names for its options, which a group may use, and the name that each gets.
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The keywords that it has for the whole optimizer, beside those of every optimizer.
    own_settings: tuple[str, ...] = ()
    # Keys of a group that a checkpoint does not overrule.
    kept_on_load: tuple[str, ...] = ()
    # Whether the buffers mean nothing without their step count.
    uses_count: bool = True
    # A key that proves a checkpoint's group to be of this rule, whatever else the group has.
    proving_key: str | None = None
    lookalikes: tuple[Lookalike, ...] = (RADAM,)
    # Keys that every group has only to tell its checkpoints from those of another rule.
    marks: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # What to tell a user whose checkpoint has other groups than the optimizer.
    regrouping_advice: str = ""
    # Where the rule leaves each tensor's trust ratio, among the sums over whole tensors.
    ratio_slot: int | None = None
    # Given if it takes sparse gradients: the options under which a zero gradient changes something.
    moves_unused_rows: tuple[str, ...] | None = None
    shared: SharedState | None = None
    # The first sums over whole tensors are added up over all parameters, each in some exchange,
    # and perhaps within each group.
    totals: Sequence[tuple[int, bool]] = ()

    @functools.cached_property
    def exchanges(self) -> list[_C.Exchange]:
        return self.schema.exchanges

    @property
    def constant_keys(self) -> Group:
        """What every group has beside its options. _checkpoint/notes.py needs `foreach`."""
        return {"foreach": None, **self.marks}

    @property
    def other_arrays(self) -> tuple[str, ...]:
        """The keys of further state in the parameter's shape, which no step reads or writes."""
        return ()

    @property
    def needs_whole_tensors(self) -> bool:
        """Whether a flat piece of a parameter would give another update than the parameter."""
        return self.schema.depends_on_shapes or _C.Exchange.SUMS in self.exchanges

    @property
    def has_same_bits_everywhere(self) -> bool:
        """False if a sum or a transcendental function may round otherwise on another device."""
        return self.schema.is_elementwise

    @property
    def optional(self) -> dict[str, Any]:
        """Every option that is saved only when it differs from its value here."""
        usual = {**GROUP_DEFAULTS, **self.saved_if_not}
        return {key: value for key, value in usual.items() if key not in self.always_saved}

    @property
    def buffers(self) -> tuple[str, ...]:
        """Those that a parameter of any group may have."""
        fallback = self.schema.fallback
        return self.schema.buffers + (fallback.buffers if fallback else ())

    @property
    def iterates(self) -> bool:
        """Whether it orthogonalises, and so takes the groups of `muon_groups`."""
        return self.schema.fallback is not None

    @property
    def foreign_keys(self) -> Collection[str]:
        """The keys that `translate` takes out of a group."""
        return self.spellings.keys()

    def falls_back(self, group: Mapping[str, Any]) -> bool:
        """Whether the group has opted out of the rule, and gets AdamW."""
        return self.schema.for_group(group) is not self.schema

    def respell(self, group: Group) -> None:
        """Another spelling is newer than the usual one, and so overrules it."""
        for key in self.spellings.keys() & group.keys():
            group[self.spellings[key]] = group.pop(key)

    def translate(self, group: Group) -> None:
        """As `respell`, for a group of the user's and not of a checkpoint. It may raise."""
        self.respell(group)

    def complete(self, group: Group, defaults: Group, is_filled_in: bool) -> None:
        """Gives a new group the options that it does not take from `defaults`.

        A wrapper has put the very objects of `defaults` into a group that `is_filled_in`.
        """

    def restart(self, group: Group) -> None:
        """Gives shared state the values of the group's options that it starts as."""
        for key, option in self.shared.starts.items() if self.shared else ():
            if option in group:
                group[key] = copy_of_number(group[option])

    def initial_values(self, group: Group, defaults: Group) -> Mapping[str, Initial]:
        """Of the buffers that do not start at zero."""
        return {}

    def check_param(self, param: Tensor, group: Group, defaults: Group, what: str) -> None:
        """Raises if the rule cannot take the parameter, which `what` names."""
        if not (self.needs_whole_tensors and may_get_gradient(param)):
            return
        if param.is_complex() and self.schema.depends_on_shapes:
            raise TypeError(f"{what} is complex, which a rule with reductions cannot take")
        if shards.is_under_fsdp1(param):
            raise ValueError(
                f"FullyShardedDataParallel has flattened {what} and cut it up, so its rows and "
                "sums would be wrong. Use fully_shard"
            )

    def check_group(self, group: Group, index: int) -> None:
        """Raises for options that are each in their range, but that the rule cannot follow."""

    def check_step(self, groups: list[Group]) -> None:
        """Raises unless the groups allow a step now."""

    def adapt_saved_group(self, saved: Group, index: int) -> None:
        """May change a copy of a checkpoint's group, or raise."""

    def adapt_saved_entry(self, saved: dict[str, Any], param: Tensor, group: Group) -> None:
        """May change a copy of one parameter's state in a checkpoint."""
