"""Sums over the ranks that hold the other parts of a step's tensors."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._options.groups import Group, may_get_gradient
from .._options.settings import RankGroup
from .._runtime import cuda_graphs
from .._tensors import shards
from .._tensors.results import index_of

# What a rank gives as its overflow flag when it cannot go on. No sum with other flags changes it.
REFUSAL = -math.inf
# What the flag becomes if replicas have gradients for different parameters.
_DISAGREEMENT = math.inf
REFUSALS = {
    REFUSAL: "another rank refused this step, and its error gives the cause",
    _DISAGREEMENT: "the ranks of replica_group have gradients for different parameters, so they "
    "are no replicas. Reduce the gradients first, as DDP does, or leave out replica_group",
}


class Agreement(NamedTuple):
    norm: Tensor | None  # of all ranks' gradients
    overflow: Tensor  # the sum of all ranks' flags


class Ranks:
    """Every rank must make the same collectives, whichever gradients it has.

    So a collective has a row for every parameter, and there is one for each process group that
    shards any parameter. The overflow flag also crosses the process groups in `replicas`, each of
    which comes with the kind of device that it takes.
    """

    def __init__(
        self,
        groups: list[Group],
        updated: list[Tensor],
        norm_group: RankGroup,
        replicas: Sequence[tuple[Any, str]] = (),
    ) -> None:
        self._replicas = replicas
        self._params = [param for group in groups for param in group["params"]]
        rows = {id(param): row for row, param in enumerate(self._params)}
        self._updated = [rows[id(param)] for param in updated]
        replicated = (p for group in groups if group.get("replicated") for p in group["params"])
        self._replicated = [rows[id(p)] for p in replicated if not shards.is_sharded(p)]
        self._norm_group = None if norm_group is None else process_group(norm_group, "norm_group")

        alike: dict[tuple[int, Any], list[int]] = {}
        for row, param in enumerate(self._params):
            if spec := shards.spec_of(param):
                alike.setdefault((id(spec.mesh), spec.placements), []).append(row)
        self._meshes: list[tuple[Any, list[int]]] = []
        self._absent: list[int] = []  # the rows of the tensors that this rank has no part in
        # The rows that each process group shards, and the kind of device that it takes.
        self._sharded: dict[tuple[Any, str], list[int]] = {}
        for rows_alike in alike.values():
            spec = shards.spec_of(self._params[rows_alike[0]])
            if spec.mesh.get_coordinate() is None:
                self._absent += rows_alike
                continue
            self._meshes.append((spec.mesh, rows_alike))
            for dim, placement in enumerate(spec.placements):
                if not placement.is_replicate():
                    key = (spec.mesh.get_group(dim), spec.mesh.device_type)
                    self._sharded.setdefault(key, []).extend(rows_alike)
        for rows_sharded in self._sharded.values():
            rows_sharded.sort()  # which equal meshes are one object may differ between ranks

    def agree(self, norms: Tensor | None, overflow: Tensor) -> Agreement:
        """The first collectives of a step. Takes the norm of each updated shard, if it needs one.

        Both arguments are float64 tensors on one device, and `overflow` has the shape (1,).
        """
        squares = overflow.new_empty(0) if norms is None else self._table_of(norms.square())
        for (group, device_type), rows in self._sharded.items():
            index = slice(0) if norms is None else index_of(rows, squares.device)
            summed = _all_reduce(torch.cat([overflow, squares[index]]), group, device_type)
            overflow, squares[index] = summed[:1], summed[1:]
        for group, device_type in self._replicas:
            overflow = self._compare_replicas(overflow, group, device_type)
        if self._norm_group is None:
            return Agreement(None if norms is None else squares.sum().sqrt(), overflow[0])

        own = squares.sum() if norms is None else self._own_share(squares)
        total = add_over(self._norm_group, torch.cat([overflow, own.reshape(1)]))
        return Agreement(None if norms is None else total[1].sqrt(), total[0])

    def total(self, table: Tensor) -> Tensor:
        """The sum of each row over the parameters of all ranks of norm_group."""
        return add_over(self._norm_group, self._own_share(table))

    def _own_share(self, table: Tensor) -> Tensor:
        """The last dimension has a number for each parameter, which other ranks may have too."""
        members = set(dist.get_process_group_ranks(self._norm_group))
        for mesh, rows in self._meshes:
            sharers = members.intersection(mesh.mesh.flatten().tolist())
            table[..., index_of(rows, table.device)] /= len(sharers)
        if self._replicated:
            table[..., index_of(self._replicated, table.device)] /= len(members)
        if self._absent:
            table[..., index_of(self._absent, table.device)] = 0
        return table.sum(-1)

    def lacks_a_replicated_gradient(self) -> bool:
        if not self._replicas or cuda_graphs.is_running():
            return False
        trained = sum(may_get_gradient(p) and not shards.is_sharded(p) for p in self._params)
        return len(self._plain_rows()) < trained

    def add_up(self, table: Tensor) -> Tensor:
        """Turns a column of sums for each parameter's shard into those of the whole tensors."""
        for (group, device_type), columns in self._sharded.items():
            index = index_of(columns, table.device)
            table[:, index] = _all_reduce(table[:, index].contiguous(), group, device_type)
        return table

    def has_any_failed(self, has_failed: bool) -> bool:
        """Whether any rank of the parameters' meshes has failed, replicas included. It waits."""
        flag = torch.tensor(float(has_failed), device="cpu")
        for mesh in dict.fromkeys(mesh for mesh, _ in self._meshes):
            for group in mesh.get_all_groups():
                flag = _all_reduce(flag, group, mesh.device_type)
        return bool(flag)

    def _plain_rows(self) -> list[int]:
        return [row for row in self._updated if not shards.is_sharded(self._params[row])]

    def _compare_replicas(self, flag: Tensor, group: Any, device_type: str) -> Tensor:
        """Adds up the flags. The ranks' checksums of their updated rows must have no variance."""
        checksum = zlib.crc32(str(self._plain_rows()).encode()) % 2**20  # so that sums are exact
        own = torch.cat([flag, flag.new_full((1,), checksum), flag.new_full((1,), checksum**2)])
        flag, total, squares = _all_reduce(own, group, device_type).split(1)
        differs = total * total != squares * dist.get_world_size(group)
        return flag.masked_fill(differs & (flag != REFUSAL), _DISAGREEMENT)

    def _table_of(self, sums: Tensor) -> Tensor:
        table = sums.new_zeros(len(self._params))
        table[index_of(self._updated, sums.device)] = sums
        return table


def add_over(group: Any, values: Tensor) -> Tensor:
    """The sum over a process group that no mesh describes. It may overwrite `values`."""
    return _all_reduce(values, group, device_type_for(group))


def device_type_for(group: Any) -> str:
    """Where a process group that no mesh describes takes its tensors."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    on_cpu = accelerator is None or dist.get_backend(group) in ("gloo", "mpi")
    return "cpu" if on_cpu else str(accelerator)


def process_group(given: RankGroup, keyword: str) -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{keyword} needs torch.distributed.init_process_group to have run")
    return dist.group.WORLD if given == "world" else given


def _all_reduce(values: Tensor, group: Any, device_type: str) -> Tensor:
    """Returns the sum over the group, and may overwrite `values`."""
    sent = values if values.device.type == device_type else values.to(device_type)
    dist.all_reduce(sent, group=group)
    return sent.to(values.device)
