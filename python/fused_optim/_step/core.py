"""All that an optimizer has besides torch.optim's own attributes."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import _C
from .._offload.automatic import Automatic
from .._offload.gradients import GradientOffload
from .._offload.placement import Offloaded
from .._options import offload, settings
from .._options.groups import DECAY_ALIASES, Group, describe, normalize
from .._options.param_index import ParamIndex
from .._options.tables import Tables
from .._runtime import cuda_graphs, interrupts
from .._sharding import partitions
from .._state import formats, geometry, shared
from .._state.counts import StepCounts
from .._state.placement import Placement, Resident
from .._state.random_ids import RandomIds
from .._state.store import StateStore
from .._weights import weight
from .hidden import HiddenUpdate, Pace
from .request import Unclipped
from .skips import Skips
from .status import StepStatus

# Cautious decay in two spellings, and timm's cautious update. Few rules have either.
_CAUTIOUS_KEYS = ("cautious_weight_decay", "cautious_wd", "caution")


class Core:
    """None of its parts refers to the optimizer. Each call hands them the optimizer's Tables."""

    def __init__(
        self,
        name: str,
        counts: StepCounts,
        chosen: settings.Settings,
        where: offload.Offload | None,
    ) -> None:
        self.name, self.spec, self.counts, self.settings = name, counts.spec, counts, chosen
        self.place(where)
        self.status, self.skips = StepStatus(), Skips()
        #: The part of the last step that may still be running.
        self.hidden: HiddenUpdate | None = None
        self.pace = Pace()
        self.index = ParamIndex()
        self.geometries = _C.ShardGeometries(geometry.describe_shard)
        #: The constructor's groups may agree on a setting. Later ones must repeat it.
        self.is_constructed = False
        self.partition = partitions.at_construction()
        self._has_stepped = False
        #: Whether a pickle has had to leave out the process group that `norm_group` was.
        self.lacks_norm_group = False
        #: The settings' names, but for any that a traced rule has taken for a hyperparameter.
        self.setting_keys = frozenset(settings.KEYS).difference(self.spec.always_saved)
        #: A group's keys that the kernels would not see: other spellings, and the settings.
        self.keys_to_adopt = frozenset(
            [*self.setting_keys, *offload.KEYS, *DECAY_ALIASES, *self.spec.foreign_keys]
        )
        self._respell: Callable[[Group], None] = lambda group: None
        #: Gives the model that a trainer has, whose names its groups lack, or else None.
        self.model: Callable[[], Module | None] = lambda: None
        #: A trainer's clipping, which the next step applies and forgets.
        self.trainers_limit: float | None = None
        #: For the next step too, if the trainer is going to clip by itself.
        self.unclipped: Unclipped | None = None
        #: Whether a trainer has turned the statistics off for a step that it will not log.
        self.has_paused_statistics = False
        #: Whether accelerate's wrapper has the last step's outcome, which the next must replace.
        self.has_told_a_wrapper = False

    def place(self, where: offload.Offload | None) -> None:
        """Any state that exists moves at the next step."""
        kind = Automatic if where and where.gpu_state_bytes == "auto" else Offloaded
        offloaded = kind(where, self.spec, self.settings.num_threads) if where else None
        self.placement: Placement = offloaded or Resident()
        self.gradients = (
            GradientOffload(offloaded) if offloaded and offloaded.offload.gradients else None
        )
        self.store = StateStore(self.counts, self.placement)

    @property
    def norm_group(self) -> settings.RankGroup:
        """The user's, or else that of a wrapper which has shared the parameters out."""
        given = self.settings.norm_group
        return self.partition.ranks if given is None and self.partition else given

    def change_setting(self, tables: Tables, key: str, value: Any) -> None:
        self.adopt_group_keys(tables)
        self.settings = dataclasses.replace(self.settings, **{key: value})
        self.lacks_norm_group &= key != "norm_group"
        outer = self.partition.outer() if self.partition else None
        for group in outer.param_groups if outer else ():
            if key in group and key in self.setting_keys:
                group[key] = value

    def names(self, tables: Tables) -> list[str]:
        """One for each parameter. If it has none, that is its group's index and its own."""
        model = self.model()
        known = {} if model is None else {id(p): name for name, p in model.named_parameters()}
        return [
            known.get(id(param)) or (names[index] if index < len(names) else f"{at}.{index}")
            for at, group in enumerate(tables.groups)
            for names in [group.get("param_names", ())]
            for index, param in enumerate(group["params"])
        ]

    def welcome(self, params: Iterable[Tensor], tables: Tables) -> None:
        """Takes on parameters that are in the groups, or are about to be. It may raise."""
        if self.gradients:
            self.gradients.hook(list(params), tables)
        self.placement.expect_more()
        if weight.among(tables):  # their gradients take host memory before any step could check
            where = self.placement.offload or offload.Offload(gpu_state_bytes=None)
            Offloaded(where, self.spec, self.settings.num_threads).check_room(tables)

    def begin_step(self, tables: Tables, is_after_backward: bool = True) -> None:
        """Raises unless a step may be taken now."""
        self.finish_hidden()
        self.spec.check_step(tables.groups)
        self.status.begin_step()
        self.placement.check_process()
        if self.lacks_norm_group:
            raise RuntimeError(
                "this optimizer had a process group as its norm_group, which a pickle cannot hold. "
                "Set optimizer.norm_group again, or set it to None"
            )
        has_seen_backward = is_after_backward or self._has_stepped
        if not self._has_stepped:
            self.partition = self.partition or partitions.at_first_step(tables.params())
            self._has_stepped = True
            self.prepare_for_capture(tables)
        if self.spec.shared:
            shared.before_step(self.spec.shared, tables.groups)
        if self.gradients:
            self.gradients.follow(tables)
        if self.placement.is_unsettled and has_seen_backward and not self._is_in_a_graph():
            self.placement.settle(tables, self.move_state)
        for group, count in self.counts.overridden(tables):
            self.store.set_counts(group, tables, count)

    def prepare_for_capture(self, tables: Tables) -> None:
        """Makes what a captured step needs beside the state. Host state cannot be captured."""
        offload = self.placement.offload
        may_be_captured = offload is None or offload.gpu_state_bytes != 0
        if may_be_captured and not cuda_graphs.is_running():
            self.skips.prepare(tables, bool(self.settings.skip_spikes))
            if self.spec.shared:
                shared.move_to_gpu(self.spec.shared, tables)

    def advance_shared_state(
        self,
        tables: Tables,
        may_skip: bool,
        totals_for: Callable[[int], Sequence[Tensor]] = lambda _: (),
    ) -> None:
        """After the last parameter of a step."""
        if self.spec.shared:
            outcome = self.status.outcome
            device = outcome.skipped.device if outcome else torch.device("cpu")
            skipped = outcome.skipped if outcome and may_skip else None
            shared.advance(
                self.spec.shared, tables.groups, totals_for, device, skipped, self._is_in_a_graph()
            )

    def move_state(self, params: list[Tensor], tables: Tables) -> None:
        """Puts their state where the placement now wants it, for one parameter at a time."""
        random_ids = RandomIds.of_tables(tables)
        for param in params:
            if group := self.index.group_of(param, tables.groups):
                staged = self.store.stage(param, group, tables, random_ids, "a parameter")
                with interrupts.deferred():
                    self.store.commit(staged, tables)

    def _is_in_a_graph(self) -> bool:
        return self.status.is_captured or cuda_graphs.is_running()

    def check_access(self, caller: str) -> None:
        """Raises unless the state is this process's, and belongs with the weights as they are."""
        self.finish_hidden()
        self.status.refuse_inside_block(caller)
        self.placement.check_process()

    def finish_hidden(self) -> None:
        if self.hidden:
            self.hidden.finish()
            self.hidden = None

    def check_partition(self, takes_norm: bool) -> None:
        """Raises if a step on this rank's part of the model would not be that of the whole."""
        if (partition := self.partition) is None:
            return
        cause = f"{partition.wrapper} gives this rank a part of the model"
        if partition.cuts_tensors and self.spec.needs_whole_tensors:
            raise ValueError(
                f"{cause} as flat pieces, so the sums that {self.name} takes of each tensor would "
                "be wrong. Use fully_shard"
            )
        if self.settings.replica_group is not None:
            raise ValueError(f"{cause}, so the ranks are no replicas. Leave out replica_group")
        if self.norm_group is not None and partition.takes_norm_group:
            return
        if takes_norm:
            raise ValueError(
                f"{cause}, so each rank would clip and skip by the norm of its own part. "
                f"{partition.remedy}"
            )
        if self.settings.statistics and partition.cuts_tensors:
            remedy = partition.remedy if partition.takes_norm_group else "Use fully_shard"
            raise ValueError(f"{cause}, so its statistics would be of flat pieces. {remedy}")

    def follow_spellings(self, keys: Sequence[str], respell: Callable[[Group], None]) -> None:
        """For the keys of another library's class, which this optimizer has replaced."""
        if keys:
            self.keys_to_adopt, self._respell = self.keys_to_adopt.union(keys), respell

    def adopt_group_keys(self, tables: Tables) -> None:
        """Deals with any of `keys_to_adopt` that the groups have, or raises."""
        for index, group in enumerate(tables.groups):
            self._check_offload_keys(group, tables, index)
            self._respell(group)
            self.spec.translate(group)
            if not group.keys().isdisjoint(DECAY_ALIASES):
                normalize(group, tables.defaults, is_edited=True)
        self.settings = self.settings.adopt_from(tables.groups, self.setting_keys)

    def check_new_group(self, group: Group, tables: Tables) -> None:
        """Raises unless the group, which torch has filled in, may be added to the others."""
        groups, at = tables.groups, len(tables.groups)
        self._respell(group)
        self.spec.schema.check(group, tables.defaults, at)
        self.spec.check_group(group, at)
        named = "param_names" in group
        if groups and named != ("param_names" in groups[0]):
            raise ValueError(
                "all optimizer param groups should be with/without names. cannot add param group "
                f"{'with' if named else 'without'} names to the optimizer"
            )
        if self.is_constructed:
            self.settings.check_new_group(group, self.setting_keys)
        self._check_offload_keys(group, tables, at)
        self._check_unfollowed_keys(group, at)
        if self.index.has_any(group["params"], groups):
            raise ValueError("some parameters appear in more than one parameter group")

        precision = self.store.precision_of(group, tables, at)
        for index, param in enumerate(group["params"]):
            self.spec.check_param(param, group, tables.defaults, what := describe(group, at, index))
            if param.requires_grad:
                formats.format_for(param, precision, what)

    def _check_unfollowed_keys(self, group: Group, index: int) -> None:
        spec = self.spec
        if spec.falls_back(group):
            fixed = {"caution": False}
        else:
            fixed = {**dict.fromkeys(_CAUTIOUS_KEYS, False), **spec.fixed}
        followed = {*spec.always_saved, *spec.saved_if_not, *spec.foreign_keys}
        for key in (fixed.keys() & group.keys()) - followed:
            has_no_effect = key == "decoupled_weight_decay" and not group["weight_decay"]
            if (group[key] or None) != (fixed[key] or None) and not has_no_effect:
                raise ValueError(
                    f"group {index} has {key}={group[key]!r}, but {self.name} can only do "
                    f"{key}={fixed[key]}"
                )

    def _check_offload_keys(self, group: Group, tables: Tables, index: int) -> None:
        if keys := [key for key in offload.KEYS if key in group and key not in tables.defaults]:
            offload.check_group(self.placement.offload, group, keys, index)
