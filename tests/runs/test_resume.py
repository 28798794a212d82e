import dataclasses
import random
import re
import shutil
import subprocess
import time

import numpy as np
import pytest

import qfleet
from qfleet.config.config_file import parse_config
from qfleet.config.layers import resumed_config
from qfleet.launch.planner import plan_new, plan_resumed
from qfleet.runs.checkpoints import newest_checkpoint
from qfleet.runs.directory import RunDirectory
from qfleet.runs.metrics import read_rows
from qfleet.runs.saved_replay import usable_replay
from tests.runs.simulators import ONE_ENV
from tests.support import (
    LAUNCHPAD,
    LOCAL,
    RAY,
    REVERB,
    TINY,
    Command,
    checkpoints_of,
    in_full_only,
    last_state,
    qfleet_command,
    rows_of,
    same_arrays,
    summary_of,
    train_tiny,
    wait_for,
)
from tests.toy_envs import Bandit, Fork


def check_metrics_are_whole(run_dir, budget):
    steps = [row["env_steps"] for row in rows_of(run_dir)]
    gaps = np.diff([0, *steps])
    assert (gaps > 0).all()
    assert gaps.max() <= budget / 100 + 1000
    assert steps[-1] >= budget


@pytest.mark.parametrize("pairing", [LOCAL, REVERB, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_everything_carries_on(request, run_dir, pairing):
    if pairing:
        train_tiny(run_dir, **ONE_ENV | pairing)
    else:
        request.getfixturevalue("copy")
    assert summary_of(run_dir)["env_steps"] == 600
    state, rows = last_state(run_dir), rows_of(run_dir)
    summary = qfleet.resume(run_dir, steps=1000).summary
    assert (summary["env_steps"], summary["episodes"]) == (1000, 1000)
    assert summary["learner_steps"] == (1000 - 100) * 2 // 16
    # Resuming saves what it restored before it takes a step.
    shutil.move(checkpoints_of(run_dir)[-1], run_dir / "set-aside")
    assert same_arrays(last_state(run_dir), state)
    assert rows_of(run_dir)[: len(rows)] == rows
    row = rows_of(run_dir)[len(rows)]
    assert row["replay_size"] >= row["env_steps"] > 600
    assert row["epsilon"] == pytest.approx(0.4, abs=0.02)
    assert row["importance_exponent"] == pytest.approx(row["env_steps"] / 1000)
    check_metrics_are_whole(run_dir, 1000)


@pytest.mark.parametrize("pairing", [LOCAL, REVERB, in_full_only(LAUNCHPAD)])
def test_a_new_ratio_or_capacity_is_applied_or_refused(run_dir, pairing):
    def interrupt_once_blocked(row):
        if row["replay_size"] > 100:
            raise KeyboardInterrupt

    settings = ONE_ENV | pairing | {"samples_per_insert": 10_000}
    with pytest.raises(KeyboardInterrupt):
        train_tiny(run_dir, on_metrics=interrupt_once_blocked, **settings)
    changes = {"samples_per_insert": 4, "max_replay_size": 100}
    if pairing:
        with pytest.raises(qfleet.InputError, match="only with the max_replay_size"):
            qfleet.resume(run_dir, **changes)
        del changes["max_replay_size"]
    assert qfleet.resume(run_dir, **changes).summary["samples_per_insert"] == pytest.approx(4, 0.02)
    if not pairing:
        assert len(np.load(next(run_dir.glob("checkpoints/replay-*/priorities.npy")))) == 100


def test_a_full_table_that_is_older_than_the_checkpoint_counts_what_it_lacks(
    copy, run_dir, tmp_path
):
    [older] = run_dir.glob("checkpoints/replay-*")
    shutil.copytree(older, tmp_path / "older")
    qfleet.resume(run_dir, steps=650, max_replay_size=200)
    shutil.rmtree(next(run_dir.glob("checkpoints/replay-*")))
    shutil.move(tmp_path / "older", older)
    before = summary_of(run_dir)["dropped_transitions"]  # What the smaller table could not hold.
    assert qfleet.resume(run_dir, steps=700).summary["dropped_transitions"] == before + 50


@pytest.mark.parametrize(("steps", "is_said"), [(6000, False), (10**6, True)])
def test_a_much_larger_budget_is_told_that_the_pace_stays(run_dir, capsys, steps, is_said):
    plan = plan_new(None, {"env": ONE_ENV["env"], "steps": 5000, "run_dir": run_dir})
    with plan.claimed():
        pass
    plan_resumed(plan.directory, dataclasses.replace(plan.config, steps=steps))
    assert ("keeps a short run's pace" in capsys.readouterr().err) == is_said


def test_a_resume_adds_its_changes_to_what_the_config_marks_as_given(copy):
    directory = RunDirectory(copy)
    before = directory.read_config()
    assert not {"checkpoint_every", "max_restarts"} & set(before.given)
    changes = {"steps": 700, "checkpoint_every": 7}
    plan = plan_resumed(directory, resumed_config(before, changes))
    after = parse_config(plan.config_toml, directory.config)
    assert set(after.given) == {*before.given, "checkpoint_every"}
    assert after == before | changes


def test_a_wrong_path_is_an_error(tmp_path):
    with pytest.raises(qfleet.InputError, match="holds no run"):
        qfleet.resume(tmp_path / "typo")
    assert not any(tmp_path.iterdir())


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [cut_off, flip_a_bit])
def test_a_damaged_checkpoint_gives_way_to_the_older_by_name(copy, capsys, damage):
    older, newest = checkpoints_of(copy)
    damage(newest)
    assert newest_checkpoint(RunDirectory(copy)).path == older
    assert f"Using the older checkpoint {older.name}" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [cut_off, flip_a_bit])
def test_damaged_replay_is_passed_over_and_named(copy, capsys, damage):
    config = plan_new(None, TINY | ONE_ENV).config
    run_id = plan_resumed(RunDirectory(copy), config).run_id
    assert usable_replay(copy / "checkpoints", config, run_id)
    damage(next(copy.glob("checkpoints/replay-*/r_t.npy")))
    assert usable_replay(copy / "checkpoints", config, run_id) is None
    assert "is damaged or cut off" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [cut_off, lambda path: path.unlink()])
def test_with_no_whole_checkpoint_there_is_no_fresh_start(copy, damage):
    rows = rows_of(copy)
    for path in checkpoints_of(copy):
        damage(path)
    with pytest.raises(qfleet.InputError, match="no whole checkpoint"):
        qfleet.resume(copy, steps=700)
    assert rows_of(copy) == rows


def test_a_run_goes_on_past_a_damaged_checkpoint_replay_and_row(copy, capsys):
    cut_off(checkpoints_of(copy)[-1])
    flip_a_bit(next(copy.glob("checkpoints/replay-*/r_t.npy")))
    metrics = copy / "metrics.jsonl"
    metrics.write_bytes(b"\0" + metrics.read_bytes()[1:])
    qfleet.resume(copy, steps=800)
    list(read_rows(metrics))
    assert re.search(r"the table refills.*line 1, is damaged", capsys.readouterr().err, re.DOTALL)
    metrics.write_bytes(b"{" + metrics.read_bytes()[1:])
    assert rows_of(copy)[-1]["replay_size"] == 800 - 560
    check_metrics_are_whole(copy, 800)


def test_a_finished_run_and_a_smaller_budget_change_nothing(copy):
    before = checkpoints_of(copy)
    assert qfleet.resume(copy).summary["env_steps"] == 600
    with pytest.raises(qfleet.InputError, match="budget for the whole run"):
        qfleet.resume(copy, steps=500)
    assert checkpoints_of(copy) == before


@pytest.mark.launchpad
def test_a_run_moves_between_launchers_and_actor_counts(copy, capsys):
    steps_before = last_state(copy)["steps"]
    summary = qfleet.resume(copy, steps=1000, launch="launchpad", actors=2).summary
    assert "the table refills" in capsys.readouterr().err
    assert summary["learner_steps"] > steps_before
    qfleet.resume(copy, steps=1200, launch="local", actors=3)
    assert rows_of(copy)[-1]["replay_size"] >= 600


def test_an_environment_that_a_file_cannot_name_is_asked_for(run_dir):
    train_tiny(run_dir, **ONE_ENV | {"env": lambda: Bandit(), "steps": 200})
    with pytest.raises(qfleet.InputError, match="env=make_env"):
        qfleet.resume(run_dir, steps=700)
    with pytest.raises(qfleet.InputError, match="not the one of"):
        qfleet.resume(run_dir, steps=700, env=Fork)
    assert qfleet.resume(run_dir, steps=220, env=lambda: Bandit()).summary["env_steps"] == 220


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(tmp_path, run_dir):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    (disk := tmp_path / "disk").mkdir()
    settings = TINY | {"env": "CartPole-v1", "run_dir": "disk/run", "checkpoint_every": 1e-9}
    inner = f"""
import contextlib, shutil, subprocess, qfleet
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", {str(disk)!r}], check=True)
def fill(row):
    with contextlib.suppress(OSError), open("disk/filler", "ab", buffering=0) as file:
        while row["env_steps"] > 300:
            file.write(bytes(4096))
try:
    qfleet.train(on_metrics=fill, **{settings!r})
except qfleet.RunError as error:
    print(error)
shutil.copytree("disk/run", "run")
"""
    outer = (
        f"import os, sys; os.execvp('unshare', ['unshare', '-rm', sys.executable, '-c', {inner!r}])"
    )
    with Command(tmp_path, "-c", outer) as command:
        assert command.finish() == 0, command.output
        assert "the disk is full" in command.output
        assert "Replay was not saved" in command.output
    assert last_state(run_dir)["steps"] > 0
    qfleet.resume(run_dir)
    check_metrics_are_whole(run_dir, 600)


def kill_and_resume(tmp_path, run_dir, kills, *arguments, **settings):
    """Some kills land in start-up, and the rest soon after the run has logged a new row."""
    chance = random.Random(0)
    for kill in range(kills):
        if kill == 0:
            command = qfleet_command(tmp_path, "train", *arguments, run_dir=run_dir, **settings)
        else:
            command = qfleet_command(tmp_path, "resume", run_dir)
        with command:
            if kill % 4 == 3:
                time.sleep(chance.uniform(0, 4))
            else:
                rows = rows_of(run_dir)
                command.wait_until(lambda rows=rows: rows_of(run_dir)[-1:] not in ([], rows[-1:]))
                if kill % 4:
                    known = max((row["learner_steps"] for row in rows_of(run_dir)), default=0)
                    command.wait_until(lambda n=known: rows_of(run_dir)[-1]["learner_steps"] > n)
                for intrude in (qfleet.resume, train_tiny):  # A second process is kept out.
                    with pytest.raises(qfleet.InputError, match="Another process"):
                        intrude(run_dir)
                time.sleep(chance.uniform(0, 0.2))
            assert command.process.poll() is None, command.output
        wait_for(lambda: not RunDirectory(run_dir).is_locked())  # A fleet's learner dies later.
    return qfleet.resume(run_dir).summary


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(REVERB), in_full_only(LAUNCHPAD)])
def test_sigkill_loses_nothing_that_was_saved(tmp_path, run_dir, pairing):
    settings = TINY | {"env": "CartPole-v1", "steps": 20_000, "checkpoint_every": 0.05}
    summary = kill_and_resume(tmp_path, run_dir, 2, **settings | pairing)
    assert summary["samples_per_insert"] == pytest.approx(2, rel=0.02)
    check_metrics_are_whole(run_dir, 20_000)


@pytest.mark.full
def test_twenty_sigkills_still_end_with_the_full_budget_and_a_solved_policy(tmp_path, run_dir):
    settings = {"steps": 150_000, "checkpoint_every": 0.1}
    assert kill_and_resume(tmp_path, run_dir, 20, "cartpole", **settings)["eval_return"] >= 475
    check_metrics_are_whole(run_dir, 150_000)


@pytest.mark.parametrize(
    "pairing", [LOCAL, in_full_only({"launch": "compiled"}), *map(in_full_only, (LAUNCHPAD, RAY))]
)
def test_one_call_starts_a_run_goes_on_with_it_and_leaves_it_finished(run_dir, capsys, pairing):
    def interrupt(row):
        if row["learner_steps"]:
            raise KeyboardInterrupt

    settings = {"resume": True, "steps": 20_000, "samples_per_insert": 0.25, **pairing}
    with pytest.raises(KeyboardInterrupt):
        train_tiny(run_dir, **settings, on_metrics=interrupt)
    begun = rows_of(run_dir)
    summary = train_tiny(run_dir, **settings, on_metrics=None).summary
    assert rows_of(run_dir)[: len(begun)] == begun
    check_metrics_are_whole(run_dir, 20_000)
    assert train_tiny(run_dir, **settings).summary == summary
    assert train_tiny(run_dir, **settings, dry_run=True)["steps"] == 20_000
    with pytest.raises(qfleet.InputError, match="hidden_sizes cannot change"):
        train_tiny(run_dir, **settings, hidden_sizes=(8,))


def test_that_call_takes_each_seed_as_it_finds_it(run_dir):
    [first] = train_tiny(run_dir, seeds=[1], resume=True, steps=200)
    results = train_tiny(run_dir, seeds=[0, 1], resume=True, steps=200)
    assert [result.config.seed for result in results] == [0, 1]
    assert results[1].summary == first.summary
    with pytest.raises(qfleet.InputError, match="needs run_dir"):
        qfleet.train("cartpole", resume=True)


def test_that_call_may_name_files_and_an_earlier_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_tiny("first", steps=200)
    qfleet.evaluate("first", episodes=20, eval_epsilon=1, record="log.safetensors")
    on_log = {"data": "log.safetensors", "progress": False, "init_from": "first"}
    for steps in (20, 40):
        result = qfleet.train(**on_log, steps=steps, run_dir="second", resume=True)
        assert result.summary["learner_steps"] == steps
    assert rows_of("second")[0]["env_steps"] <= 20


def test_the_learner_is_saved_before_any_simulator_is_closed(run_dir):
    saved = []

    class SlowToClose(Bandit):
        def close(self):
            if rows_of(run_dir):
                saved.append(len(checkpoints_of(run_dir)))

    def interrupt(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_tiny(run_dir, SlowToClose, on_metrics=interrupt, vectorization="sync")
    assert set(saved) == {2}  # The first checkpoint is from the start.
