"""The only writer of `optimizer.state`, for steps and for loading."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .. import _C
from .._options.groups import Group
from .._options.tables import Tables
from .._runtime import cuda_graphs
from .._tensors import shards, wrappers
from . import checks, formats
from .builder import Builder, Entry
from .counts import UNSTARTED, StepCounts, count_on_cpu
from .location import Location
from .placement import Placement
from .random_ids import RandomIds


class Staged(NamedTuple):
    """A parameter's state as the kernels need it, which `optimizer.state` may not have yet."""

    param: Tensor
    built: Entry
    location: Location
    # The keys that `built` takes the place of. None if the entry has those very tensors already.
    replaces: frozenset[str] | None


class StateStore:
    def __init__(self, counts: StepCounts, placement: Placement) -> None:
        self._spec, self._counts, self._placement = counts.spec, counts, placement

    def precision_of(self, group: Group, tables: Tables, index: int = 0) -> _C.GroupPrecision:
        return self._spec.schema.precision_of(group, tables.defaults, index)

    def locate(self, param: Tensor, group: Group, tables: Tables) -> Location:
        return self._placement.locate(param, group, tables)

    def stage(
        self, param: Tensor, group: Group, tables: Tables, random_ids: RandomIds, what: str
    ) -> Staged:
        """Makes, converts or moves what the parameter's state lacks. It changes no entry."""
        entry = live = tables.state.get(param, {})
        schema = self._spec.schema.for_group(group)
        if isinstance(live, dict):
            if not (live or cuda_graphs.is_running()):
                wrappers.check(shards.shard_of(param), what)
            entry = formats.without_replaced(live, schema.buffers)
        precision = self.precision_of(group, tables)
        checks.check_entry(entry, param, schema, precision, self._counts.is_needed(group), what)
        count = self._counts.current(entry, group)
        if not isinstance(count, Tensor) or count.is_cpu:
            checks.check_count(count, what)
        lacks_average = precision.averages and formats.AVERAGE not in entry
        if lacks_average and not cuda_graphs.is_running() and count == 0:
            count = UNSTARTED
        format = formats.format_for(param, precision, what)
        location = self.locate(param, group, tables)
        if location.route != _C.Route.RESIDENT:
            cuda_graphs.refuse(f"the update of {what}, whose state is on the host")

        initial = self._spec.initial_values(group, tables.defaults)
        builder = Builder(
            param,
            entry,
            schema,
            precision,
            lambda _: True,
            location,
            precision.may_be_random,
            initial,
        )
        built, keys = builder.build(format, count, random_ids), formats.keys_of((*format.buffers,))
        if not precision.averages:  # an average that is switched off stays as it is
            keys -= {formats.AVERAGE, formats.AVERAGE_COUNT}
        if all(built.get(key) is live.get(key) for key in keys):
            self._placement.record(param, location, built)
            return Staged(param, built, location, None)
        if cuda_graphs.is_running():
            raise RuntimeError(
                f"{what} has no state on its device yet, and a CUDA graph would reset it on "
                "every replay: take one step before capturing"
            )
        return Staged(param, built, location, keys)

    def commit(self, staged: Staged, tables: Tables) -> None:
        """Puts staged state into its entry, and leaves the trainer's own keys there."""
        entry = tables.state.setdefault(staged.param, {})
        for key in entry.keys() & (staged.replaces or ()):
            del entry[key]
        entry.update(staged.built)
        self._placement.record(staged.param, staged.location, staged.built)

    def set_counts(self, group: Group, tables: Tables, count: float) -> None:
        """Of those of the group's parameters that have one."""
        for param in group["params"]:
            if "step" in tables.state.get(param, ()):
                tables.state[param]["step"] = count_on_cpu(count)

    def load(
        self,
        param: Tensor,
        group: Group,
        tables: Tables,
        random_ids: RandomIds,
        saved: Entry,
        old: Entry,
    ) -> None:
        """Makes a checked entry of a checkpoint the parameter's, in place of `old`."""
        schema, location = self._spec.schema.for_group(group), self.locate(param, group, tables)
        precision = self.precision_of(group, tables)
        format = self.loaded_format(param, group, tables, saved)

        def is_old(key: str) -> bool:
            return shards.local_part(saved[key]) is shards.local_part(old.get(key))

        builder = Builder(
            param, saved, schema, precision, is_old, location, precision.may_be_random
        )
        built = builder.build(format, self._counts.loaded(saved, group), random_ids)
        self._placement.record(param, location, built)
        ours = formats.keys_of(schema.buffers)
        tables.state[param] = built | {key: saved[key] for key in saved if key not in ours}

    def loaded_format(
        self, param: Tensor, group: Group, tables: Tables, saved: Entry
    ) -> formats.Format:
        names = formats.buffers_in(saved, self._spec.schema.for_group(group).buffers)
        format = formats.format_for(param, self.precision_of(group, tables), "a parameter", names)
        # A missing average waits for the next step, since the weights may not be loaded yet.
        return format.with_average_of(saved)

    def keep_masters(self, group: Group, tables: Tables, entries: Mapping[Tensor, Any]) -> None:
        """Turns masters on in a group whose stored state has some, unless the user has chosen."""
        options = tables.defaults | group
        if options.get("master_weights") is not None or options.get("stochastic_rounding"):
            return
        mastered = (p for p, entry in entries.items() if not formats.MASTER_KEYS.isdisjoint(entry))
        if any(
            p.dtype in formats.MASTERS and not self.master_key(p, group, tables) for p in mastered
        ):
            group["master_weights"] = True

    def load_others(self, tables: Tables, entries: Mapping[object, object]) -> None:
        """What a checkpoint's state has under keys that are no parameter's."""
        tables.state.update(entries)

    def master_key(self, param: Tensor, group: Group, tables: Tables) -> str | None:
        """The key of the parameter's master, if its group and its dtype give it one."""
        format = formats.format_for(param, self.precision_of(group, tables), "the parameter")
        return next((each.key for each in format.others if each.key in formats.MASTER_KEYS), None)
