"""The shipped batch script, on a real Slurm. Each test prints its jobs' output if it fails."""

import itertools
import re
import time
from pathlib import Path

import pytest

import qfleet
from qfleet.config.config_file import read_config
from tests import support
from tests.clusters.slurm import Slurm
from tests.launch.faults import fragile_run, goes_on, hurry, last_row
from tests.support import is_learning, rows_of, summary_of

pytestmark = [pytest.mark.clusters, pytest.mark.timeout(1200)]

THREE_NODES = "--nodes=3 --cpus-per-task=1"
STEPS = 12_000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    print(cluster.output())
    cluster.on("login", "scancel", "--user=root")
    cluster.revive()
    for path in cluster.folder.glob("slurm-*.out"):
        path.unlink()


def wait_for(condition):
    support.wait_for(condition, pause=1)


def slow_run(folder):
    """It lasts until `hurry`, and takes no checkpoint unless it is told to stop."""
    settings = fragile_run(folder) | {"steps": STEPS, "checkpoint_every": 3600}
    del settings["actors"]
    return settings | {"run_dir": folder / "run"}


def check_it_comes_back_with_nothing_lost(slurm, job, folder):
    wait_for(lambda: slurm.field(job, "RestartCnt") == ["1"])
    wait_for(lambda: slurm.field(job, "State") == ["PENDING"])
    before = rows_of(folder / "run")
    assert 0 < before[-1]["env_steps"] < STEPS
    hurry(folder)
    slurm.on("login", "scontrol", "update", f"job={job}", "TimeLimit=60")
    assert slurm.finish(job) == ["COMPLETED"]
    rows = rows_of(folder / "run")
    assert rows[: len(before)] == before
    assert all(a["env_steps"] < b["env_steps"] for a, b in itertools.pairwise(rows))
    assert rows[-1]["env_steps"] >= STEPS
    assert summary_of(folder / "run")["rewound_steps"] == 0


def test_a_run_ends_with_a_policy_that_plays_and_only_its_learner_has_the_gpu(slurm, run_dir):
    folders = set(Path("/tmp").glob("qfleet-??????"))
    settings = {"run_dir": run_dir, "steps": 10**6, "stop_at_return": 300}
    job = slurm.submit(
        "--nodes=1 -c 1 --gpus=1 : --nodes=2 -c 1 --mem-per-cpu=1G", "cartpole", **settings
    )
    wait_for(lambda: is_learning(run_dir))
    roles = [x for x in slurm.processes() if x.command.startswith(("ray::Actor", "ray::Learner"))]
    [learner] = [x for x in roles if "Learner" in x.command]
    assert learner.node == "node2"
    assert sorted(x.node for x in roles) == ["node1", "node2", "node3"]
    assert slurm.finish(job) == ["COMPLETED"] * 2
    assert read_config(run_dir / "config.toml")["actors"] == 2
    assert qfleet.evaluate(run_dir, episodes=10)["mean_return"] > 200
    wait_for(lambda: not slurm.processes())
    assert set(Path("/tmp").glob("qfleet-??????")) <= folders


def test_a_preempted_job_comes_back(slurm, tmp_path):
    job = slurm.submit(THREE_NODES, **slow_run(tmp_path))
    wait_for(lambda: is_learning(tmp_path / "run"))
    slurm.on("login", "sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true")
    check_it_comes_back_with_nothing_lost(slurm, job, tmp_path)


def test_a_job_requeues_itself_before_its_time_limit(slurm, tmp_path):
    job = slurm.submit("--nodes=1 --cpus-per-task=1 --time=60", **slow_run(tmp_path))
    wait_for(lambda: is_learning(tmp_path / "run"))
    slurm.on("login", "scontrol", "update", f"job={job}", "TimeLimit=3")
    check_it_comes_back_with_nothing_lost(slurm, job, tmp_path)


def test_a_lost_node_only_slows_the_run_and_scancel_leaves_no_process(slurm, tmp_path, run_dir):
    job = slurm.submit(THREE_NODES, **slow_run(tmp_path))
    wait_for(lambda: last_row(run_dir)["actors"] == 2)
    slurm.lose("node3")
    wait_for(lambda: "down" in slurm.on("login", "sinfo", "--nodes=node3"))
    wait_for(goes_on(run_dir))
    assert slurm.field(job, "State") + slurm.field(job, "RestartCnt") == ["RUNNING", "0"]
    slurm.on("login", "scancel", job)
    assert slurm.finish(job) == ["CANCELLED"]
    time.sleep(1)
    assert [process.command for process in slurm.processes()] == []


def test_the_seeds_of_an_array_share_a_node_and_show_nobody_their_tokens(slurm, tmp_path, run_dir):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/config.toml").touch()  # By this the environment knows that a run has begun.
    job = slurm.submit("--array=3-4 --nodes=1 --nodelist=node1 -c 1", **slow_run(tmp_path))
    seeds = [run_dir / "seed-3", run_dir / "seed-4"]
    wait_for(lambda: all(map(is_learning, seeds)))
    processes = slurm.processes()
    tokens = {x.environ()["RAY_AUTH_TOKEN"] for x in processes if x.name() == "raylet"}
    assert len(tokens) == 2
    folders = {
        x for process in processes for x in re.findall(r"/tmp/qfleet-\w{6}/", process.command)
    }
    assert [Path(folder).stat().st_mode & 0o77 for folder in folders] == [0, 0]
    shown = [x.command for x in processes] + [slurm.output()]
    shown.append(slurm.on("login", "scontrol", "show", "job"))
    assert not [text for text in shown if any(token in text for token in tokens)]
    hurry(tmp_path)
    assert slurm.finish(job) == ["COMPLETED"] * 2
    assert [read_config(path / "config.toml")["seed"] for path in seeds] == [3, 4]
    assert all(summary_of(path)["env_steps"] >= STEPS for path in seeds)
