"""A run knows the episodes that it trained on, in any log, and takes no others for them."""

import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from qfleet.logs.reading import read_log_for
from qfleet.logs.table_layout import TableLayout
from qfleet.logs.trained_episodes import TrainedEpisodes, read_record, training_episodes
from qfleet.runs.policy_file import SavedPolicy
from tests.logs import tabular
from tests.logs.tabular import NAMES, shuffled
from tests.support import ROOT

ONE_DECISION = TableLayout(one_decision=True)


class Run:
    """What a run on these rows stores."""

    def __init__(self, folder, rows, layout):
        self._folder, self._layout = folder, layout
        path = tabular.write(folder / "log.csv", rows)
        self.log = tabular.read(path, columns=layout.columns, one_decision=layout.one_decision)
        self.training = training_episodes(self.log)
        self.held_out = np.setdiff1d(np.arange(len(self.log)), self.training)
        TrainedEpisodes.of(self.log, self.training).write(folder / "record.safetensors")
        self.record = read_record(folder / "record.safetensors")

    def read(self, rows):
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), self._folder / "other.parquet")
        return read_log_for(self.log.spec, self._folder / "other.parquet", self._layout)

    def unseen(self, rows):
        log = self.read(rows)
        return log.only((~self.record.found_in(log)).nonzero()[0])


@pytest.fixture(scope="module")
def offers(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("offers"), tabular.offers(200), TableLayout(NAMES))


def profits_of(log):
    return log.rewards.reshape(len(log), -1).tolist()


def renamed(rows, prefix):
    return [row | {"customer": f"{prefix}{row['customer'][::-1]}"} for row in rows]


def test_names_order_and_format_change_no_episodes_identity(offers):
    rows = shuffled(renamed(tabular.offers(200), "other"))
    log = offers.read(rows)
    assert offers.record.is_of(log)
    held_out = sorted(offers.log.returns[offers.held_out])
    assert sorted(offers.unseen(rows).returns) == held_out
    assert sorted(np.delete(log.returns, training_episodes(log))) == held_out
    rows[0]["fatigue"] += 0.01
    assert not offers.record.is_of(offers.read(rows))


@pytest.mark.parametrize("old", [0, 1, 5, 100, 200])
def test_trained_episodes_are_left_out_at_any_overlap(offers, old):
    rows = tabular.offers(200)[: 20 * old] + renamed(tabular.offers(50, seed=1), "new")
    trained = profits_of(offers.log.only(offers.training))
    expected = [x for x in profits_of(offers.read(rows)) if x not in trained]
    assert profits_of(offers.unseen(rows)) == expected
    assert len(expected) >= 50


def test_a_window_of_time_cuts_episodes_and_does_not_hide_them(offers):
    window = [row for row in renamed(tabular.offers(200), "x") if 5 <= row["step"] < 12]
    starts = offers.log.starts[offers.held_out]
    held_out = [offers.log.rewards[start + 5 : start + 12].sum() for start in starts]
    assert sorted(offers.unseen(window).returns) == pytest.approx(sorted(held_out))


def clicks(count, seed, kinds):
    """Single decisions with 2% clicks, and one action 98% of the time, among `kinds` of visitor."""
    draw = random.Random(seed)
    return [
        {"x": draw.randrange(kinds) / 7, "action": int(draw.random() < 0.02)}
        | {"reward": int(draw.random() < 0.02)}
        for _ in range(count)
    ]


@pytest.mark.parametrize("kinds", [3, 300, 20_000, 10**7])
def test_a_fresh_log_of_single_decisions_is_not_taken_for_the_first(tmp_path, kinds):
    run = Run(tmp_path, rows := clicks(10_000, 0, kinds), ONE_DECISION)
    assert abs(run.log.rewards[run.held_out].mean() - 0.02) < 0.01
    for count in (2000, 10_000, 20_000):
        assert len(run.unseen(clicks(count, count, kinds))) > 0.99 * count
    held_out = sorted(run.log.fingerprints[run.held_out])
    assert sorted(run.unseen(shuffled(rows)).fingerprints) == held_out
    grown = run.unseen(rows + clicks(3000, 1, kinds))
    assert len(grown) == pytest.approx(5000, rel=0.01)
    for start in (2000, 9000):
        moved_on = run.unseen(rows[start:] + clicks(3000, 1, kinds))
        assert len(moved_on) == pytest.approx(3000 + sum(run.held_out >= start), rel=0.01)


def test_two_logs_that_are_sorted_alike_are_not_the_same(tmp_path):
    first, fresh = (sorted(clicks(5000, seed, 3), key=lambda row: row["x"]) for seed in (0, 1))
    assert len(Run(tmp_path, first, ONE_DECISION).unseen(fresh)) == 5000


@pytest.mark.parametrize("kinds", [3000, 20_000])
def test_among_alike_episodes_as_many_are_left_out_as_were_trained_on(tmp_path, kinds):
    run = Run(tmp_path, rows := clicks(10_000, 0, kinds), ONE_DECISION)
    window = shuffled(rows[5000:] + clicks(5000, 1, kinds))
    unseen = run.unseen(window)
    assert len(unseen) == pytest.approx(1000 + 5000, rel=0.15)
    assert unseen.rewards.mean() == pytest.approx(0.02, abs=0.006)


def test_the_first_releases_record_still_protects(tmp_path):
    run = shutil.copytree(ROOT / "tests/data/format-1/cql", tmp_path / "run")
    record, spec = read_record(run / "trained-episodes.safetensors"), SavedPolicy.read(run).spec
    rows = pyarrow.parquet.read_table(run / "data.parquet").to_pylist()
    fresh = [row | {"age": 1.0} for row in tabular.play(50, lengths=(4,), seed=1)]

    def read(rows):
        return read_log_for(spec, tabular.write(tmp_path / "log.csv", rows))

    own = read(rows)
    assert record.is_of(own)
    assert not record.is_of(read(fresh))
    assert not record.is_of(read(rows + [row | {"episode": "new"} for row in fresh[:4]]))
    assert record.is_of(read([row | {"episode": f"old {row['episode']}"} for row in rows]))
    trained = own.returns[record.found_in(own)]
    assert (
        len(trained) == 50 - json.loads((run / "summary.json").read_text())["eval_episodes"] == 40
    )
    window = read([row | {"episode": f"old {row['episode']}"} for row in rows[:40]] + fresh)
    assert record.found_in(window).tolist() == [x in trained for x in window.returns]
    assert 0 < record.found_in(window).sum() <= 10
