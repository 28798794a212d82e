"""Runs that a released qfleet stored open whole."""

import json
import shutil

import numpy as np
import pytest

import qfleet
from tests.runs.stored_runs import RUNS, RUNS_ON_A_LOG, TABLE_SIZE, values_of
from tests.support import ROOT, TABLES, in_full_only, last_state, rows_of
from tests.toy_envs import Fork

STORED = ROOT / "tests/data/format-1"
RESUMED_IN_EVERY_RUN = {"dqfd", "compressed", "reverb-steps"}


def resumable():
    for name in RUNS:
        marks = [pytest.mark.launchpad] * name.startswith("reverb")
        marks += [pytest.mark.full] * (name not in RESUMED_IN_EVERY_RUN)
        yield pytest.param(name, marks=marks)


@pytest.mark.parametrize("table", TABLES)
def test_a_trained_run_still_has_the_true_values_and_keeps_them_when_it_goes_on(run_dir, table):
    shutil.copytree(STORED / table, run_dir)
    for last in (False, True):
        values = qfleet.load(run_dir, last=last).q_values(np.arange(5))
        np.testing.assert_allclose(values, Fork.VALUES, atol=0.3)
    rows = rows_of(run_dir)
    qfleet.resume(run_dir, steps=rows[-1]["env_steps"] + 100)
    assert rows_of(run_dir)[: len(rows)] == rows
    assert rows_of(run_dir)[len(rows)]["replay_size"] == 200
    values = qfleet.load(run_dir, last=True).q_values(np.arange(5))
    np.testing.assert_allclose(values, Fork.VALUES, atol=0.4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This policy was trained with info")
@pytest.mark.parametrize("name", RUNS | RUNS_ON_A_LOG)
def test_a_policy_gives_the_values_that_its_release_gave(name):
    expected = json.loads((STORED / f"{name}.json").read_text())
    np.testing.assert_allclose(values_of(name, STORED / name), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(resumable()))
def test_a_run_goes_on_with_its_rows_its_parameters_and_its_table(run_dir, name, capfd):
    shutil.copytree(STORED / name, run_dir)
    rows, before = rows_of(run_dir), last_state(run_dir)
    # Too few new steps to fill the table, and too small a step size to go far.
    more = {"steps": rows[-1]["env_steps"] + 16, "block_steps": 2, "learning_rate": 1e-6}
    summary = qfleet.resume(run_dir, **more).summary
    assert "refills" not in capfd.readouterr().err
    assert rows_of(run_dir)[: len(rows)] == rows
    assert rows_of(run_dir)[len(rows)]["replay_size"] == TABLE_SIZE
    assert summary["learner_steps"] > rows[-1]["learner_steps"]
    assert_weights_are_close(last_state(run_dir), before)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x if x == "bcq" else in_full_only(x) for x in RUNS_ON_A_LOG])
def test_a_run_on_a_log_goes_on_with_its_rows_its_parameters_and_its_data(run_dir, name):
    shutil.copytree(STORED / name, run_dir)
    rows, before = rows_of(run_dir), last_state(run_dir)
    logged = json.loads((run_dir / "summary.json").read_text())["logged_return"]
    steps = rows[-1]["learner_steps"] + 10
    summary = qfleet.resume(run_dir, steps=steps, learning_rate=1e-6).summary
    assert rows_of(run_dir)[: len(rows)] == rows
    assert summary["learner_steps"] >= steps
    assert summary["logged_return"] == pytest.approx(logged)
    assert_weights_are_close(last_state(run_dir), before)


def assert_weights_are_close(after, before):
    for weights in (key for key in before if key.startswith("params/") and key.endswith("/w")):
        np.testing.assert_allclose(after[weights], before[weights], atol=1e-3)
