"""The ways in which torch and the trainers save and load a sharded optimizer.

Each way is a pair of functions of a model, an optimizer and a path.
"""

import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from fused_optim.distributed import load_optimizer
from rank_pool import DEVICE

FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)


def save_sharded(model, optimizer, path, options=None):
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"optimizer": state}, checkpoint_id=path)


def load_sharded(model, optimizer, path, options=None):
    loaded = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(loaded, checkpoint_id=path)
    set_optimizer_state_dict(model, optimizer, loaded["optimizer"], options=options)


def save_in_the_background(model, optimizer, path, **options):
    """The step that follows must not reach the checkpoint."""
    state = get_optimizer_state_dict(model, optimizer)
    saving = dcp.async_save({"optimizer": state}, checkpoint_id=path, **options)
    for entry in optimizer.state.values():
        for array in entry.values():
            array.zero_()
    saving.result()


def save_through_a_stager(model, optimizer, path):
    """As torchtitan does."""
    stager = DefaultStager(StagingOptions(False, False, False, False))
    save_in_the_background(model, optimizer, path, async_stager=stager)
    stager.close()


def save_the_object(model, optimizer, path):
    dcp.save({"optimizer": optimizer}, checkpoint_id=path)


def load_the_object(model, optimizer, path):
    optimizer.init_state()
    dcp.load({"optimizer": optimizer}, checkpoint_id=path)


def save_full(model, optimizer, path):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    if dist.get_rank() == 0:
        torch.save(state, path)
    dist.barrier()


def load_full(model, optimizer, path, broadcast=False):
    state = torch.load(path, weights_only=True) if dist.get_rank() == 0 or not broadcast else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    set_optimizer_state_dict(model, optimizer, state, options=options)


def load_whole(model, optimizer, path):
    optimizer.load_state_dict(torch.load(path, weights_only=True))


def by_accelerate(kind):
    def call(name, model, optimizer, path):
        import accelerate.utils

        state = accelerate.PartialState(cpu=DEVICE == "cpu")
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
        getattr(accelerate.utils, name)(plugin, state, optimizer, model, path)
        dist.barrier()

    return [functools.partial(call, f"{verb}_fsdp_optimizer") for verb in ("save", "load")]


WAYS = {
    "sharded": (save_sharded, load_sharded),
    "flattened": [functools.partial(f, options=FLATTENED) for f in (save_sharded, load_sharded)],
    "asynchronous": (save_in_the_background, load_sharded),
    "staged": (save_through_a_stager, load_sharded),
    "object": (save_the_object, load_the_object),
    "full": (save_full, load_full),
    "broadcast": (save_full, functools.partial(load_full, broadcast=True)),
    "whole": (save_full, load_whole),
    "accelerate-sharded": by_accelerate("SHARDED_STATE_DICT"),
    "accelerate-full": by_accelerate("FULL_STATE_DICT"),
    "load_optimizer": (save_sharded, load_optimizer),
    "load_optimizer-flattened": (
        functools.partial(save_sharded, options=FLATTENED),
        load_optimizer,
    ),
    "load_optimizer-object": (save_the_object, load_optimizer),
}
