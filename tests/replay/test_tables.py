"""One suite for both tables."""

import contextlib
import dataclasses
import json

import numpy as np
import pytest

from qfleet.config.settings import LearningSettings
from qfleet.launch.tables import open_table
from qfleet.replay.table import Block, ItemKind, Layout
from tests.support import TABLES

LAYOUT = Layout({"x": ("int64", ())}, pointers={"s": 1}, fields={"name": "int32"})


class Harness:
    """Items are named 0, 1, 2... and each points at an observation of ten times its name."""

    def __init__(self, table):
        self.table, self.count = table, 0

    def block(self, priorities, count=None, writer=0):
        names = np.arange(self.count, self.count + (count or len(priorities)))
        self.count += len(names)
        return Block(
            writer,
            start=int(names[0]),
            keep_from=self.count,
            observations={"x": 10 * names},
            pointers={"s": names[:, None]},
            fields={"name": names},
            priorities=None if priorities is None else np.array(priorities, float),
        )

    def add(self, priorities, count=None):
        self.table.insert(self.block(priorities, count))

    def column(self, which, draws=2000):
        sample = self.table.sample(draws)
        np.testing.assert_array_equal(sample.data["s"]["x"][:, 0], 10 * sample.data["name"])
        return dict(zip(sample.data["name"].tolist(), getattr(sample, which), strict=True))

    def probabilities(self):
        return self.column("probabilities")

    def keys(self, *names):
        by_name = self.column("keys")
        return np.array([by_name[name] for name in names], np.uint64)


@pytest.fixture(params=TABLES)
def make(request, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(capacity=100, exponent=1.0, saved=None):
            settings = LearningSettings(
                replay=request.param,
                min_replay_size=1,
                max_replay_size=capacity,
                priority_exponent=exponent,
            )
            table = open_table(settings, LAYOUT, saved, tmp_path / "staging")
            return Harness(stack.enter_context(contextlib.closing(table)))

        yield make


@pytest.mark.parametrize("kind", ItemKind)
def test_a_layout_survives_json(kind):
    layout = Layout({"x": ("uint8", (2, 3))}, {"s_tm1": 4, "s_t": 4}, {"r_t": "float32"}, kind=kind)
    sent = Layout.from_json(json.loads(json.dumps(dataclasses.asdict(layout))))
    assert sent == layout
    assert sent.kind is kind


def test_exponent_applies_once_and_new_items_get_the_largest_priority(make):
    replay = make(exponent=0.5)
    replay.add([1, 16])
    assert replay.probabilities() == pytest.approx({0: 0.2, 1: 0.8})
    replay.add(None, count=1)
    assert replay.probabilities()[2] == pytest.approx(4 / 9)


def test_draws_follow_the_priorities(make):
    replay = make()
    replay.add(priorities := np.arange(1, 21))
    names = replay.table.sample(50_000).data["name"]
    # Over eight standard deviations, since Reverb's draws cannot be seeded.
    np.testing.assert_allclose(np.bincount(names) / 50_000, priorities / 210, atol=0.011)


def test_exponent_zero_is_uniform_even_for_priority_zero(make):
    replay = make(exponent=0)
    replay.add([0, 1, 100, 5])
    assert replay.probabilities() == pytest.approx(dict.fromkeys(range(4), 0.25))


def test_updates_change_probabilities_and_the_last_of_a_repeated_key_holds(make):
    replay = make()
    replay.add([1, 1])
    replay.table.update_priorities(replay.keys(1, 1), np.array([9, 3]))
    assert replay.probabilities() == pytest.approx({0: 0.25, 1: 0.75})


@pytest.mark.parametrize("sizes", [(3, 3, 3), (9,), (1, 8), (4, 5)])
def test_the_oldest_items_go_first(make, sizes):
    replay = make(capacity=4)
    for size in sizes:
        replay.add([1] * size)
    assert len(replay.table) == 4
    assert sorted(replay.probabilities()) == [5, 6, 7, 8]


def test_late_updates_are_harmless(make):
    replay = make(capacity=4)
    replay.add([1] * 4)
    old_keys = replay.keys(0, 1, 2, 3)
    replay.add([1, 1, 1, 5])
    replay.table.update_priorities(old_keys, np.full(4, 100))
    assert replay.probabilities() == pytest.approx({4: 1 / 8, 5: 1 / 8, 6: 1 / 8, 7: 5 / 8})
    assert getattr(replay.table, "dropped_updates", 4) == 4


def test_many_extreme_updates_leave_no_drift(make):
    replay, random = make(capacity=1000), np.random.default_rng(0)
    replay.add([1] * 600)
    keys = np.array(list(replay.column("keys", 30_000).values()), np.uint64)
    assert len(keys) == 600
    for _ in range(1000):
        replay.table.update_priorities(random.choice(keys, 100), 10 ** random.uniform(-8, 6, 100))
    replay.table.update_priorities(keys, np.ones(600))
    probabilities = replay.column("probabilities", 30_000)
    assert sorted(probabilities) == list(range(600))
    # Reverb's own tree adjusts sums by differences, and re-sums only past an error of 1e-4.
    tolerance = 1e-6 if hasattr(replay.table, "dropped_updates") else 1e-3
    np.testing.assert_allclose(1 / np.array(list(probabilities.values())), 600, 0, tolerance)


def test_one_item_with_nearly_all_the_mass(make):
    replay = make()
    replay.add([1] * 9 + [89_991])
    names = replay.table.sample(32).data["name"]
    assert len(names) == 32
    assert (names == 9).sum() >= 28


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_bad_priorities_are_refused_and_change_nothing(make, bad):
    replay = make()
    replay.add([1, 3])
    with pytest.raises(ValueError, match="finite and not negative"):
        replay.table.update_priorities(replay.keys(0, 1), np.array([7, bad]))
    with pytest.raises(ValueError, match="finite and not negative"):
        replay.add([7, bad])
    assert replay.probabilities() == pytest.approx({0: 0.25, 1: 0.75})


def test_all_priorities_zero_is_uniform(make):
    replay = make()
    replay.add([0] * 4)
    assert replay.probabilities() == pytest.approx(dict.fromkeys(range(4), 0.25))


def test_a_block_goes_in_at_most_once_and_none_may_be_skipped(make):
    replay = make()
    first, _, third = (replay.block([1, 1]) for _ in range(3))
    replay.table.insert(first)
    replay.table.insert(first)
    with pytest.raises(ValueError, match="never arrived"):
        replay.table.insert(third)
    assert len(replay.table) == 2


def test_an_empty_table_refuses_rather_than_waits(make):
    with pytest.raises(ValueError, match="empty"):
        make().table.sample(1)


def test_items_priorities_and_order_survive_saving(make, tmp_path):
    replay = make(capacity=3, exponent=0.5)
    replay.add([1, 1])
    replay.add([1, 1])
    replay.table.update_priorities(replay.keys(2, 3), np.array([4, 25]))
    (saved := tmp_path / "saved").mkdir()
    replay.table.save(saved)
    restored = make(capacity=3, exponent=0.5, saved=saved)
    assert restored.probabilities() == pytest.approx({1: 1 / 8, 2: 2 / 8, 3: 5 / 8})
    restored.add([9])
    assert restored.probabilities() == pytest.approx({2: 0.2, 3: 0.5, 0: 0.3})
