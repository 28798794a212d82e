"""Runs on a Ray cluster that is already there. Ray takes our word for what a node has."""

import json
import signal
import sys
import time

import pytest

import qfleet
from qfleet.config.layers import new_config
from qfleet.runs.checkpoints import Counters
from qfleet.system.tensors import read_tensors
from tests.launch.faults import (
    PARTITION_SECONDS,
    audit,
    fragile_run,
    goes_on,
    last_row,
    order,
    side_by_side,
)
from tests.launch.ray_cluster import Cluster, workers_of
from tests.support import (
    TINY,
    checkpoints_of,
    flags,
    is_learning,
    summary_of,
    train_tiny,
)

pytestmark = pytest.mark.ray

GPUS, TPUS = {"GPU": 4.0, "accelerator_type:M60": 1.0}, {"TPU": 4.0}
APPLE = {"GPU": 1.0, "accelerator_type:M2-Pro": 1.0}
HOLDER = """
import ray, time
ray.init("auto")
holder = ray.remote(num_gpus=1, num_cpus=0)(type("Holder", (), {"ready": lambda _: 0})).remote()
ray.get(holder.ready.remote())
while ray.available_resources().get("GPU"):
    time.sleep(0.1)
print("holding")
time.sleep(600)
"""
WITNESS = """
import json, os, pathlib, gymnasium, haiku, jax, ray

def note(kind):
    if ray.is_initialized() and (actor := ray.get_runtime_context()).get_actor_id():
        seen = [kind, actor.get_accelerator_ids()["GPU"], jax.config.jax_platforms]
        seen += [os.environ.get("CUDA_VISIBLE_DEVICES"), actor.get_assigned_resources()]
        pathlib.Path({folder!r}, f"{{kind}}-{{os.getpid()}}.json").write_text(json.dumps(seen))

def make():
    note("player")
    return gymnasium.make("CartPole-v1")

def torso(observation):
    if len(observation) == {batch_size}:
        note("learner")
    return haiku.Linear(4)(observation)
"""
ON_A_SMALL_MACHINE = """
import sys, qfleet.cli, qfleet.replay.capacity as capacity
capacity.usable_memory = lambda: 1
sys.exit(qfleet.cli.main())
"""
WITNESSED = TINY | {"env": "witness:make", "torso": "witness:torso", "launch": "ray"}


def add_witness(folder):
    """Writes a user's module that notes, in `folder`, what each role has been given."""
    folder.mkdir()
    code = WITNESS.format(folder=str(folder), batch_size=TINY["batch_size"])
    (folder / "witness.py").write_text(code)
    return folder


def notes_of(folder):
    """The learner's, and then the others'."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def the_learner_gets_what_it_needs_or_says_what_it_waits_for(folder, run_dir):
    with Cluster(folder) as cluster:
        cluster.start("head", num_cpus=2, num_gpus=1, include_dashboard=True)
        holder = cluster.run("head", "-c", HOLDER.replace("auto", cluster.address))
        holder.wait_until(lambda: "holding" in holder.output)

        # A submitted job trains on its working directory, and on the CPU it needs no GPU.
        code = add_witness(folder / "job")
        arguments = flags(**WITNESSED, run_dir=folder / "cpu", learner_device="cpu")
        job = cluster.submit(sys.executable, "-m", "qfleet", "train", *arguments, cwd=code)
        assert job.finish() == 0, job.output
        assert summary_of(folder / "cpu")["learner_steps"] > 0
        assert notes_of(code)[0][4] == {"CPU": 1}
        assert "The learner is waiting" not in job.output

        # The user's module reaches every role, and the caller's memory is of no account.
        code = add_witness(folder / "code")
        fleet = {"address": cluster.address, "actors": 3, "cpus_per_actor": 0.5}
        arguments = flags(**WITNESSED, **fleet, run_dir=run_dir)
        run = cluster.run("head", "-c", ON_A_SMALL_MACHINE, "train", *arguments, cwd=code)
        run.wait_until(lambda: "The learner is waiting for 1 GPU" in run.output)
        holder.kill()
        assert run.finish() == 0, run.output
        assert cluster.nodes["head"].process.poll() is None
        learner, *players = notes_of(code)
        assert (learner[:2], learner[3:]) == (["learner", ["0"]], ["0", {"GPU": 1}])
        assert [player[:4] for player in players] == [["player", [], "cpu", ""]] * 4
        assert summary_of(run_dir)["learner_device"] == "cpu"  # What it really had.

        huge = {"max_replay_size": 10**9, "steps": 10**9}
        run = cluster.train(**TINY | huge, env="CartPole-v1", run_dir=folder / "huge")
        assert run.finish() == 2, run.output
        assert "Lower max_replay_size" in run.output

        run = cluster.train(**TINY, env="CartPole-v1", run_dir=folder / "tpu", learner_device="tpu")
        assert run.finish() == 2, run.output
        assert "learner_device is tpu, but no node of Ray" in run.output


def nodes_that_join_are_cut_off_for_30_s_or_leave_change_only_the_speed(folder, run_dir):
    def has_actors(count):
        return lambda: last_row(run_dir)["actors"] == count

    with Cluster(folder, ["first", "second"]) as cluster:
        cluster.start("head", num_cpus=0)
        cluster.start("first", num_cpus=1)
        run = cluster.train(**fragile_run(folder), run_dir=run_dir)
        run.wait_until(lambda: is_learning(run_dir))
        assert "room for 1 of 2 actors" in run.output
        [learner] = workers_of(cluster.nodes["head"], "Learner")

        # The worst moment: the actor's call has arrived, and its answer will be lost.
        learner.suspend()
        time.sleep(2)
        cluster.network.cut("first")
        learner.resume()
        time.sleep(PARTITION_SECONDS)
        cluster.network.heal("first")
        run.wait_until(goes_on(run_dir))
        order(folder, "raise")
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


test_that = pytest.mark.full(
    side_by_side(
        nodes_that_join_are_cut_off_for_30_s_or_leave_change_only_the_speed,
        the_learner_gets_what_it_needs_or_says_what_it_waits_for,
    )
)


@pytest.mark.parametrize(
    ("wanted", "nodes", "needs"),
    [
        ("auto", [{}, TPUS, GPUS], {"GPU": 2}),
        ("tpu", [GPUS, TPUS], {"TPU": 4}),
        ("cpu", [GPUS, TPUS], {}),
        ("auto", [APPLE], {}),
    ],
)
def test_what_the_learner_asks_for(wanted, nodes, needs):
    from qfleet.launch.ray.driver import accelerators_for

    config = new_config("cartpole", {"learner_device": wanted, "learner_devices": 2})
    assert accelerators_for(config, nodes) == needs


def test_a_gpu_that_no_node_has_is_refused():
    from qfleet.launch.ray.driver import accelerators_for

    config = new_config("cartpole", {"learner_device": "gpu"})
    with pytest.raises(qfleet.InputError, match="learner_device is gpu, but no node of Ray"):
        accelerators_for(config, [TPUS, APPLE])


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
