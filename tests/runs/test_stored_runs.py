"""Runs that a released qfleet stored open whole."""

import json
import shutil

import numpy as np
import pytest

import qfleet
from qfleet.cli import main
from tests.runs.stored_runs import (
    LOG_FILES,
    RUNS,
    RUNS_ON_A_LOG,
    SEARCH,
    TABLE_SIZE,
    WITH_ACTIONS,
    actions_of,
    held_out_of,
    values_of,
)
from tests.support import (
    ROOT,
    TABLES,
    flags,
    in_full_only,
    last_state,
    rows_of,
    summary_of,
    train_tiny,
)
from tests.toy_envs import Fork

STORED = ROOT / "tests/data/format-1"
RESUMED_IN_EVERY_RUN = {"dqfd", "compressed", "reverb-steps"}


def resumable():
    for name in RUNS:
        if name in ("pqn", "stopped"):  # They have tests of their own.
            continue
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


@pytest.mark.parametrize("name", [*RUNS, *RUNS_ON_A_LOG])
def test_a_policy_gives_the_values_that_its_release_gave(name):
    expected = json.loads((STORED / f"{name}.json").read_text())
    np.testing.assert_allclose(values_of(name, STORED / name), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", WITH_ACTIONS)
def test_a_policy_spells_its_actions_as_its_release_did(name):
    assert actions_of(name, STORED / name) == (STORED / f"{name}-actions.json").read_text().strip()


@pytest.mark.parametrize("name", ["csv-file", in_full_only("from-recording")])
def test_an_estimate_leaves_out_the_episodes_that_a_release_trained_on(name):
    expected = json.loads((STORED / f"{name}-held-out.json").read_text())
    assert held_out_of(name, STORED / name) == pytest.approx(expected)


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


@pytest.mark.parametrize("name", [x if x == "bcq" else in_full_only(x) for x in RUNS_ON_A_LOG])
def test_a_run_on_a_log_goes_on_with_its_rows_its_parameters_and_its_data(
    run_dir, name, monkeypatch
):
    shutil.copytree(STORED / name, run_dir)
    if name in LOG_FILES:
        shutil.copy(STORED / LOG_FILES[name], run_dir.parent)
        monkeypatch.chdir(run_dir.parent)
    rows, before = rows_of(run_dir), last_state(run_dir)
    logged = json.loads((run_dir / "summary.json").read_text())["logged_return"]
    steps = rows[-1]["learner_steps"] + 10
    summary = qfleet.resume(run_dir, steps=steps, learning_rate=1e-6).summary
    assert rows_of(run_dir)[: len(rows)] == rows
    assert summary["learner_steps"] >= steps
    assert summary["logged_return"] == pytest.approx(logged)
    assert_weights_are_close(last_state(run_dir), before)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "changes"), [("pqn", {"steps": 320}), ("stopped", {"stop_at_return": 100})]
)
def test_a_run_without_replay_and_one_that_stopped_early_go_on(run_dir, name, changes):
    shutil.copytree(STORED / name, run_dir)
    rows, before = rows_of(run_dir), last_state(run_dir)
    summary = qfleet.resume(run_dir, learning_rate=1e-7, **changes).summary
    assert rows_of(run_dir)[: len(rows)] == rows
    assert summary["learner_steps"] > rows[-1]["learner_steps"]
    assert_weights_are_close(last_state(run_dir), before)


@pytest.mark.full
def test_a_recording_serves_as_demonstrations(run_dir):
    shown = {"agent": "dqfd", "demonstrations": str(STORED / LOG_FILES["from-recording"])}
    train_tiny(run_dir, **RUNS["masks"], **shown, pretraining_steps=8)
    assert rows_of(run_dir)[-1]["demonstration_share"] > 0


@pytest.mark.full
def test_a_search_goes_on_and_its_config_trains(tmp_path, run_dir):
    folder = shutil.copytree(STORED / "search", tmp_path / "search")
    first = summary_of(folder / "trial-0")
    summary = qfleet.train(folder / "best.toml", run_dir=run_dir).summary
    assert summary["learner_steps"] == first["learner_steps"]
    assert main(["tune", *flags(**SEARCH, trials=2, run_dir=folder)]) == 0
    assert summary_of(folder / "trial-0") == first
    assert sorted(path.name for path in folder.glob("trial-*")) == ["trial-0", "trial-1"]


def assert_weights_are_close(after, before):
    for weights in (key for key in before if key.startswith("params/") and key.endswith("/w")):
        np.testing.assert_allclose(after[weights], before[weights], atol=1e-3)
