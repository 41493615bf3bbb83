"""Cutting a list of tensors into launches, which needs no GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fused_optim._C import plan_launches

MAX_BLOCKS = 2**31 - 1


@given(st.lists(st.integers(0, 400)), st.integers(1, 6), st.integers(100, 300))
def test_launches_cover_every_tile_once_within_their_limits(sizes, max_tensors, max_tiles):
    tiles = [max(1, -(-size // 4)) for size in sizes]
    position = 0
    for first, count, total in plan_launches(sizes, 4, max_tensors, max_tiles):
        assert first == position
        position += count
        assert 1 <= count <= max_tensors
        assert total == sum(tiles[first:position]) <= max_tiles
        is_last = position == len(sizes)
        assert is_last or count == max_tensors or total + tiles[position] > max_tiles
    assert position == len(sizes)


def test_tensors_of_a_trillion_elements():
    launches = plan_launches([2**40, 2**32 + 1, 2**40], 1024, 300, MAX_BLOCKS)
    assert launches == [(0, 2, 2**30 + 2**22 + 1), (2, 1, 2**30)]


def test_a_tensor_that_no_launch_can_hold():
    with pytest.raises(ValueError, match="over the limit"):
        plan_launches([2**42], 1024, 300, MAX_BLOCKS)
