"""Where the learner goes in a Ray cluster. Ray takes our word for what a node has."""

import json

import pytest

import qfleet
from qfleet.config.layers import new_config
from tests.launch.ray_cluster import Cluster
from tests.support import TINY, summary_of, train_tiny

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
import json, pathlib, haiku, ray

def torso(observation):
    if len(observation) == {batch_size}:
        reserved = ray.get_runtime_context().get_assigned_resources()
        pathlib.Path({file!r}).write_text(json.dumps(reserved))
    return haiku.Linear(4)(observation)
"""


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


@pytest.mark.full
def test_a_gpu_that_no_node_has_is_refused(run_dir):
    with pytest.raises(qfleet.InputError, match="learner_device is gpu, but no node of Ray"):
        train_tiny(run_dir, launch="ray", learner_device="gpu")


@pytest.mark.full
def test_a_learner_says_what_it_waits_for_and_one_on_the_cpu_need_not(tmp_path):
    reserved = tmp_path / "reserved.json"
    code = WITNESS.format(file=str(reserved), batch_size=TINY["batch_size"])
    (tmp_path / "witness.py").write_text(code)
    settings = TINY | {"env": "CartPole-v1", "torso": "witness:torso"}
    with Cluster(tmp_path) as cluster:
        cluster.start("head", num_cpus=2, num_gpus=1)
        holder = cluster.run("head", "-c", HOLDER.replace("auto", cluster.address))
        holder.wait_until(lambda: "holding" in holder.output)
        run = cluster.train(**settings, run_dir=tmp_path / "cpu", learner_device="cpu")
        assert run.finish() == 0, run.output
        assert json.loads(reserved.read_text()) == {"CPU": 1}
        assert "waiting" not in run.output

        run = cluster.train(**settings, run_dir=tmp_path / "gpu")
        run.wait_until(lambda: "The learner is waiting for 1 GPU" in run.output)
        holder.kill()
        assert run.finish() == 0, run.output
        assert json.loads(reserved.read_text()) == {"GPU": 1}
    assert summary_of(tmp_path / "gpu")["learner_device"] == "cpu"  # What it really had.


@pytest.mark.full
def test_memory_is_checked_where_the_learner_is(tmp_path):
    small = "import sys, qfleet.cli, qfleet.replay.capacity as c; c.usable_memory = lambda: 1; "
    small += "sys.exit(qfleet.cli.main())"
    with Cluster(tmp_path) as cluster:
        cluster.start("head", num_cpus=1)
        arguments = ["cartpole", "--launch", "ray", "--address", cluster.address]
        run = cluster.run("head", "-c", small, "train", *arguments, "--steps", 2000)
        assert run.finish() == 0, run.output
        huge = {"max_replay_size": 10**9, "steps": 10**9}
        run = cluster.train(**TINY | huge, env="CartPole-v1", run_dir=tmp_path / "huge")
        assert run.finish() == 2, run.output
        assert "Lower max_replay_size" in run.output
