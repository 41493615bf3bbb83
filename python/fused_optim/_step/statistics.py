"""Each tensor's gradient, update and weight norms, from the sums that a step has left."""

from collections.abc import Sequence
from typing import Any, Final, TypedDict

import torch
from torch import Tensor

from .. import _C
from .._options.tables import Tables
from .._sharding import ranks
from .._state import formats, masters
from .._tensors import clip, layouts, results, shards
from .._tensors.results import Columns
from .core import Core
from .request import StepRequest

# The rows of the sums, which are of squares.
KEYS: Final = ("grad_norm", "update_norm", "weight_norm")


class Statistics(TypedDict):
    name: list[str]
    grad_norm: Tensor
    update_norm: Tensor
    weight_norm: Tensor


class StatisticsExchange:
    """A step's last exchange. It takes the sums, and adds those of other ranks' parts."""

    replicas: Sequence[tuple[Any, str]] = ()

    def __init__(self, core: Core, tables: Tables, request: StepRequest, is_shared: bool) -> None:
        self._core, self._tables, self._request = core, tables, request
        self.is_shared = is_shared
        self.squares: Sequence[Columns] = ()

    def attach(self, plan: _C.Step) -> None:
        """No stage waits for it."""

    def run(self, plan: _C.Step) -> None:
        self.squares = plan.tensor_sums(-len(KEYS), len(KEYS))
        if before := self._request.unclipped:
            for _, values in self.squares:
                values[0] = 0
            scale = self._request.scale_of_unclipped
            norms = before.norms / (
                scale.to(before.norms.device) if isinstance(scale, Tensor) else scale
            )
            self.squares = _with_those_at_rest(self._tables, self.squares)
            self.squares = [*self.squares, _in_row("grad_norm", before.params, norms)]
        if self.is_shared:
            self.squares = of_whole_tensors(self._core, self._tables, self.squares)

    def join_with_nothing(self) -> None:
        if self.is_shared:
            params = list(self._tables.params())
            zeros = torch.zeros(len(KEYS), len(params), dtype=torch.float64, device=results.CPU)
            of_whole_tensors(self._core, self._tables, [(params, zeros)])


def has_parts(core: Core, has_shards: bool) -> bool:
    """Whether other ranks hold parts of this rank's tensors."""
    return has_shards or _flat_group(core) is not None


def of_whole_tensors(core: Core, tables: Tables, squares: Sequence[Columns]) -> list[Columns]:
    """A collective."""
    table = ranks.Ranks(tables.groups, [], None).add_up(_table_of(tables, squares))
    if (group := _flat_group(core)) is not None:
        table = ranks.add_over(group, table.contiguous())
    return [(list(tables.params()), table)]


def read(core: Core, tables: Tables) -> Statistics:
    outcome = core.status.outcome
    if outcome is None or outcome.squares is None:
        raise RuntimeError(
            "the last step collected no statistics. Pass statistics=True, or set "
            "optimizer.collects_statistics, and then take a step. Under attach or FusedStep, only "
            "the steps that are logged collect them"
        )
    names = core.names(tables)
    grad, update, weight = _table_of(tables, outcome.squares).sqrt().float()
    return {"name": names, "grad_norm": grad, "update_norm": update, "weight_norm": weight}


def _flat_group(core: Core) -> Any:
    """The process group among which a wrapper has cut each parameter into flat pieces, or None."""
    partition = core.partition
    if not (partition and partition.cuts_tensors):
        return None
    return None if core.norm_group is None else ranks.process_group(core.norm_group, "norm_group")


def _table_of(tables: Tables, squares: Sequence[Columns]) -> Tensor:
    return results.table_of(_with_those_at_rest(tables, squares), list(tables.params()))


def _with_those_at_rest(tables: Tables, squares: Sequence[Columns]) -> Sequence[Columns]:
    updated = {id(param) for owners, _ in squares for param in owners}
    resting = [param for param in tables.params() if id(param) not in updated]
    return [*squares, _at_rest(tables, resting)] if resting or not squares else squares


def _at_rest(tables: Tables, params: list[Tensor]) -> Columns:
    """Of parameters that had no gradient, and that the step has therefore not read."""
    weights = [_weights_of(tables, param) for param in params]
    norms = clip.norm_of_each(weights, 2.0, lambda _: "a parameter without a gradient")
    return _in_row("weight_norm", params, norms)


def _in_row(key: str, params: list[Tensor], norms: Tensor) -> Columns:
    squares = norms.new_zeros(len(KEYS), len(params))
    squares[KEYS.index(key)] = norms.square()
    return params, squares


def _weights_of(tables: Tables, param: Tensor) -> Tensor:
    local: Tensor = shards.local_part(param)
    if local.is_meta or not (local.is_floating_point() or local.is_complex()):
        return torch.full((), torch.nan, device=results.CPU)  # such as a quantised layer's
    entry = tables.state.get(param, {})
    for key in formats.MASTER_KEYS & entry.keys():
        local = shards.local_part(masters.read(param, entry[key]))
    return local.detach() if layouts.is_native(local) else local.detach().cpu()
