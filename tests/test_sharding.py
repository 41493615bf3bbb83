"""torch.distributed. The checks are in ranks.py."""

import pytest
import torch

from harness import ADAMW, ROOT, give_grads, parameters, torchrun

RANKS = ROOT / "tests/ranks.py"


def test_two_ranks_then_three_then_one(tmp_path):
    """The first saves checkpoints, from which the others resume."""
    released = "resume_the_released_folder"
    for count, checks in ((2, "flat save"), (3, f"flat resume {released}"), (1, "resume")):
        torchrun(count, RANKS, "cpu", tmp_path, *checks.split(), CUDA_VISIBLE_DEVICES="")


def test_a_two_dimensional_mesh(tmp_path):
    torchrun(4, RANKS, "cpu", tmp_path, "grid", CUDA_VISIBLE_DEVICES="")


@pytest.mark.cuda
def test_every_gpu_over_nccl(tmp_path):
    torchrun(min(torch.cuda.device_count(), 3), RANKS, "cuda", tmp_path, "flat", "save", "resume")


def test_a_norm_group_that_cannot_be_used():
    with pytest.raises(ValueError, match="norm_group"):
        ADAMW(parameters(), norm_group="all")
    optimizer = ADAMW(params := parameters(), norm_group="world", max_grad_norm=1.0)
    give_grads(params)
    with pytest.raises(RuntimeError, match="init_process_group"):
        optimizer.step()
    assert not optimizer.state
