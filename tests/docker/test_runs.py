"""The compose files' own commands, each on a host of its own."""

import shlex
import shutil

import pytest

from tests.docker.containers import Project
from tests.docker.tools import compose_config
from tests.support import (
    ROOT,
    TINY,
    checkpoints_of,
    flags,
    is_learning,
    rows_of,
    summary_of,
    wait_for,
)

pytestmark = pytest.mark.full

FILES = [
    pytest.param("compose.yaml", marks=pytest.mark.launchpad),
    pytest.param("compose.ray.yaml", marks=pytest.mark.ray),
]


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "runs/tiny"


@pytest.fixture
def project(tmp_path):
    """Its environment can be imported from the mounted folder, and from nowhere else."""
    code = tmp_path / "code"
    code.mkdir()
    shutil.copy(ROOT / "examples/own_environment.py", code / "simulator.py")

    def make(file, environment=None, **settings):
        arguments = ["cartpole", *flags(**TINY | {"env": "simulator:Corridor"} | settings)]
        config = compose_config(
            file,
            QFLEET_ARGS=shlex.join(arguments),
            QFLEET_ACTORS="2",
            QFLEET_CODE=str(code),
            QFLEET_RUN="tiny",
        )
        for service in config["services"].values():
            service["environment"] = service.get("environment", {}) | (environment or {})
        return Project(config, tmp_path)

    return make


def run_to_the_end(project):
    with project:
        project.up()
        assert set(project.finish().values()) == {0}


@pytest.mark.parametrize("file", FILES)
def test_every_container_exits_when_the_run_ends_or_has_ended(project, file, run_dir):
    run_to_the_end(project(file))
    summary = summary_of(run_dir)
    assert summary["env_steps"] >= TINY["steps"]
    assert summary["learner_steps"] > 0

    run_to_the_end(project(file))
    assert summary_of(run_dir) == summary


@pytest.mark.parametrize("file", FILES)
def test_down_takes_a_checkpoint_and_up_goes_on_from_it(project, file, run_dir):
    with project(file, steps=10**9, checkpoint_every=10**6) as first:
        first.up()
        first.wait_until(lambda: is_learning(run_dir))
        first.wait_until(lambda: all(container.is_healthy() for container in first.containers))
        before, rows = checkpoints_of(run_dir), rows_of(run_dir)
        first.down()
        assert set(first.finish().values()) <= {0, 130}
    assert checkpoints_of(run_dir)[-1] not in before
    assert list(run_dir.glob("checkpoints/replay-*"))

    budget = rows_of(run_dir)[-1]["env_steps"] + 5000
    run_to_the_end(project(file, steps=budget))
    assert summary_of(run_dir)["env_steps"] >= budget
    # Metrics go back to the checkpoint, so these rows would be gone if it were older than they.
    assert rows_of(run_dir)[: len(rows)] == rows


@pytest.mark.ray
def test_bad_input_ends_the_ray_cluster_and_a_restart_of_the_job_at_once(project):
    with project("compose.ray.yaml", env="simulator:Missing") as cluster:
        cluster.up()
        assert cluster.finish() == {"head": 0, "worker": 0, "worker-1": 0, "job": 2}
        (job,) = cluster.services["job"]
        output = job.output
        assert "Missing" in output
        job.start()
        assert cluster.finish()["job"] == 2
        assert job.output == output


@pytest.mark.ray
def test_the_ray_cluster_ends_when_its_job_stays_away(project):
    with project("compose.ray.yaml", {"JOB_PATIENCE_SECONDS": "2"}) as cluster:
        (head,) = cluster.services["head"]
        head.start()
        wait_for(lambda: head.status is not None)
        assert head.status == 0


@pytest.mark.ray
def test_a_killed_ray_job_goes_on_in_the_same_cluster(project, run_dir):
    with project("compose.ray.yaml", steps=10**9, checkpoint_every=1) as cluster:
        cluster.up()
        cluster.wait_until(lambda: rows_of(run_dir))
        (job,) = cluster.services["job"]
        job.kill()
        reached = rows_of(run_dir)[-1]["env_steps"]
        job.start()
        cluster.wait_until(lambda: any(row["env_steps"] > reached for row in rows_of(run_dir)))
