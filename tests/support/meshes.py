"""What the scenarios that run on several ranks share."""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from fused_optim._state import staging
from harness import params_of
from host_offload import offloading_cpu_parameters
from rank_pool import DEVICE


@functools.cache
def row():
    """A mesh of all the ranks, this rank, and their number."""
    size = dist.get_world_size()
    return init_device_mesh(DEVICE, (size,)), dist.get_rank(), size


@functools.cache
def grid():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("outer", "inner"))
    return mesh, mesh["outer"], mesh["inner"]


@contextlib.contextmanager
def offloading_here():
    """Offloads CPU parameters too, in chunks so small that shards are cut into pieces."""
    with (
        offloading_cpu_parameters(),
        mock.patch.object(staging, "CHUNK_BYTES", dict.fromkeys(staging.CHUNK_BYTES, 1 << 14)),
        mock.patch.object(staging, "_host_rings", type(staging._host_rings)()),
    ):
        yield


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu()
    tensor = tensor.detach().to(DEVICE)
    if [type(each) for each in tensor.placements] == [_StridedShard]:
        return _joined_by_index(tensor)
    carried = tensor.int() if tensor.dtype == torch.int16 else tensor
    return carried.full_tensor().to("cpu", tensor.dtype)


def _joined_by_index(tensor):
    """torch 2.11 cannot gather a strided shard of a row of ranks."""
    indices = torch.arange(tensor.numel()).view(tensor.shape)
    own = distribute_tensor(indices, tensor.device_mesh, tensor.placements, src_data_rank=None)
    pairs, values = [None] * row()[2], torch.empty(tensor.shape, dtype=tensor.dtype)
    dist.all_gather_object(pairs, (own.to_local().cpu(), tensor.to_local().cpu()))
    for places, part in pairs:
        values.view(-1)[places] = part
    return values


def placed_like(param, tensor):
    """A copy of a tensor that every rank has whole."""
    tensor = tensor.to(param.dtype, copy=True)
    if isinstance(param, DTensor):
        tensor = distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
    return tensor.to(param.device)


def give_known_gradients(params, step):
    generator = torch.Generator().manual_seed(step)
    for param in params:
        param.grad = placed_like(param, torch.randn(param.shape, generator=generator))


def step_on_known_gradients(optimizer, steps):
    for step in steps:
        give_known_gradients(params_of(optimizer), step)
        optimizer.step()
        optimizer.zero_grad()


def gathered(optimizer):
    """All its weights and state, whole. Scales are flat, as those of a plain tensor are."""
    return [
        {
            "weights": whole(param),
            **{
                key: whole(value).flatten() if key.endswith("scales") else whole(value)
                for key, value in optimizer.state.get(param, {}).items()
            },
        }
        for param in params_of(optimizer)
    ]
