"""How Muon's matrices are shared out, which needs no other process to work out."""

import collections
import math

import pytest

from fused_optim._sharding.owners import WAVE_BYTES, Spread, plan_waves
from fused_optim._tensors.shards import Cut
from fused_optim.bench._workloads import hidden_matrices, llama1b


def waves_for(shapes, sizes, is_stack=False):
    spreads = tuple(Spread(shape, (Cut(),) * len(sizes), is_stack, ()) for shape in shapes)
    return plan_waves(spreads, sizes, (0,) * len(sizes))


def multiplications(shape):
    """As the products are really made: squares take the usual form, and a triangle is 9/16."""
    short, long = sorted(shape)
    symmetric, general = (10, 5) if short == long else (2 * long / short + 14, 2 * long / short)
    return short**3 * (9 / 16 * symmetric + general)


@pytest.mark.parametrize("sizes", [(2,), (3,), (4,), (8,), (16,), (4, 8)], ids=str)
def test_each_rank_has_an_even_share_of_llama(sizes):
    shapes, loads = hidden_matrices(llama1b()), collections.Counter()
    parcels = [parcel for wave in waves_for(shapes, sizes) for parcel in wave.parcels]
    assert sorted(parcel.param for parcel in parcels) == list(range(len(shapes)))
    for parcel in parcels:
        loads[parcel.owner] += multiplications(shapes[parcel.param])
    share = loads.total() / math.prod(sizes)
    assert len(loads) == math.prod(sizes)
    assert all(abs(load / share - 1) < 0.15 for load in loads.values())


def test_waves_are_bounded():
    shapes = hidden_matrices(llama1b())
    for wave in waves_for(shapes, (2,)):
        sizes = [2 * math.prod(shapes[param]) for param in wave.params]
        assert sum(sizes[:-1]) < 2 * WAVE_BYTES


def test_a_stack_is_shared_out_too():
    [wave] = waves_for([(10, 64, 32)], (4,), is_stack=True)
    assert [len(range(10)[parcel.rows]) for parcel in wave.parcels] == [3, 2, 3, 2]
    assert len({parcel.owner for parcel in wave.parcels}) == 4
