"""torch.distributed. Each scenario of scenarios.py runs on every rank."""

import warnings

import pytest
import torch

from harness import ADAMW, give_grads, parameters
from rank_pool import RankPool

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # from importing torch.distributed.optim
    import scenarios

pytestmark = pytest.mark.slow

GPUS = pytest.param("cuda", min(torch.cuda.device_count(), 3), marks=pytest.mark.cuda, id="gpus")


def name_of(scenario):
    return scenario.__name__


@pytest.fixture(scope="module")
def ranks():
    yield (pool := RankPool())
    pool.stop()


@pytest.mark.parametrize("scenario", scenarios.ON_A_ROW, ids=name_of)
@pytest.mark.parametrize(("device", "count"), [("cpu", 2), ("cpu", 3), GPUS])
def test_on_a_row_of_ranks(ranks, device, count, scenario):
    ranks.run(device, count, scenario)


@pytest.mark.parametrize("scenario", scenarios.ON_A_GRID, ids=name_of)
def test_on_a_grid_of_ranks(ranks, scenario):
    ranks.run("cpu", 4, scenario)


def test_the_released_folder_resumes_on_three_ranks(ranks):
    ranks.run("cpu", 3, scenarios.resume_the_released_folder)


def test_a_checkpoint_resumes_on_other_numbers_of_ranks(ranks, device, tmp_path):
    saving, *resuming = (3, 2, 1) if device == "cpu" else (min(torch.cuda.device_count(), 3), 1)
    ranks.run(device, saving, scenarios.save, tmp_path)
    for count in resuming:
        ranks.run(device, count, scenarios.resume, tmp_path)


def test_a_norm_group_that_cannot_be_used():
    with pytest.raises(ValueError, match="norm_group"):
        ADAMW(parameters(), norm_group="all")
    optimizer = ADAMW(params := parameters(), norm_group="world", max_grad_norm=1.0)
    give_grads(params)
    with pytest.raises(RuntimeError, match="init_process_group"):
        optimizer.step()
    assert not optimizer.state
