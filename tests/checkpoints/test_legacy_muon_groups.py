"""Checkpoints that have the groups of release 0.2.0's muon_groups resume exactly."""

import functools
import pickle

import pytest
import torch

from checkpoints.earlier_defaults import FOLDER, SAVED_STEPS, muon, untrained
from checkpoints.sharded import train
from fused_optim import muon_groups
from fused_optim.distributed import load_optimizer
from harness import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

LEGACY = functools.partial(muon_groups, legacy_groups=True)


@pytest.fixture
def saved():
    return torch.load(FOLDER / "muon.pt", weights_only=True)


def from_the_state_dict(model, optimizer, saved):
    optimizer.load_state_dict(saved["state dict"])


def from_the_folder(model, optimizer, saved):
    load_optimizer(model, optimizer, FOLDER / "muon")


@pytest.mark.parametrize("load", [from_the_state_dict, from_the_folder])
def test_the_next_step_is_the_releases(load, saved):
    optimizer = muon(model := untrained(), LEGACY, master_weights=False)
    load(model, optimizer, saved)
    model.load_state_dict(saved["model"])
    train(model, optimizer, [SAVED_STEPS])
    assert_same(model.state_dict(), saved["next model"])


@pytest.mark.parametrize("load", [from_the_state_dict, from_the_folder])
def test_todays_groups_refuse_it(load, saved):
    optimizer = muon(model := untrained(), master_weights=False)
    with pytest.raises(ValueError, match=r"parameter groups.* legacy_groups=True"):
        load(model, optimizer, saved)
    assert not optimizer.state


def test_a_pickle_keeps_its_groups(saved):
    model, optimizer = pickle.loads(saved["pickle"])
    train(model, optimizer, [SAVED_STEPS])
    assert_same(model.state_dict(), saved["next model"])


def test_a_saved_schedule_keeps_the_rate_that_adamw_had():
    def scheduled(**adamw):
        optimizer = muon(untrained(), functools.partial(LEGACY, **adamw), master_weights=False)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    # In that release, AdamW took Muon's rate.
    released, (optimizer, schedule) = scheduled(lr=0.02), scheduled()
    optimizer.load_state_dict(released[0].state_dict())
    schedule.load_state_dict(released[1].state_dict())
    optimizer.step()
    schedule.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.01]
