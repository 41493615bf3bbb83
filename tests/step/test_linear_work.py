"""Work that grows with the number of tensors grows in proportion. It is counted, not timed."""

import sys

import pytest
import torch

from harness import ADAMW, parameters
from models import Network, batches


def lines_run_by(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def adding_groups(count):
    optimizer, params = ADAMW(parameters()), parameters(shapes=[(1,)] * count)
    return lambda: [optimizer.add_param_group({"params": [param]}) for param in params]


def reading_masters(count):
    optimizer = ADAMW(params := parameters(shapes=[(1,)] * count))
    return lambda: [optimizer.master_weight(param) for param in params]


@pytest.mark.parametrize("prepare", [adding_groups, reading_masters])
def test_eight_times_the_tensors_take_eight_times_the_work(prepare):
    few, many = (lines_run_by(prepare(count)) for count in (100, 800))
    assert many < 9 * few


def test_reentrant_checkpoints_do_not_each_get_a_step_of_their_own():
    """Planning one takes some time for every parameter of the optimizer."""
    model = Network(width=4, depth=200, reentrant=True)
    optimizer, counts = ADAMW(model.parameters()), set()
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda _: counts.add(len(optimizer.state)))
    with optimizer.step_in_backward():
        model(batches(1, 4)[0]).backward()
    assert (counts, len(optimizer.state)) == ({0}, 401)


def test_a_duplicate_is_still_refused_after_the_groups_were_edited():
    optimizer = ADAMW(first := parameters())
    optimizer.add_param_group({"params": (second := parameters())})
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": second[1:]})
    moved = optimizer.param_groups[0]["params"].pop(0)
    optimizer.add_param_group({"params": [moved]})
    assert torch.equal(optimizer.master_weight(first[1]), first[1])
