import fcntl
import json
import shutil
import signal
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import qfleet
from qfleet.runs.directory import RunDirectory
from tests.support import (
    LAUNCHPAD,
    LOCAL,
    RAY,
    ROOT,
    Command,
    in_full_only,
    last_state,
    rows_of,
    same_arrays,
    train_tiny,
)
from tests.toy_envs import Fork

SETTINGS = {"agent": "rainbow", "actors": 2, "eval_every": 200, "steps": 1000}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    seen = []
    result = train_tiny(tmp_path_factory.mktemp("run"), on_metrics=seen.append, **SETTINGS)
    return result, seen


def test_the_config_file_repeats_the_run_exactly_in_another_process(run, tmp_path):
    arguments = ["train", run[0].run_dir / "config.toml", "--checkpoint-every", "0.01"]
    with Command(tmp_path, "-m", "qfleet", *arguments) as command:
        assert command.finish() == 0, command.output
    [repeat] = (tmp_path / "runs").iterdir()
    assert same_arrays(last_state(repeat), last_state(run[0].run_dir))


def test_the_summary_and_the_metrics_hold_what_is_promised(run):
    result, seen = run
    stored = json.loads((result.run_dir / "summary.json").read_text())
    assert stored == result.summary | {"format_version": 1}
    promised = {"env_steps", "learner_steps", "samples_per_insert", "steps_per_second"}
    assert stored.keys() >= promised | {"wall_seconds", "eval_return", "actor_restarts"}
    rows = rows_of(result.run_dir)
    assert rows == [row | {"format_version": 1} for row in seen]
    assert (np.diff([row["env_steps"] for row in rows]) > 0).all()
    assert rows[-1]["env_steps"] == stored["env_steps"]
    assert (
        rows[-1]["learner_steps"] == stored["learner_steps"] == last_state(result.run_dir)["steps"]
    )
    assert set().union(*rows) >= {
        *("episode_return", "eval_return", "loss", "value", "priority", "policy_lag"),
        *("actors_waiting", "learner_waiting", "evaluator_waiting"),
    }


def test_tensorboard_events_match_the_rows(run):
    data, events = next(run[0].run_dir.glob("events.out.tfevents.*")).read_bytes(), []
    while data:  # A record is a length, its checksum, the bytes and theirs.
        [length] = struct.unpack("<Q", data[:8])
        events.append(Event.FromString(data[12 : 12 + length]))
        data = data[16 + length :]
    scalars = [event for event in events if event.HasField("summary")]
    for event, row in zip(scalars, run[1], strict=True):
        values = {value.tag: value.simple_value for value in event.summary.value}
        assert values | {"env_steps": event.step} == pytest.approx(row, rel=1e-6)


def test_a_policy_gives_the_same_values_in_a_new_process(run, tmp_path):
    observations = np.linspace(-1, 1, 12).reshape(3, 4)
    script = f"""
import sys, qfleet
policy = qfleet.load({str(run[0].run_dir / "policy.safetensors")!r})
print([policy.q_values(row).tolist() for row in {observations.tolist()}])
assert not {{"rlax", "tensorflow"}} & sys.modules.keys()
"""
    with Command(tmp_path, "-c", script) as command:
        assert command.finish() == 0, command.output
        values = json.loads(command.output.splitlines()[-1])
    np.testing.assert_allclose(values, qfleet.load(run[0].run_dir).q_values(observations), 1e-5)


def test_an_observation_of_the_wrong_shape_is_named(run):
    with pytest.raises(qfleet.InputError, match=r"shape \(3,\), but its space says \(4,\)"):
        qfleet.load(run[0].run_dir)(np.zeros(3))


def test_train_leaves_a_directory_that_holds_a_run_alone(run):
    before = {path: path.stat().st_mtime_ns for path in run[0].run_dir.rglob("*")}
    with pytest.raises(qfleet.InputError, match="already holds a run"):
        train_tiny(run[0].run_dir)
    assert {path: path.stat().st_mtime_ns for path in run[0].run_dir.rglob("*")} == before


def test_init_from_brings_the_network_and_its_parameters(run, tmp_path):
    result = train_tiny(
        tmp_path / "a", init_from=run[0].run_dir, learning_rate=0, seed=5, steps=200
    )
    values = [qfleet.load(each.run_dir).q_values(np.ones(4)) for each in (result, run[0])]
    np.testing.assert_array_equal(*values)
    with pytest.raises(qfleet.InputError, match="another network"):
        train_tiny(tmp_path / "b", init_from=run[0].run_dir, hidden_sizes=[5])
    with pytest.raises(qfleet.InputError, match="holds a rainbow policy"):
        train_tiny(tmp_path / "b", init_from=run[0].run_dir, agent="dqn")
    with pytest.raises(qfleet.InputError, match="not the one of"):
        train_tiny(tmp_path / "b", "Acrobot-v1", init_from=run[0].run_dir)


def test_a_failed_last_checkpoint_is_not_hidden_by_the_interrupt(copy, run_dir):
    def interrupt(row):
        shutil.rmtree(run_dir / "checkpoints")
        (run_dir / "checkpoints").touch()
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(qfleet.RunError, match="Cannot write"):
        qfleet.resume(run_dir, steps=700, on_metrics=interrupt)


def test_divergence_stops_the_run_before_it_is_saved(run_dir):
    with pytest.raises(qfleet.RunError, match="diverged"):
        train_tiny(run_dir, learning_rate=1e30, checkpoint_every=1e-9, eval_every=1)
    assert all(np.isfinite(array).all() for array in last_state(run_dir).values())
    assert last_state(run_dir)["steps"] < 10


def test_a_run_on_another_host_is_seen_by_its_lock_file(copy):
    """Across NFS, that is the only lock to be seen."""
    directory = RunDirectory(copy)
    with directory.held(), (copy / ".lock").open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    with (copy / ".lock").open("x") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(qfleet.InputError, match="Another process is running"):
            qfleet.resume(copy, steps=700)
    with directory.reserved(), directory.held():  # A file alone is no lock.
        assert directory.is_locked()


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_a_second_resume_is_kept_out_from_before_the_first_plans(run_dir, pairing):
    shutil.copytree(ROOT / "tests/data/format-1/embedded", run_dir)
    steps, refusals = rows_of(run_dir)[-1]["env_steps"], []

    def resume_again():
        try:
            qfleet.resume(run_dir, steps=steps + 100)
        except qfleet.InputError as refusal:
            refusals.append(str(refusal))

    def make_env():
        if not refusals:  # The first is made to plan the run.
            resume_again()
        return Fork()

    qfleet.resume(
        run_dir, steps=steps + 50, env=make_env, on_metrics=lambda _: resume_again(), **pairing
    )
    assert len(refusals) > 1
    assert all("Another process is running" in refusal for refusal in refusals)
    assert RunDirectory(run_dir).read_config()["steps"] == steps + 50
    assert RunDirectory(run_dir).read_summary()


def test_a_reservation_leaves_nothing_behind(tmp_path):
    with RunDirectory(tmp_path / "runs/a").reserved():
        assert (tmp_path / "runs/a").is_dir()
    assert not list(tmp_path.iterdir())
