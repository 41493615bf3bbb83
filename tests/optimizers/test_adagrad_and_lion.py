"""What these two have to do with other libraries. The shared tests cover the rest."""

import pytest
import torch

from fused_optim import FusedAdagrad, FusedLion
from harness import assert_same, clones, parameters, params_of, step_together, through_a_file


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3, "maximize": True},
    ],
)
def test_adagrad_gives_torchs_results_and_swaps_checkpoints(device, options):
    params = [*parameters(device), *parameters(device, torch.complex64)]
    theirs, ours = torch.optim.Adagrad(params, **options), FusedAdagrad(clones(params), **options)
    step_together(theirs, ours, steps=3)
    resumed, back = FusedAdagrad(clones(params)), torch.optim.Adagrad(clones(params))
    resumed.load_state_dict(through_a_file(theirs.state_dict()))
    back.load_state_dict(through_a_file(ours.state_dict()))
    step_together(theirs, ours, resumed, back, steps=2)
    for optimizer in (ours, resumed, back):
        torch.testing.assert_close(params_of(optimizer), params)


def test_lion_takes_a_checkpoint_that_has_no_count(device):
    unbroken = FusedLion(parameters(device))
    step_together(unbroken)
    saved = through_a_file(unbroken.state_dict())
    for entry in saved["state"].values():
        del entry["step"]
    resumed = FusedLion(clones(params_of(unbroken)))
    resumed.load_state_dict(saved)
    step_together(unbroken, resumed)
    assert_same(resumed, unbroken)
