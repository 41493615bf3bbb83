"""torch.distributed. Each scenario of scenarios.py runs on every rank."""

import warnings

import pytest

from harness import ADAMW, give_grads, parameters

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # from importing torch.distributed.optim
    import scenarios

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scenario", scenarios.ON_A_ROW)
@pytest.mark.parametrize("count", [2, 3])
def test_on_a_row_of_ranks(ranks, device, count, scenario):
    ranks.run(device, count, scenario)


@pytest.mark.parametrize("by_load_optimizer", [False, True])
def test_the_released_folder_resumes_on_three_ranks(ranks, by_load_optimizer):
    ranks.run("cpu", 3, scenarios.resume_the_released_folder, by_load_optimizer)


@pytest.mark.parametrize("scenario", scenarios.ON_A_GRID)
def test_on_a_grid_of_ranks(ranks, device, scenario):
    ranks.run(device, 4, scenario)


def test_a_norm_group_that_cannot_be_used():
    with pytest.raises(ValueError, match="norm_group"):
        ADAMW(parameters(), norm_group="all")
    optimizer = ADAMW(params := parameters(), norm_group="world", max_grad_norm=1.0)
    give_grads(params)
    with pytest.raises(RuntimeError, match="init_process_group"):
        optimizer.step()
    assert not optimizer.state
