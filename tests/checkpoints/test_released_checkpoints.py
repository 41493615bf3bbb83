"""Pickles and distributed checkpoints that an earlier release wrote load, and training goes on."""

import pickle

import pytest
import torch

from checkpoints import sharded, whole_objects
from fused_optim import GradScaler
from harness import assert_same


def fixture(name):
    return torch.load(whole_objects.FOLDER / f"{name}.pt", weights_only=True)


NAMES = [
    pytest.param(name, marks=[pytest.mark.compiler] if name == "rule" else [])
    for name in whole_objects.RECIPES
]


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_optimizer_steps_as_it_would_have(name):
    saved = fixture(name)
    released = pickle.loads(saved["pickle"])
    made_today = whole_objects.RECIPES[name]([torch.ones(2, 2), torch.ones(2)])
    assert type(released) is type(made_today)
    for optimizer in (pickle.loads(pickle.dumps(released)), released):
        weights = whole_objects.go_on(optimizer, whole_objects.params_in(optimizer))
        assert_same(weights, saved["next weights"])


def test_a_pickled_scaler_keeps_its_scale_and_its_count_of_good_steps():
    scaler = pickle.loads(fixture("GradScaler")["pickle"])
    assert (type(scaler), scaler.get_scale()) == (GradScaler, 32)
    assert whole_objects.scaled_step(scaler, 1.0).tolist() == [0.75, 0.75]
    assert scaler.get_scale() == 64


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_folder_with_masters_resumes_in_one_process():
    unbroken, resumed = sharded.untrained(False), sharded.untrained(False)
    sharded.train(*unbroken, range(sharded.SAVED_STEPS + 2))
    sharded.resume(*resumed)
    sharded.train(*resumed, range(sharded.SAVED_STEPS, sharded.SAVED_STEPS + 2))
    assert_same(resumed[1], unbroken[1])
    assert all(entry["master_low16v1"].any() for entry in resumed[1].state.values())
