"""An open TensorBoard follows a run through a kill and a resume."""

import shutil

import pytest

from qfleet.runs.checkpoints import Counters
from qfleet.runs.directory import RunDirectory
from qfleet.runs.metrics import MetricsLog
from tests.support import ROOT, rows_of


@pytest.fixture
def tensorboard(run_dir):
    """TensorBoard's own reader, which stays open. Gives the points of a metric."""
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    run_dir.mkdir()
    accumulator = reader.EventAccumulator(str(run_dir), tensor_size_guidance={"scalars": 0})

    def points(name):
        tensors = accumulator.Reload().Tensors(name)
        return [(event.step, event.tensor_proto.float_val[0]) for event in tensors]

    return points


def log_rows(run_dir, counters, losses):
    """Gives the counters of a checkpoint after those rows."""
    log = MetricsLog(RunDirectory(run_dir), counters)
    for step, loss in losses.items():
        log.write({"env_steps": step, "wall_seconds": step, "loss": loss})
    position = log.durable_position()
    log.close()
    return Counters(**position)


def test_the_steps_that_are_taken_again_replace_the_lost_ones(run_dir, tensorboard):
    checkpoint = log_rows(run_dir, Counters(), {10: 1, 20: 2})
    log_rows(run_dir, checkpoint, {30: 3, 40: 4, 50: 5})
    assert tensorboard("loss") == [(10, 1), (20, 2), (30, 3), (40, 4), (50, 5)]
    with max(run_dir.glob("events.*")).open("ab") as file:
        file.write(b"\x20\0\0")  # The kill came within a record.
    checkpoint = log_rows(run_dir, checkpoint, {35: 6})
    assert tensorboard("loss") == [(10, 1), (20, 2), (35, 6)]
    log_rows(run_dir, checkpoint, {45: 7})
    assert tensorboard("loss") == [(10, 1), (20, 2), (35, 6), (45, 7)]


def test_so_they_do_in_a_released_run(run_dir, tensorboard):
    shutil.copytree(ROOT / "tests/data/format-1/embedded", run_dir, dirs_exist_ok=True)
    assert len(tensorboard("episodes")) == len(rows_of(run_dir)) > 1
    first = (run_dir / "metrics.jsonl").read_bytes().splitlines(keepends=True)[0]
    log_rows(run_dir, Counters(metrics_bytes=len(first)), {10**6: 1})
    assert [step for step, _ in tensorboard("episodes")] == [rows_of(run_dir)[0]["env_steps"]]


def test_rows_that_the_files_have_lost_are_written_again(run_dir, tensorboard):
    checkpoint = log_rows(run_dir, Counters(), {10: 1, 20: 2})
    events = RunDirectory(run_dir).events
    events.write_bytes(events.read_bytes()[:-5])
    log_rows(run_dir, checkpoint, {30: 3})
    assert tensorboard("loss") == [(10, 1), (20, 2), (30, 3)]


def test_no_file_is_cut_back(tmp_path):
    checkpoint = log_rows(tmp_path, Counters(), {10: 1})
    log_rows(tmp_path, checkpoint, {20: 2, 30: 3})
    before = {path: path.read_bytes() for path in tmp_path.glob("events.*")}
    log_rows(tmp_path, checkpoint, {15: 4})
    *older, newest = sorted(tmp_path.glob("events.*"))
    assert {path: path.read_bytes() for path in older} == before
    assert b"loss" in newest.read_bytes()
