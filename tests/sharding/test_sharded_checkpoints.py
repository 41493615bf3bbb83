"""Every format, saved on two ranks in every way, resumes on three and on one with the same bits."""

import copy
import functools
import itertools
import os
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from ways import WAYS, load_sharded, save_full, save_sharded

from fused_optim import CPUAdamW, FusedAdamW, FusedSGD
from fused_optim._checkpoint.folder import Folder
from fused_optim.distributed import load_optimizer
from harness import ADAMW, LION, MODES, assert_converted, assert_same, params_of, through_a_file
from host_offload import offloading_cpu_parameters
from meshes import (
    gathered,
    give_known_gradients,
    grid,
    placed_like,
    row,
    step_on_known_gradients,
    whole,
)
from rank_pool import DEVICE

pytestmark = pytest.mark.slow

_SPLIT = {"offload": {"gpu_state_bytes": 20_000}}
FORMATS = {
    "plain": (torch.float32, {}),
    **MODES,
    "split-between-devices": (torch.bfloat16, {**MODES["master-int8"][1], **_SPLIT}),
}
offloading_here = offloading_cpu_parameters()


def network(dtype, columns=64):
    """Under int8 it has 8-bit, bfloat16 and float32 state. Shards are uneven, and some empty."""
    torch.manual_seed(0)
    sizes = [(columns, 67), (67, 65), (65, 1)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes)).to(DEVICE, dtype)


def sharded(dtype, columns=64, **options):
    return fully_shard(network(dtype, columns), mesh=row()[0], **options)


def trained(name, steps, make=sharded):
    dtype, options = FORMATS[name]
    model = make(dtype)
    step_on_known_gradients(optimizer := ADAMW(model.parameters(), **options), range(steps))
    return model, optimizer


@functools.cache
def unbroken(name, steps):
    return gathered(trained(name, steps)[1])


def untrained(name, make=sharded):
    """It has the weights of the saved run, and no state."""
    model, optimizer = trained(name, 0, make)
    for param, saved in zip(model.parameters(), unbroken(name, 2), strict=True):
        param.detach().copy_(placed_like(param, saved["weights"]))
    optimizer.param_groups[0]["lr"] = 1.0
    return model, optimizer


@offloading_here
def save(way, folder):
    for name in FORMATS:
        WAYS[way][0](*trained(name, 2), folder / name)


@offloading_here
def resume(way, folder):
    for name in FORMATS:
        model, optimizer = untrained(name)
        WAYS[way][1](model, optimizer, folder / name)
        assert all(
            type(v) in (torch.Tensor, DTensor) for e in optimizer.state.values() for v in e.values()
        )
        step_on_known_gradients(optimizer, range(2, 4))
        assert_same(gathered(optimizer), unbroken(name, 4))


@pytest.mark.parametrize("way", WAYS)
def test_every_format_resumes_on_other_numbers_of_ranks(ranks, device, way, tmp_path):
    if way.startswith("accelerate"):
        pytest.importorskip("accelerate")
    ranks.run(device, 2, save, way, tmp_path)
    for count in (3, 1):
        ranks.run(device, count, resume, way, tmp_path)


@offloading_here
def fit_with_lightning(folder, is_distributed, steps):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.model = fully_shard(network(dtype), mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.model(batch.to(dtype)).sum()

        def on_before_optimizer_step(self, optimizer):
            give_known_gradients(self.parameters(), self.global_step)

        def configure_optimizers(self):
            self.optimizer = ADAMW(self.parameters(), **options)
            return self.optimizer

        def on_train_end(self):
            assert_same(gathered(self.optimizer), unbroken(name, steps))
            if steps == 2:
                self.trainer.save_checkpoint(folder / name)

    size = dist.get_world_size()
    for name, (dtype, options) in FORMATS.items():  # noqa: B007
        trainer = lightning.Trainer(
            strategy=ModelParallelStrategy(size, 1, save_distributed_checkpoint=is_distributed),
            accelerator=DEVICE,
            devices=1,
            num_nodes=size,
            max_steps=steps,
            barebones=True,
        )
        batches = torch.utils.data.DataLoader(torch.zeros(12, 64))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer.fit(Module(), batches, ckpt_path=folder / name if steps > 2 else None)
        assert trainer.global_step == steps


@pytest.mark.parametrize("is_distributed", [True, False], ids=["sharded", "full"])
def test_every_format_resumes_in_lightning(ranks, device, is_distributed, tmp_path):
    pytest.importorskip("lightning")
    for count, steps in ((2, 2), (3, 4)):
        ranks.run(device, count, fit_with_lightning, tmp_path, is_distributed, steps)


def with_fsdps_own_offload(folder):
    policy = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    make = functools.partial(sharded, offload_policy=policy)
    for way in ("sharded", "broadcast", "load_optimizer"):
        WAYS[way][0](*trained("master-int8", 2, make), folder / way)
        WAYS[way][1](*(pair := untrained("master-int8", make)), folder / way)
        assert_same(gathered(pair[1]), unbroken("master-int8", 2))


def the_state_dict_is_no_copy(folder):
    model, optimizer = trained("master-int8", 2)
    live, saved = optimizer.state[model[0].weight], optimizer.state_dict()["state"][0]
    for key in live.keys() - {"step", "random_id_philoxv1"}:
        assert saved[key].to_local().data_ptr() == live[key].to_local().data_ptr()
    save_sharded(model, optimizer, folder)
    describe, prefix = Folder(folder).describe, "optimizer.state.0.weight."
    assert describe(prefix + "exp_avg_q8v1") == ((67, 64), torch.uint8)
    assert describe(prefix + "exp_avg_q8v1_scales") == ((67, 2), torch.int16)
    assert describe(prefix + "master_low16v1") == ((67, 64), torch.int16)

    # Each rank may also keep its own file, or a copy.
    for copied in (through_a_file, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))):
        _, resumed = untrained("master-int8")
        resumed.load_state_dict(copied(optimizer.state_dict()))
        assert_same(gathered(resumed), gathered(optimizer))


def some_parameters_are_not_sharded(folder):
    def partly(dtype):
        model = network(dtype)
        fully_shard(model[1], mesh=row()[0])
        return model

    model, optimizer = trained("master-int8", 2, partly)
    save_full(model, optimizer, folder / "full")
    model, resumed = untrained("master-int8", partly)
    WAYS["broadcast"][1](model, resumed, folder / "full")
    assert_same(gathered(resumed), gathered(optimizer))


def plain_buffers(optimizer):
    state = optimizer.torch_state_dict()["state"]
    return [{key: whole(value) for key, value in state[index].items()} for index in sorted(state)]


def by_columns(dtype):
    def cut(param):
        return Shard(1) if param.shape == (67, 64) else Shard(0)

    return sharded(dtype, shard_placement_fn=cut)


@offloading_here
def load_optimizer_converts(folder):
    """Between all formats, and between no sharding and two kinds of it."""
    makers = [sharded, network, by_columns]
    names = ["plain", "master-int8", "stochastic-bf16", "master-int4"]
    for at, (name, make) in enumerate((name, make) for name in names for make in makers):
        model, saver = trained(name, 2, make)
        save_sharded(model, saver, folder / str(at))
        expected = plain_buffers(saver)
        for index, other in enumerate([*names, "offloaded-to-gpu"]):
            model, loader = trained(other, at % 2, makers[(at + index) % 3])
            load_optimizer(model, loader, folder / str(at))
            assert_converted(plain_buffers(loader), expected, FORMATS[other][1].get("state_dtype"))
            step_on_known_gradients(loader, [2])


def loading_holds_no_second_copy(folder):
    """Of the old arrays, those read and the new ones, about one set is alive at any time."""
    model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(64, 64, False) for _ in range(20))))
    step_on_known_gradients(optimizer := FusedAdamW(model.parameters()), [0])
    save_sharded(model, optimizer, folder)
    arrays, most, read_into = weakref.WeakValueDictionary(), [], Folder.read_into

    def count_the_living(self, name, target):
        in_use = [value for entry in optimizer.state.values() for value in entry.values()]
        arrays.update({id(a._local_tensor): a._local_tensor for a in (*in_use, target) if a.ndim})
        most.append(len(arrays))
        return read_into(self, name, target)

    old = (value for entry in optimizer.state.values() for value in entry.values())
    arrays.update({id(a._local_tensor): a._local_tensor for a in old if a.ndim})
    with mock.patch.object(Folder, "read_into", count_the_living):
        load_optimizer(model, optimizer, folder)
    assert len(most) == 40
    assert max(most) <= 40 + 4


def a_trainers_own_state_and_tied_weights_come_along(folder):
    def tied(dtype):
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(2))).to(dtype)
        model[1].weight = model[0].weight
        return fully_shard(model, mesh=row()[0])

    model, saver = trained("master-int8", 1, tied)
    own = {"seen": 3, "history": {"norms": torch.arange(4.0)}}
    saver.state[model[0].weight].update(own)
    saver.param_groups[0]["schedule"] = {"phase": "warm"}
    save_sharded(model, saver, folder)
    model, loader = trained("master-int8", 0, tied)
    load_optimizer(torch.compile(model, backend="eager"), loader, folder)
    assert_same({key: loader.state[model[0].weight][key] for key in own}, own)
    assert loader.param_groups[0]["schedule"] == {"phase": "warm"}


def an_unsharded_model_resumes(folder):
    """dcp.load does where the formats are the same, and load_optimizer does for 8-bit state too."""

    def aligned(dtype):
        return network(dtype)[::2]

    def cut(dtype):
        return fully_shard(aligned(dtype), mesh=row()[0])

    for name, load in (("master-bf16", load_sharded), ("master-int8", load_optimizer)):
        for index, (saving, loading) in enumerate([(cut, aligned), (aligned, cut)]):
            model, saver = trained(name, 2, saving)
            save_sharded(model, saver, path := folder / f"{name}{index}")
            model, loader = trained(name, 0, loading)
            for param, saved in zip(*map(params_of, (loader, saver)), strict=True):
                param.detach().copy_(placed_like(param, whole(saved)))
            load(model, loader, path)
            for optimizer in (saver, loader):
                step_on_known_gradients(optimizer, range(2, 4))
            assert_same(gathered(loader), gathered(saver))


def torchs_checkpoints_are_converted(folder):
    for theirs, ours, options in (
        (torch.optim.SGD, FusedSGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.AdamW, FusedAdamW, {"betas": (0.8, 0.9)}),
    ):
        model = sharded(torch.float32)
        step_on_known_gradients(saver := theirs(model.parameters(), lr=0.1, **options), range(2))
        save_sharded(model, saver, path := folder / theirs.__name__)
        twin = sharded(torch.bfloat16)
        loader = ours(twin.parameters(), master_weights=True)
        load_optimizer(twin, loader, path)
        for param, saved in zip(twin.parameters(), model.parameters(), strict=True):
            loader.set_master_weight(param, saved)
        for saved, entry in zip(params_of(saver), plain_buffers(loader), strict=True):
            assert_same(entry, {key: whole(value) for key, value in saver.state[saved].items()})

        give_known_gradients(twin.parameters(), 2)
        for param, saved in zip(twin.parameters(), model.parameters(), strict=True):
            saved.grad = param.grad.float()
        saver.step()
        loader.step()
        masters = [whole(loader.master_weight(param)) for param in twin.parameters()]
        torch.testing.assert_close(masters, [whole(param) for param in model.parameters()])


def two_spellings_of_masters_share_a_checkpoint(folder):
    makers = [CPUAdamW, functools.partial(FusedAdamW, master_weights=True)]
    for way in ("sharded", "flattened"):
        for index, (saving, loading) in enumerate([makers, makers[::-1]]):
            model = sharded(torch.bfloat16)
            step_on_known_gradients(saver := saving(model.parameters()), range(2))
            WAYS[way][0](model, saver, path := folder / f"{way}{index}")
            WAYS[way][1](model, loader := loading(model.parameters()), path)
            assert_same(gathered(loader), gathered(saver))


def a_folder_that_does_not_fit_changes_nothing(folder):
    model, optimizer = trained("master-int8", 2)
    lion = LION(model.parameters())
    wider, deeper = sharded(torch.bfloat16, 96), sharded(torch.bfloat16)
    deeper.append(torch.nn.Linear(1, 1))
    halves = [{"params": model[0].parameters()}, {"params": model[1:].parameters()}]
    misfits = {
        "lacks": (model, lion),
        r"has shape \(67, 96\)": (wider, FusedAdamW(wider.parameters())),
        "'3.bias', which the optimizer's group lacks": (deeper, FusedAdamW(deeper.parameters())),
        "no parameter '1.weight'": (model, FusedAdamW(model[0].parameters())),
        "2 parameter groups": (model, FusedAdamW(halves)),
        "cut short": (model, optimizer),
    }
    before = copy.deepcopy(gathered(optimizer))
    for index, (message, (owner, saver)) in enumerate(misfits.items()):
        saver.init_state()
        save_sharded(owner, saver, path := folder / str(index))
        if message == "cut short" and dist.get_rank() == 0:
            os.truncate(path / "__1_0.distcp", 100)
        dist.barrier()
        with pytest.raises(ValueError, match=message):
            load_optimizer(model, optimizer, path)
    with pytest.raises(ValueError, match=r"key='optim'; it has \['optimizer'\]"):
        load_optimizer(model, optimizer, folder / "0", key="optim")

    save_sharded(*trained("master-int8", 1), folder / "good")
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"no \.metadata|another rank"):
        load_optimizer(model, optimizer, folder / ("absent" if dist.get_rank() else "good"))
    assert_same(gathered(optimizer), before)
    step_on_known_gradients(optimizer, range(2, 4))
    assert_same(gathered(optimizer), unbroken("master-int8", 4))


def a_checkpoint_before_the_first_step_counts_none(folder):
    model, optimizer = trained("master-int8", 0)
    optimizer.init_state()
    state = {"app": {"optim": get_optimizer_state_dict(model, optimizer)}}
    dcp.save(state, checkpoint_id=folder)
    _, resumed = pair = trained("master-int8", 0)
    load_optimizer(*pair, str(folder), key="app.optim")
    for each in (optimizer, resumed):
        step_on_known_gradients(each, range(2))
        assert_same(gathered(each), unbroken("master-int8", 2))


@pytest.mark.parametrize(
    "scenario",
    [
        with_fsdps_own_offload,
        the_state_dict_is_no_copy,
        some_parameters_are_not_sharded,
        load_optimizer_converts,
        loading_holds_no_second_copy,
        a_trainers_own_state_and_tied_weights_come_along,
        an_unsharded_model_resumes,
        torchs_checkpoints_are_converted,
        two_spellings_of_masters_share_a_checkpoint,
        a_folder_that_does_not_fit_changes_nothing,
        a_checkpoint_before_the_first_step_counts_none,
    ],
)
def test_on_two_ranks(ranks, device, scenario, tmp_path):
    ranks.run(device, 2, scenario, tmp_path)


def from_tensor_parallelism_to_hsdp(folder):
    mesh, outer, inner = grid()

    def layers(dtype):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 68)).to(dtype)

    def parallel(dtype):
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        return fully_shard(parallelize_module(layers(dtype), inner, plan), mesh=outer)

    makers = [parallel, lambda dtype: fully_shard(layers(dtype), mesh=mesh)]
    ways = ("sharded", "broadcast", "load_optimizer")
    for way, mode in itertools.product(ways, ("master-int8", "master-int4")):
        for index, (saving, loading) in enumerate([makers, makers[::-1]]):
            model, saver = trained(mode, 2, saving)
            WAYS[way][0](model, saver, path := folder / f"{way}{mode}{index}")
            WAYS[way][1](*(pair := trained(mode, 0, loading)), path)
            loaded, saved = ([{**e, "weights": 0} for e in gathered(o)] for o in (pair[1], saver))
            assert_same(loaded, saved)


def test_on_a_grid(ranks, device, tmp_path):
    ranks.run(device, 4, from_tensor_parallelism_to_hsdp, tmp_path)
