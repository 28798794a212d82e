import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qfleet.errors import InputError
from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.sum_tree import SumTree
from qfleet.replay.table import Block, Layout


@given(
    capacity=st.integers(1, 700),
    updates=st.lists(st.tuples(st.integers(0, 699), st.integers(0, 50)), min_size=1, max_size=60),
)
def test_the_sum_tree_agrees_with_a_search_of_running_sums(capacity, updates):
    tree, weights = SumTree(capacity), np.zeros(capacity)
    slots, values = np.array([*updates, (0, 1)]).T
    tree.set(slots % capacity, values.astype(float))
    for slot, value in zip(slots, values, strict=True):
        weights[slot % capacity] = value
    assert tree.total == weights.sum()
    targets = np.arange(weights.sum()) + 0.5
    expected = np.searchsorted(weights.cumsum(), targets)
    np.testing.assert_array_equal(tree.find(targets / weights.sum()), (expected, weights[expected]))
    assert weights[tree.find(np.array([0.0, 1.0]))[0]].all()


def frames(start, count, size, writer=0):
    """Each item points at a new frame and the one before it."""
    numbers = np.arange(start, start + count)
    observations = {"x": np.full((count, size), writer + 1, np.uint8)}
    pointers = {"s": np.stack([np.maximum(numbers - 1, 0), numbers], axis=1)}
    return Block(writer, start, start + count - 1, observations, pointers, {}, None)


def table_of_frames(capacity, size):
    return EmbeddedTable(Layout({"x": ("uint8", (size,))}, {"s": 2}, {}), capacity, 0.6, seed=0)


def test_memory_follows_the_frames_held_not_the_capacity_or_the_frames_seen():
    table_of_frames(1, 1).insert(frames(0, 1, 1))  # Compilation takes memory too.
    size = 20_000
    tracemalloc.start()  # The resident size would also count what the allocator keeps spare.
    try:
        table, grown = table_of_frames(4000, size), {}
        for start in range(0, 12_000, 50):
            table.insert(frames(start, 50, size))
            grown[start + 50] = tracemalloc.get_traced_memory()[0] / size
    finally:
        tracemalloc.stop()
    assert grown[1000] < 1500
    assert 3500 < grown[12_000] < 4800


@pytest.mark.parametrize("slot", [-1, 10**9])
def test_a_saved_item_that_points_outside_the_saved_frames_is_refused(tmp_path, slot):
    table = table_of_frames(10, 1)
    table.insert(frames(0, 5, 1))
    table.save(tmp_path)
    table_of_frames(10, 1).restore(tmp_path)
    np.save(tmp_path / "s.npy", np.full((5, 2), slot, np.int32))
    with pytest.raises(InputError, match=r"s\.npy points at observations that were not saved"):
        table_of_frames(10, 1).restore(tmp_path)


def test_a_stalled_writer_still_finds_its_last_frame():
    table = table_of_frames(10, 1)
    table.insert(frames(0, 5, 1, writer=0))
    for start in range(0, 100, 5):
        table.insert(frames(start, 5, 1, writer=1))
    table.insert(frames(5, 10, 1, writer=0))
    assert (table.sample(500).data["s"]["x"] == 1).all()
