import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qfleet.replay.ragged_cells import RaggedCells
from qfleet.replay.table import Layout

LAYOUT = Layout({"rows": ("float32", (-1, 2)), "mask": ("bool", (-1,)), "x": ("int32", ())}, {}, {})


def observation(number, length):
    rows = np.zeros((1, 64, 2), np.float32)
    rows[0, :length] = np.c_[np.full(length, 2), number + np.arange(length)]
    return {"rows": rows, "mask": np.arange(64)[None] < length // 2, "x": np.int32([number])}


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 64)), min_size=1, max_size=40))
def test_each_slot_gives_what_was_last_put_in_it_also_once_saved(tmp_path_factory, writes):
    (cells := RaggedCells(LAYOUT)).grow(5)
    kept = {}
    for number, (slot, length) in enumerate([*((x, 0) for x in range(5)), *writes]):
        kept[slot] = observation(number, length)
        cells.put(np.array([slot]), kept[slot])
    taken = cells.take({"s": np.arange(5)})["s"]
    cells.save(folder := tmp_path_factory.mktemp("cells"), 5)
    for found in (taken, *RaggedCells(LAYOUT).read_saved(folder)):
        length = found["mask"].shape[1]
        for name, array in found.items():
            whole = np.concatenate([kept[slot][name] for slot in range(5)])
            np.testing.assert_array_equal(array, whole if name == "x" else whole[:, :length])
            assert array.sum() == whole.sum()


def test_one_long_list_costs_only_its_own_rows():
    (cells := RaggedCells(LAYOUT)).grow(100)
    for slot in range(100):
        cells.put(np.array([slot]), observation(slot, 64 if slot == 0 else 2))
    rows, masks, numbers, counts = (64 + 99 * 2) * 8, 32 + 99, 100 * 4, 2 * 100 * 8
    assert cells.size_on_disk(100) == rows + masks + numbers + counts
    assert cells.take({"s": np.arange(1, 100)})["s"]["rows"].shape == (99, 8, 2)
