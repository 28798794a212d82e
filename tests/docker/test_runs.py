"""Both compose files on the engine, from `up` to the end."""

import pytest

from tests.docker.cluster import NODES, RAY, Cluster, own_arguments, own_code
from tests.support import rows_of, summary_of

pytestmark = [pytest.mark.docker, pytest.mark.full, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("file", [NODES, RAY])
def test_a_users_environment_loses_nothing_to_down_and_up_and_ends_in_a_policy(file, tmp_path):
    with Cluster(file, "own", **own_code(tmp_path)) as cluster:
        # With no periodic checkpoint, only `down` can have saved the run.
        cluster.variables["QFLEET_ARGS"] = own_arguments(steps=10**9, checkpoint_every=0)
        cluster.up()
        cluster.wait_for_learning()
        cluster.compose("down")
        assert not cluster.containers()
        before = rows_of(cluster.run_dir)

        budget = before[-1]["env_steps"] + 3000
        cluster.variables["QFLEET_ARGS"] = own_arguments(steps=budget, checkpoint_every=0)
        cluster.up()
        assert cluster.finish() == {0}, cluster.last_lines()
        rows, summary = rows_of(cluster.run_dir), summary_of(cluster.run_dir)
        assert rows[: len(before)] == before
        assert rows[len(before)]["replay_size"] >= before[-1]["replay_size"]
        assert summary["env_steps"] >= budget
        assert summary["rewound_steps"] == 0
        assert cluster.fetch_and_play(cluster.compose("logs"), tmp_path, tmp_path / "code") == 10

        cluster.up()
        assert cluster.finish() == {0}, cluster.last_lines()
        assert summary_of(cluster.run_dir) == summary


@pytest.mark.parametrize("file", [NODES, RAY])
def test_an_agent_with_memory_learns(file, tmp_path):
    arguments = own_arguments(agent="r2d2", sequence_length=8, batch_size=4, steps=5000)
    with Cluster(file, "own", QFLEET_ARGS=arguments, **own_code(tmp_path)) as cluster:
        cluster.up()
        assert cluster.finish() == {0}, cluster.last_lines()
        assert cluster.fetch_and_play(cluster.compose("logs"), tmp_path, tmp_path / "code") == 10


def test_bad_input_ends_the_ray_cluster(tmp_path):
    arguments = own_arguments(env="simulator:Missing")
    with Cluster(RAY, "own", QFLEET_ARGS=arguments, **own_code(tmp_path)) as cluster:
        cluster.up()
        assert cluster.finish() == {0, 2}
        assert cluster.learner.status == 2
        output = cluster.compose("logs", "job")
        assert "Missing" in output
        assert "The policy is" not in output


def test_a_ray_head_ends_when_its_job_stays_away(tmp_path):
    with Cluster(RAY, "own", **own_code(tmp_path)) as cluster:
        cluster.create()
        cluster.compose("run", "--detach", "--env=JOB_PATIENCE_SECONDS=2", "head")
        (head,) = (x for x in cluster.containers("head") if "-run-" in x.name)
        cluster.wait_until(lambda: head.status is not None)
        assert head.status == 0
