"""Sums over the ranks that hold the other parts of a step's tensors."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._options.groups import Group
from .._options.settings import NormGroup
from .._runtime import cuda_graphs
from .._tensors import shards


class Ranks:
    """Every rank must make the same collectives, whichever gradients it has.

    So a collective has a row for every parameter, and there is one for each process group that
    shards any parameter.
    """

    def __init__(self, groups: list[Group], updated: list[Tensor], norm_group: NormGroup) -> None:
        self._params = [param for group in groups for param in group["params"]]
        rows = {id(param): row for row, param in enumerate(self._params)}
        self._updated = [rows[id(param)] for param in updated]
        self._norm_group = None if norm_group is None else _process_group(norm_group)

        alike: dict[tuple[int, Any], list[int]] = {}
        for row, param in enumerate(self._params):
            if spec := shards.spec_of(param):
                alike.setdefault((id(spec.mesh), spec.placements), []).append(row)
        self._meshes: list[tuple[Any, list[int]]] = []
        # The rows that each process group shards, and the kind of device that it takes.
        self._sharded: dict[tuple[Any, str], list[int]] = {}
        for rows_alike in alike.values():
            spec = shards.spec_of(self._params[rows_alike[0]])
            if spec.mesh.get_coordinate() is None:  # this rank has no part in it
                continue
            self._meshes.append((spec.mesh, rows_alike))
            for dim, placement in enumerate(spec.placements):
                if not placement.is_replicate():
                    key = (spec.mesh.get_group(dim), spec.mesh.device_type)
                    self._sharded.setdefault(key, []).extend(rows_alike)

    def add_up(self, sums: Tensor) -> Tensor:
        """Takes a row of sums for each updated shard, and gives those of its whole tensor."""
        return self._table_of(sums)[_on(sums.device, self._updated)]

    def norm(self, norms: Tensor) -> Tensor:
        """Takes the norm of each updated shard, and gives the norm of all ranks' gradients."""
        squares = self._table_of(norms.square())
        if self._norm_group is None:
            return squares.sum().sqrt()
        members = set(dist.get_process_group_ranks(self._norm_group))
        for mesh, rows in self._meshes:  # each rank of a mesh now has its tensors' whole sums
            sharers = members.intersection(mesh.mesh.flatten().tolist())
            squares[_on(squares.device, rows)] /= len(sharers)
        return self.over_norm_group(squares.sum()).sqrt()

    def over_norm_group(self, value: Tensor) -> Tensor:
        if self._norm_group is None:
            return value
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        on_cpu = accelerator is None or dist.get_backend(self._norm_group) in ("gloo", "mpi")
        return _all_reduce(value, self._norm_group, "cpu" if on_cpu else str(accelerator))

    def _table_of(self, sums: Tensor) -> Tensor:
        table = sums.new_zeros(len(self._params), *sums.shape[1:])
        table[_on(sums.device, self._updated)] = sums
        for (group, device_type), rows in self._sharded.items():
            index = _on(sums.device, rows)
            table[index] = _all_reduce(table[index], group, device_type)
        return table


def _process_group(norm_group: NormGroup) -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("norm_group needs torch.distributed.init_process_group to have run")
    return dist.group.WORLD if norm_group == "world" else norm_group


def _all_reduce(values: Tensor, group: Any, device_type: str) -> Tensor:
    """Returns the sum over the group, and may overwrite `values`."""
    sent = values if values.device.type == device_type else values.to(device_type)
    dist.all_reduce(sent, group=group)
    return sent.to(values.device)


def _on(device: torch.device, rows: list[int]) -> Tensor | slice:
    """An index of those rows, made without waiting for the GPU."""
    if rows and rows == list(range(rows[0], rows[0] + len(rows))):
        return slice(rows[0], rows[0] + len(rows))
    cuda_graphs.refuse("a norm across ranks of parameters that are sharded in several ways")
    return torch.tensor(rows, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
