"""Observations that are read ahead, or kept on a device, are those that were there when drawn."""

import contextlib
import os
import shutil
import threading
import types

import jax
import numpy as np
import pytest

from qfleet.replay import cells
from qfleet.replay.device_cells import DeviceCells, fits_device
from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.store import ObservationStore
from qfleet.replay.table import Block, Layout
from tests.support import ROOT, Command

SIDE, BLOCK, CAPACITY, DRAWN = 96, 25, 50, 300
FRAME = {"frame": ("uint8", (SIDE, SIDE))}
LAYOUTS = [
    Layout(arrays, {"s": 2}, {"number": "int32"})
    for arrays in (FRAME, {"last": ("float32", ())} | FRAME)
]


def observations(numbers, layout):
    pixels = numbers[..., None, None] + np.arange(SIDE)[:, None] * (np.arange(SIDE) // 9)
    arrays = {"frame": pixels.astype(np.uint8), "last": numbers.astype(np.float32)}
    return {name: arrays[name] for name in layout.observation}


def insert(table, index, layout):
    numbers = np.arange(index * BLOCK, (index + 1) * BLOCK)
    pointers = {"s": np.stack([(numbers - 1).clip(0), numbers], axis=1)}
    arrays = observations(numbers, layout)
    table.insert(Block(0, numbers[0], numbers[-1], arrays, pointers, {"number": numbers}, None))


def assert_is_whole(sample, layout):
    for read in sample.reads:
        read.result()
    numbers = sample.data["number"]
    expected = observations(np.stack([(numbers - 1).clip(0), numbers], axis=1), layout)
    jax.tree.map(np.testing.assert_array_equal, sample.data["s"], expected)


def table_of(layout, **options):
    table = EmbeddedTable(layout, CAPACITY, 0.6, 0, ObservationStore(layout, **options))
    return contextlib.closing(table)


@pytest.mark.parametrize("layout", LAYOUTS, ids=["one array", "two arrays"])
@pytest.mark.parametrize("kind", [cells.PlainCells, cells.CompressedCells])
def test_inserts_go_on_during_a_read_and_do_not_spoil_it(monkeypatch, layout, kind):
    may_read, read = threading.Event(), kind.read
    monkeypatch.setattr(kind, "read", lambda *given: (may_read.wait(), read(*given))[1])
    with table_of(layout, compressed=kind is cells.CompressedCells, reads_ahead=True) as table:
        table._store._grow_to(400)  # Growing would wait for the read.
        insert(table, 0, layout)
        sample = table.sample(DRAWN)
        for index in range(1, 9):
            insert(table, index, layout)
        assert len(sample.reads) > 1
        assert not any(read.done() for read in sample.reads)
        may_read.set()
        assert_is_whole(sample, layout)


def test_buffers_and_slots_are_used_again_but_never_while_in_use():
    layout, addresses = LAYOUTS[0], set()
    with table_of(layout, compressed=True, reads_ahead=True) as table:
        insert(table, 0, layout)
        kept = table.sample(DRAWN)
        assert_is_whole(kept, layout)
        kept = kept._replace(data=jax.device_put(kept.data))  # It shares the buffer's memory.
        for index in range(1, 30):
            insert(table, index, layout)
            assert_is_whole(sample := table.sample(DRAWN), layout)
            addresses.add(sample.data["s"]["frame"].ctypes.data)
        assert_is_whole(kept._replace(data=jax.tree.map(np.asarray, kept.data)), layout)
        assert len(addresses) <= 4
        assert table._store.slots_used < 8 * BLOCK


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("slots", [100, 60], ids=["fits", "outgrows"])
def test_frames_on_a_device_are_drawn_and_saved(tmp_path, slots, compressed):
    layout = LAYOUTS[1]
    on_device = DeviceCells(layout, slots, jax.devices()[0])
    with table_of(layout, compressed=compressed, on_device=on_device) as table:
        samples = []
        for index in range(7):
            insert(table, index, layout)
            samples.append(table.sample(20))
        for sample in samples:
            assert_is_whole(sample, layout)
        assert isinstance(samples[-1].data["s"]["frame"], jax.Array) == (slots == 100)
        table.save(tmp_path)
        assert sum(x.stat().st_size for x in tmp_path.iterdir()) < table.size_on_disk() + 2000
    with table_of(layout) as restored:
        restored.restore(tmp_path)
        assert_is_whole(restored.sample(DRAWN), layout)


def test_frames_go_to_a_device_only_if_they_leave_room_for_the_updates():
    def card(stats):
        return types.SimpleNamespace(memory_stats=lambda: stats)

    roomy = card({"bytes_limit": 12 * 10**9, "bytes_in_use": 2 * 10**9})
    assert fits_device(LAYOUTS[0], 600_000, roomy)  # 5.5 GB
    assert not fits_device(LAYOUTS[0], 700_000, roomy)
    assert not fits_device(Layout({"x": ("float32", (4,))}, {"s": 1}, {}), 10, roomy)
    for unknown in (None, {}, {"bytes_in_use": 0}):
        assert not fits_device(LAYOUTS[0], 10, card(unknown))


@pytest.mark.full
def test_the_table_works_where_no_compiled_code_can_be_kept(tmp_path):
    shutil.copytree(ROOT / "qfleet", tmp_path / "qfleet", ignore=lambda *_: ["__pycache__"])
    (tmp_path / "qfleet/replay/__pycache__").touch()  # Unlike a file's mode, this also stops root.
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], os.devnull)
    code = "import numpy as n, qfleet.replay.sum_tree as s; t = s.SumTree(4); "
    code += "t.set(n.arange(2), n.ones(2)); print(t.total, s.__file__)"
    with Command(tmp_path, "-c", code, env=nowhere) as command:
        assert command.finish() == 0, command.output
    assert f"2.0 {tmp_path}" in command.output
