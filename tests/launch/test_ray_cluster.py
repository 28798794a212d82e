"""Runs on a Ray cluster that is already there."""

import json
import shutil
import signal
import sys
import time

import pytest

import qfleet
from qfleet.runs.counters import Counters
from qfleet.system.tensors import read_tensors
from tests.launch.faults import audit, fragile_run, goes_on, last_row, order
from tests.launch.ray_cluster import Cluster, workers_of
from tests.support import (
    ROOT,
    TINY,
    checkpoints_of,
    flags,
    is_learning,
    summary_of,
    train_tiny,
)

WITNESS = """
import json, os, pathlib, gymnasium, haiku, jax, ray

def note(kind):
    if ray.is_initialized() and (actor := ray.get_runtime_context()).get_actor_id():
        seen = [kind, actor.get_accelerator_ids()["GPU"], jax.config.jax_platforms]
        seen.append(os.environ.get("CUDA_VISIBLE_DEVICES"))
        pathlib.Path({folder!r}, f"{{kind}}-{{os.getpid()}}.json").write_text(json.dumps(seen))

def make():
    note("player")
    return gymnasium.make("CartPole-v1")

def torso(observation):
    if len(observation) == {batch_size}:
        note("learner")
    return haiku.Linear(4)(observation)
"""


@pytest.mark.full
@pytest.mark.ray
def test_the_learner_alone_gets_the_gpu_and_the_users_module_reaches_all(tmp_path, run_dir):
    code = WITNESS.format(folder=str(tmp_path), batch_size=TINY["batch_size"])
    (tmp_path / "witness.py").write_text(code)
    with Cluster(tmp_path) as cluster:
        cluster.start("head", num_cpus=1, num_gpus=1)  # Ray takes our word for it.
        settings = {"env": "witness:make", "torso": "witness:torso", "run_dir": run_dir}
        run = cluster.train(**TINY | settings, actors=2, cpus_per_actor=0.5)
        assert run.finish() == 0, run.output
        assert cluster.nodes["head"].process.poll() is None
    learner, *players = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json")))
    assert (learner[:2], learner[3]) == (["learner", ["0"]], "0")
    assert players == [["player", [], "cpu", ""]] * 3


@pytest.mark.ray
@pytest.mark.full
def test_a_submitted_job_trains_on_its_working_directory(tmp_path, run_dir):
    code = tmp_path / "code"
    code.mkdir()
    shutil.copy(ROOT / "examples/own_environment.py", code / "simulator.py")
    settings = flags(**TINY, env="simulator:Corridor", launch="ray", run_dir=run_dir)
    with Cluster(tmp_path) as cluster:
        cluster.start("head", num_cpus=1, include_dashboard=True)
        job = cluster.submit(sys.executable, "-m", "qfleet", "train", *settings, cwd=code)
        assert job.finish() == 0, job.output
    assert summary_of(run_dir)["learner_steps"] > 0


@pytest.mark.ray
@pytest.mark.full
def test_nodes_that_join_are_cut_off_for_30_s_or_leave_change_only_the_speed(tmp_path, run_dir):
    def has_actors(count):
        return lambda: last_row(run_dir)["actors"] == count

    with Cluster(tmp_path, ["first", "second"]) as cluster:
        cluster.start("head", num_cpus=0)
        cluster.start("first", num_cpus=1)
        run = cluster.train(**fragile_run(tmp_path), run_dir=run_dir)
        run.wait_until(lambda: is_learning(run_dir))
        assert "room for 1 of 2 actors" in run.output
        [learner] = workers_of(cluster.nodes["head"], "Learner")

        # The worst moment: the actor's call has arrived, and its answer will be lost.
        learner.suspend()
        time.sleep(2)
        cluster.network.cut("first")
        learner.resume()
        time.sleep(30)
        cluster.network.heal("first")
        run.wait_until(goes_on(run_dir))
        order(tmp_path, "raise")
        run.wait_until(lambda: last_row(run_dir)["actor_restarts"])
        restarts = last_row(run_dir)["actor_restarts"]

        cluster.start("second", num_cpus=2)
        run.wait_until(has_actors(2))
        cluster.nodes["first"].kill()
        run.wait_until(lambda: len(workers_of(cluster.nodes["second"], "Actor")) == 2)
        run.wait_until(lambda: last_row(run_dir)["actor_restarts"] > restarts)
        run.wait_until(goes_on(run_dir))

        assert learner.is_running()
        run.process.send_signal(signal.SIGTERM)
        assert run.finish() == 130
    # A checkpoint counts open windows as dropped. The last actor to join may have none yet.
    counters = Counters.of(read_tensors(checkpoints_of(run_dir)[-1]))
    stored = audit(next(run_dir.glob("checkpoints/replay-*")), "embedded")
    assert stored + counters.faults["dropped_transitions"] == counters.env_steps


@pytest.mark.ray
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"address": "ray://127.0.0.1:10001"}, "must be started on a node of the cluster"),
        ({"address": "auto"}, "Cannot join the Ray cluster at auto"),
        ({"address": "auto", "private_network": True}, "private_network needs"),
    ],
)
def test_a_cluster_that_cannot_be_used_is_bad_input(run_dir, monkeypatch, settings, message):
    monkeypatch.setenv("RAY_TMPDIR", str(run_dir.parent))  # Where `auto` looks for a cluster.
    with pytest.raises(qfleet.InputError, match=message):
        train_tiny(run_dir, launch="ray", **settings)
    assert not run_dir.exists()
