"""Cutting a list of tensors into launches and into chunks, which needs no GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fused_optim._C import GRANULE, plan_chunks, plan_launches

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


cargoes = st.lists(st.tuples(st.integers(0, 9 * GRANULE), st.sampled_from([32, 1088, 2048])))


@given(cargoes, st.integers(2048, 20000))
def test_chunks_carry_every_element_once_in_order_and_leave_no_room_unused(tensors, chunk_bytes):
    chunks = plan_chunks(tensors, chunk_bytes)
    carried = [0] * len(tensors)
    for chunk, following in zip(chunks, [*chunks[1:], None], strict=False):
        end = 0
        for tensor, begin, size, offset in chunk:
            assert begin == carried[tensor]
            assert begin % GRANULE == 0
            assert size > 0
            assert offset % 256 == 0
            assert end <= offset < end + 256
            end = offset + -(-size // GRANULE) * tensors[tensor][1]
            carried[tensor] += size
        assert 0 < end <= chunk_bytes
        assert not following or end + 255 + tensors[following[0][0]][1] > chunk_bytes
    assert carried == [size for size, _ in tensors]
    order = [piece[0] for chunk in chunks for piece in chunk]
    assert order == sorted(order)


def test_small_tensors_share_a_chunk_and_a_large_one_spans_several():
    assert len(plan_chunks([(10, 4 * GRANULE)] * 1000, 1 << 21)) == 1
    chunks = plan_chunks([(2**40, 4 * GRANULE)], 2**40)
    assert chunks == [[(0, part * 2**38, 2**38, 0)] for part in range(4)]


def test_a_chunk_that_can_hold_nothing():
    with pytest.raises(ValueError, match="too small"):
        plan_chunks([(1, 2048)], 2047)
