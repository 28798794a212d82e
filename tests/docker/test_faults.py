"""Both compose files on the engine. One run of each goes through every fault in turn."""

import contextlib
import time

import pytest

from tests.docker.cluster import NODES, RAY, Cluster, own_arguments, own_code
from tests.support import rows_of

pytestmark = [pytest.mark.docker, pytest.mark.full, pytest.mark.timeout(1800)]

PARTITION_SECONDS = 30


@pytest.fixture(scope="class")
def cluster(request, tmp_path_factory):
    file, folder = request.cls.FILE, tmp_path_factory.mktemp("faults")
    # With no step_timeout, nothing but the health check notices an environment that hangs.
    settings = {"steps": 10**9, "checkpoint_every": 5, "step_timeout": None}
    arguments = own_arguments(**settings, eval_every=request.cls.EVAL_EVERY)
    variables = own_code(folder) | {"QFLEET_ARGS": arguments, "QFLEET_MEMORY_LIMIT": "2g"}
    with Cluster(file, "own", **variables) as cluster:
        cluster.up()
        cluster.wait_for_learning()
        yield cluster


def wait_for_steps(cluster, containers):
    """Gives the first of them in which an environment steps from now on."""
    for container in containers:
        cluster.wait_until(lambda container=container: container.succeeds("rm -f /tmp/stepped"))
    return cluster.wait_until(
        lambda: next((x for x in containers if x.succeeds("test -e /tmp/stepped")), None)
    )


def wait_for_actors(cluster, count):
    cluster.wait_for_learning()
    cluster.wait_until(lambda: rows_of(cluster.run_dir)[-1]["actors"] == count)


def wait_for_health(cluster, containers, health):
    cluster.wait_until(lambda: all(container.health == health for container in containers))


def kill_and_await_restart(cluster, container):
    restarts = container.restarts
    container.kill_main_process()
    cluster.wait_until(lambda: container.restarts > restarts)


def is_worker(process):
    """What a node command has forked."""
    return "node" in process.cmdline() and process.cmdline() == process.parent().cmdline()


class EitherFile:
    FILE: str
    ACTING: str  # The service that holds the actors.
    EVAL_EVERY: int

    def test_all_are_healthy_write_their_volumes_as_user_1000_and_publish_no_port(self, cluster):
        cluster.wait_until_healthy()
        for container in cluster.containers():
            details = container.inspect()
            assert not details["HostConfig"]["PortBindings"]
            assert not any(details["NetworkSettings"]["Ports"].values())
            assert container.run("id --user") == "1000"
            assert not container.succeeds("touch /code/written")
            volumes = [x["Destination"] for x in details["Mounts"] if x["Type"] == "volume"]
            assert "/cluster" in volumes
            for folder in volumes:
                assert container.succeeds(f"rm $(mktemp -p {folder})"), (container, folder)

    def test_a_partition_of_30_seconds_only_delays_the_run(self, cluster):
        containers = cluster.containers()
        restarts = [container.restarts for container in containers]
        with contextlib.ExitStack() as stack:
            for container in [cluster.learner, *cluster.containers(self.ACTING)]:
                stack.enter_context(container.cut_off())
            time.sleep(PARTITION_SECONDS / 2)
            halfway = rows_of(cluster.run_dir)
            time.sleep(PARTITION_SECONDS / 2)
            assert rows_of(cluster.run_dir)[-1]["env_steps"] == halfway[-1]["env_steps"]
        wait_for_actors(cluster, 2)
        assert [container.restarts for container in containers] == restarts

    def test_an_actor_that_meets_its_memory_limit_is_replaced(self, cluster):
        container = wait_for_steps(cluster, cluster.containers(self.ACTING))
        restarts = rows_of(cluster.run_dir)[-1]["actor_restarts"]
        container.run("touch /tmp/leak")
        cluster.wait_until(lambda: rows_of(cluster.run_dir)[-1]["actor_restarts"] > restarts)
        wait_for_actors(cluster, 2)
        assert container.succeeds("test -e /tmp/leaking-* && ! test -e /tmp/survived")


class TestNodes(EitherFile):
    FILE, ACTING, EVAL_EVERY = NODES, "actor", 200

    def test_actors_can_be_added_and_removed(self, cluster):
        cluster.compose("scale", "--no-deps", "actor=3")
        wait_for_steps(cluster, cluster.containers("actor")[2:])
        wait_for_actors(cluster, 3)
        cluster.compose("scale", "--no-deps", "actor=2")
        wait_for_actors(cluster, 2)

    @pytest.mark.parametrize("service", ["actor", "evaluator", "replay", "learner"])
    def test_a_container_whose_main_process_is_killed_comes_back_to_the_run(self, cluster, service):
        kill_and_await_restart(cluster, cluster.containers(service)[0])
        for container in [*cluster.containers("actor"), *cluster.containers("evaluator")]:
            wait_for_steps(cluster, [container])
        cluster.wait_for_learning()
        cluster.wait_for_learning("eval_return")

    def test_only_the_containers_whose_environments_hang_turn_unhealthy(self, cluster):
        cluster.wait_until_healthy()
        (actor, other), (evaluator,) = map(cluster.containers, ["actor", "evaluator"])
        for container in (actor, evaluator):
            container.run("touch /tmp/hang")
        try:
            wait_for_health(cluster, [actor, evaluator], "unhealthy")
            assert other.health == cluster.learner.health == "healthy"
        finally:
            for container in (actor, evaluator):
                container.run("rm /tmp/hang")
        cluster.wait_until_healthy()

    def test_a_learner_and_a_replay_server_that_hang_turn_unhealthy(self, cluster):
        cluster.wait_until_healthy()
        learner, (replay,) = cluster.learner, cluster.containers("replay")
        with learner.frozen(is_worker), replay.frozen(is_worker):
            wait_for_health(cluster, [learner, replay], "unhealthy")
        cluster.wait_until_healthy()
        cluster.wait_for_learning()


class TestRay(EitherFile):
    FILE, ACTING, EVAL_EVERY = RAY, "worker", 0  # So that only actors step an environment.

    def test_actors_move_to_a_new_worker_when_theirs_is_removed(self, cluster):
        cluster.compose("scale", "--no-deps", "worker=0")
        assert not cluster.containers("worker")
        cluster.compose("scale", "--no-deps", "worker=2")
        wait_for_steps(cluster, cluster.containers("worker"))
        wait_for_actors(cluster, 2)

    @pytest.mark.parametrize("service", ["worker", "job", "head"])
    def test_a_container_whose_main_process_is_killed_comes_back_to_the_run(self, cluster, service):
        job, workers = cluster.learner, cluster.containers("worker")
        restarts = job.restarts
        is_worker = service == "worker"
        victim = wait_for_steps(cluster, workers) if is_worker else cluster.containers(service)[0]
        kill_and_await_restart(cluster, victim)
        if not is_worker:  # A run does not outlive its head.
            cluster.wait_until(lambda: job.restarts > restarts)
        wait_for_actors(cluster, 2)
        cluster.wait_until_healthy()

    def test_a_learner_and_the_nodes_that_hang_turn_unhealthy(self, cluster):
        cluster.wait_until_healthy()
        job, (head,), (worker, other) = (
            cluster.learner,
            *map(cluster.containers, ["head", "worker"]),
        )
        with (
            job.frozen(lambda process: "ray::Learner" in " ".join(process.cmdline())),
            worker.frozen(lambda process: process.name() == "raylet"),
        ):
            wait_for_health(cluster, [job, worker], "unhealthy")
            assert head.health == other.health == "healthy"
        with head.frozen(lambda process: process.name() == "gcs_server"):
            wait_for_health(cluster, [head], "unhealthy")
