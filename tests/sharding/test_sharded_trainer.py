"""A Hugging Face Trainer on two ranks. accelerate runs FSDP2 only on GPUs."""

import functools
import os
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

from accelerate.state import AcceleratorState

from fused_optim import FusedAdamW
from fused_optim._optimizers.base import core_of
from fused_optim._state import gpu_room
from fused_optim.integrations.transformers import optimizer_of
from harness import assert_same
from meshes import gathered, offloading_here
from rank_pool import DEVICE
from trainers import assert_follows_the_stock_trainer, llama, trained, trainer_of

pytestmark = pytest.mark.slow

RECIPE = {"master_weights": True, "state_dtype": "int8"}
WAYS = [
    ("cpu", "DDP"),
    *(
        pytest.param("cuda", way, marks=pytest.mark.cuda)
        for way in ("DDP", "FULL_STATE_DICT", "SHARDED_STATE_DICT")
    ),
]


def trainer_for(way, folder, dtype=torch.float32, **arguments):
    AcceleratorState._reset_state(reset_partial_state=True)
    if way != "DDP":
        arguments.update(fsdp="full_shard", fsdp_config={"version": 2, "state_dict_type": way})
    trainer = trainer_of(folder, DEVICE, llama(dtype), **arguments)
    assert (trainer.args.world_size, trainer.is_fsdp_enabled) == (2, way != "DDP")
    return trainer


@mock.patch.dict(os.environ)
def follow_the_stock_trainer(folder, way):
    make = functools.partial(trainer_for, way, folder, save_strategy="no")
    assert_follows_the_stock_trainer(make)


@pytest.mark.parametrize(("device", "way"), WAYS[:3])
def test_attach_follows_the_stock_trainer(ranks, tmp_path, device, way):
    ranks.run(device, 2, follow_the_stock_trainer, tmp_path, way)


@mock.patch.dict(os.environ)
@offloading_here()
def attach_and_resume(folder, way, options):
    def train(output, checkpoint=None):
        trainer = trainer_for(way, folder / output, torch.bfloat16)
        return optimizer_of(trained(trainer, checkpoint, **RECIPE, **options))

    def load_from_the_host(optimizer, saved, load=FusedAdamW.load_state_dict):
        arrays = [array for entry in saved["state"].values() for array in entry.values()]
        assert not any(torch.is_tensor(array) and array.is_cuda for array in arrays)
        load(optimizer, saved)

    unbroken = gathered(train("unbroken"))
    assert unbroken[0]["step"] == 4
    with mock.patch.object(FusedAdamW, "load_state_dict", load_from_the_host):
        resumed = train("resumed", folder / "unbroken/checkpoint-2")
    assert_same(gathered(resumed), unbroken)
    if "offload" in options:
        assert resumed.memory_report()["by_device"].keys() == {"cpu"}


@pytest.mark.parametrize(
    "options",
    [{"offload": "state"}, {"offload": "gradients", "ema_decay": 0.5}, {"optimizer": "muon"}],
    ids=["state", "gradients", "muon"],
)
@pytest.mark.parametrize(("device", "way"), WAYS)
def test_an_attached_trainer_resumes_exactly(ranks, tmp_path, device, way, options):
    ranks.run(device, 2, attach_and_resume, tmp_path, way, options)


@mock.patch.dict(os.environ)
@offloading_here()
def offload_on_one_rank(folder, way, optimizer):
    def train(output, checkpoint=None, **options):
        trainer = trainer_for(way, folder / output)
        return optimizer_of(trained(trainer, checkpoint, optimizer=optimizer, **options))

    resident, is_short = gathered(train("resident", offload=None)), torch.distributed.get_rank()
    memory = {"can_measure": lambda _: True, "forget_peak": lambda _: None}
    memory |= {"capacity": lambda _: 60_000 if is_short else 1e9, "peak_and_now": lambda _: (0, 0)}
    with mock.patch.multiple(gpu_room, **memory):
        unbroken, resumed = train("auto"), train("resumed", folder / "auto/checkpoint-2")
    assert core_of(unbroken).placement.is_split == bool(is_short)
    assert_same(gathered(resumed), gathered(unbroken))
    if optimizer == "adamw":
        torch.testing.assert_close(gathered(unbroken), resident, check_device=False)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(("device", "way"), WAYS)
def test_the_ranks_may_choose_differently_what_to_offload(ranks, tmp_path, device, way, optimizer):
    ranks.run(device, 2, offload_on_one_rank, tmp_path, way, optimizer)


@mock.patch.dict(os.environ)
def resume_without_attach(folder, way, offload):
    def train(output, checkpoint=None):
        trainer = trainer_for(way, folder / output, torch.bfloat16, max_grad_norm=0)
        options = {"lr": 0.01, "max_grad_norm": 1.0, "offload": offload, **RECIPE}
        trainer.optimizer_cls_and_kwargs = FusedAdamW, options
        trainer.train(checkpoint and str(checkpoint))
        return gathered(trainer.optimizer)

    unbroken = train("unbroken")
    assert unbroken[0].keys() >= {"exp_avg_q8v1", "master_low16v1"}
    assert unbroken[0]["step"] == 4
    assert_same(train("resumed", folder / "unbroken/checkpoint-2"), unbroken)


@pytest.mark.parametrize("offload", [None, "state", "gradients"])
@pytest.mark.parametrize(("device", "way"), WAYS[2:])
def test_a_trainer_that_is_given_the_class_resumes_exactly(ranks, tmp_path, device, way, offload):
    ranks.run(device, 2, resume_without_attach, tmp_path, way, offload)
