"""Runs on a Ray that qfleet starts."""

import contextlib
import os
import re
import shutil
import signal
import sys

import psutil
import pytest

from tests.launch.faults import audit, fragile_run, goes_on, hurry
from tests.launch.ray_cluster import workers_of
from tests.support import (
    TINY,
    Command,
    flags,
    is_learning,
    last_state,
    qfleet_command,
    rows_of,
    summary_of,
    wait_for,
)

pytestmark = pytest.mark.ray

ON_RAY = TINY | {"env": "CartPole-v1", "launch": "ray"}


def check_it_wants_a_token_and_listens_on_the_loopback(run, folder):
    [server] = [p for p in run.survivors() if p.name() == "gcs_server"]
    assert server.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    listening = set()
    for process in run.survivors():
        with contextlib.suppress(psutil.NoSuchProcess):
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    [port] = {c.laddr.port for c in server.net_connections() if c.status == "LISTEN"}
    script = f"""
import grpc
from ray.core.generated import gcs_service_pb2 as messages, gcs_service_pb2_grpc as services
stub = services.NodeInfoGcsServiceStub(grpc.insecure_channel("127.0.0.1:{port}"))
try:
    stub.GetClusterId(messages.GetClusterIdRequest(), timeout=60)
except grpc.RpcError as error:
    print(error.code())
"""
    with Command(folder, "-c", script) as stranger:
        assert stranger.finish() == 0, stranger.output
        assert "UNAUTHENTICATED" in stranger.output


def test_ray_is_private_and_a_killed_learner_and_evaluator_come_back(tmp_path, run_dir):
    settings = fragile_run(tmp_path) | {"launch": "ray", "steps": 5000, "eval_every": 500}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as run:
        run.wait_until(lambda: is_learning(run_dir) and any(run_dir.glob("checkpoints/replay-*")))
        actors = workers_of(run, "Actor")
        for role in ("Learner", "Evaluator"):
            workers_of(run, role)[0].kill()
        run.wait_until(goes_on(run_dir))
        assert workers_of(run, "Actor") == actors
        check_it_wants_a_token_and_listens_on_the_loopback(run, tmp_path)
        hurry(tmp_path)
        assert run.finish() == 0, run.output
        assert "The learner failed. Restart 1" in run.output
        assert "The evaluator failed. Restart 1" in run.output
        assert "Resuming at step" in run.output
    summary, steps = summary_of(run_dir), [row["env_steps"] for row in rows_of(run_dir)]
    assert 5000 <= summary["env_steps"] < 5000 + 2 * 8
    assert steps == sorted(set(steps))
    assert (summary["eval_return"], summary["learner_restarts"]) == (5, 1)
    open_windows = 2 * 2
    stored = audit(next(run_dir.glob("checkpoints/replay-*")), "embedded")
    assert stored + summary["dropped_transitions"] + open_windows == summary["env_steps"]


@pytest.mark.full
def test_under_uv_run_workers_keep_the_callers_folder_and_address_only_the_loopback(
    tmp_path, run_dir
):
    code = "import gymnasium, os\ndef make():\n    open(f'seen-{os.getpid()}', 'w').close()\n"
    (tmp_path / "sim.py").write_text(code + "    return gymnasium.make('CartPole-v1')\n")
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "trace=connect,sendto,sendmsg"]
    prefix = strace if shutil.which("strace") else []
    uv = ("-m", "uv", "run", "--no-project", "--offline", "--python", sys.executable, "python")
    arguments = flags(**ON_RAY | {"env": "sim:make"}, run_dir=run_dir)
    with Command(tmp_path, *uv, "-m", "qfleet", "train", *arguments, prefix=prefix) as run:
        assert run.finish() == 0, run.output
    assert len(list(tmp_path.glob("seen-*"))) == 3  # The caller, the actor and the evaluator.
    if not prefix:
        pytest.skip("the check of addresses needs strace")
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert {"127.0.0.1"} <= {address.removeprefix("::ffff:") for address in addresses}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.full
def test_sigkill_of_the_command_ends_every_process_of_ray(tmp_path, run_dir):
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **ON_RAY | {"steps": 10**9}) as run:
        run.wait_until(lambda: is_learning(run_dir))
        assert len(run.survivors()) >= 4
        run.process.kill()
        wait_for(lambda: not run.survivors(), seconds=60)


@pytest.mark.full
def test_a_slow_learner_makes_nothing_pile_up_and_a_signal_meanwhile_saves_the_run(
    tmp_path, run_dir
):
    script = f"""
import time, jax, haiku, qfleet
def slow(observation):
    jax.debug.callback(lambda: time.sleep(1 / 3 * (len(observation) == 16)))
    return haiku.Linear(4)(observation)
try:
    qfleet.train(torso=slow, run_dir="run", **{ON_RAY | {"steps": 10**9, "actors": 2}!r})
except KeyboardInterrupt:
    raise SystemExit(42)
"""
    with Command(tmp_path, "-c", script) as run:
        run.wait_until(lambda: any(row["learner_steps"] >= 20 for row in rows_of(run_dir)))
        os.killpg(run.process.pid, signal.SIGTERM)
        assert run.finish() == 42
        assert "qfleet.resume" in run.output
        assert "Traceback" not in run.output
        assert not run.survivors()
    assert last_state(run_dir)["steps"] >= 20
    assert any(run_dir.glob("checkpoints/replay-*"))
    for row in rows_of(run_dir):
        paid_for = TINY["min_replay_size"] + row["learner_steps"] * 16 / 2
        assert row["env_steps"] <= paid_for + 8 * 32


def test_parameters_are_stored_once_and_freed(tmp_path):
    script = """
import numpy as np, psutil, ray, types
from ray._private.internal_api import memory_summary
from qfleet.launch.ray.processes import RayLink
from qfleet.launch.ray.service import pack
from qfleet.learners.variable_server import VariableServer
from qfleet.messages import Snapshot

ray.init(num_cpus=0, include_dashboard=False, object_store_memory=100 * 2**20)
source = types.SimpleNamespace(version=0)
def fetch(held):
    if held != source.version:
        return Snapshot(source.version, np.full(10 * 2**20, source.version, np.uint8))
source.fetch = fetch
server, references, sizes = VariableServer(source, pack), set(), []
for fetched in range(1000):
    source.version = fetched // 10
    stored = server.fetch(held_version=-1)
    references.add(stored.params.hex())
    assert ray.get(stored.params)[-1] == source.version
    sizes.append(psutil.Process().memory_info().rss)
assert len(references) == 100
assert server.fetch(held_version=99) is None
assert max(sizes) - sizes[100] < 150 * 2**20  # A gigabyte has gone through.
assert "Spilled" not in memory_summary(ray.get_runtime_context().gcs_address, stats_only=True)

link = RayLink(None)
for size in (10, 2**20):  # The first never enters the object store.
    link._stored = Snapshot(size, pack({"w": np.arange(size)}))
    assert isinstance(link._stored.params, ray.ObjectRef) == (size > 10)
    assert link.fetch(held_version=-1).params["w"][-1] == size - 1
"""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "any"}  # Or Ray leaves one in ~/.ray.
    with Command(tmp_path, "-c", script, env=token) as command:
        assert command.finish() == 0, command.output
