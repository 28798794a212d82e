"""Both compose files on the engine. One run of each meets every fault in turn, and then ends.

The run is a user's package with an agent that remembers. The tests of a class share its cluster,
and run in the order in which they stand; each can also run alone.
"""

import contextlib
import time

import pytest

from tests.docker.cluster import NODES, RAY, Cluster, own_arguments, own_code
from tests.docker.tools import output_of
from tests.launch.faults import PARTITION_SECONDS
from tests.support import ROOT, rows_of, summary_of

pytestmark = [pytest.mark.docker, pytest.mark.full, pytest.mark.timeout(1800)]

# With no step_timeout, nothing but the health check notices an environment that hangs.
SETTINGS = {"agent": "r2d2", "sequence_length": 8, "batch_size": 4, "step_timeout": None}
SETTINGS["checkpoint_every"] = 5
STEPS_TO_LEARN = 5000


@pytest.fixture(scope="class")
def cluster(request, tmp_path_factory):
    variables = own_code(tmp_path_factory.mktemp("faults")) | {"QFLEET_MEMORY_LIMIT": "2g"}
    variables["QFLEET_ARGS"] = request.cls.arguments(steps=10**9)
    with Cluster(request.cls.FILE, "own", **variables) as cluster:
        cluster.compose("build")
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


def wait_for_failed_checks(cluster, containers, sign):
    """`sign` is the file that must stay fresh. It is backdated, in place of a wait of a minute."""

    def have_failed():
        for container in containers:
            container.run(f"test ! -e {sign} || touch -d '2 minutes ago' {sign}")
        return all(container.fails_its_check for container in containers)

    cluster.wait_until(have_failed)


def kill_and_await_restart(cluster, *containers):
    restarts = {container: container.restarts for container in containers}
    for container in containers:
        container.kill_main_process()
    cluster.wait_until(lambda: all(x.restarts > restarts[x] for x in containers))


def is_worker(process):
    """What a node command has forked."""
    return "node" in process.cmdline() and process.cmdline() == process.parent().cmdline()


class EitherFile:
    FILE: str
    ACTING: str  # The service that holds the actors.
    EVAL_EVERY: int
    PINS: str

    @classmethod
    def arguments(cls, **settings):
        return own_arguments(**SETTINGS, eval_every=cls.EVAL_EVERY, **settings)

    def test_the_image_has_the_pinned_versions_and_runs_qfleet_as_user_1000(self, cluster):
        # KubeRay starts its commands through a login shell, which resets PATH.
        shell = ["bash", "--login", "-c", "id --user && qfleet list && uv pip freeze"]
        lines = output_of("docker", "run", "--rm", "--network=none", cluster.image, *shell)
        user, *lines = lines.lower().splitlines()
        assert user == "1000"
        assert any("cartpole" in line for line in lines)
        pins = {line.split()[0] for line in (ROOT / "constraints" / self.PINS).open()}
        frozen = [line for line in lines if "==" in line]
        assert {"jax", "iniconfig"} <= {line.partition("==")[0] for line in frozen}
        pinned_names = {pin.partition("==")[0] for pin in pins}
        assert {line for line in frozen if line.partition("==")[0] in pinned_names} <= pins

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

    def check_that_down_and_up_lose_nothing_and_end_in_a_policy(self, cluster, folder):
        # After a periodic checkpoint comes a row that only `down` can save.
        run_dir = cluster.run_dir
        saved = set(run_dir.glob("checkpoints/learner-*"))
        cluster.wait_until(lambda: set(run_dir.glob("checkpoints/learner-*")) - saved)
        cluster.wait_for_learning()
        cluster.compose("down")
        assert not cluster.containers()
        before = rows_of(run_dir)

        budget = max(STEPS_TO_LEARN, before[-1]["env_steps"] + 500)
        cluster.variables["QFLEET_ARGS"] = self.arguments(steps=budget)
        cluster.up()
        assert cluster.finish() == {0}, cluster.last_lines()
        rows, summary = rows_of(run_dir), summary_of(run_dir)
        assert rows[: len(before)] == before
        assert rows[len(before)]["replay_size"] >= before[-1]["replay_size"]
        assert summary["env_steps"] >= budget
        assert summary["rewound_steps"] == before[-1]["rewound_steps"]
        output = cluster.compose("logs")
        assert cluster.fetch_and_play(output, folder, cluster.variables["QFLEET_CODE"]) == 10

        cluster.up()
        assert cluster.finish() == {0}, cluster.last_lines()
        assert summary_of(run_dir) == summary


class TestNodes(EitherFile):
    FILE, ACTING, EVAL_EVERY, PINS = NODES, "actor", 200, "launchpad.txt"

    def test_actors_can_be_added_and_removed(self, cluster):
        cluster.compose("scale", "--no-deps", "actor=3")
        wait_for_steps(cluster, cluster.containers("actor")[2:])
        wait_for_actors(cluster, 3)
        cluster.compose("scale", "--no-deps", "actor=2")
        wait_for_actors(cluster, 2)

    @pytest.mark.parametrize("services", ["actor evaluator", "replay", "learner"])
    def test_containers_whose_main_process_is_killed_come_back_to_the_run(self, cluster, services):
        kill_and_await_restart(cluster, *(cluster.containers(x)[0] for x in services.split()))
        for container in [*cluster.containers("actor"), *cluster.containers("evaluator")]:
            wait_for_steps(cluster, [container])
        cluster.wait_for_learning()
        cluster.wait_for_learning("eval_return")

    def test_only_the_containers_whose_roles_hang_turn_unhealthy(self, cluster):
        cluster.wait_until_healthy()
        (actor, other), (evaluator,) = map(cluster.containers, ["actor", "evaluator"])
        learner, (replay,) = cluster.learner, cluster.containers("replay")
        for container in (actor, evaluator):
            container.run("touch /tmp/hang")
        try:
            for container in (actor, evaluator):
                cluster.wait_until(lambda x=container: x.succeeds("test -e /tmp/hanging"))
            for container in (other, learner, replay):
                container.run("rm /tmp/healthy")
            wait_for_failed_checks(cluster, [actor, evaluator], "/tmp/healthy")
            cluster.wait_until(lambda: all(x.passes_its_check() for x in (other, learner, replay)))
            with learner.frozen(is_worker), replay.frozen(is_worker):
                wait_for_failed_checks(cluster, [learner, replay], "/tmp/healthy")
                assert {x.health for x in (actor, evaluator, learner, replay)} == {"unhealthy"}
        finally:
            for container in (actor, evaluator):
                container.run("rm /tmp/hang")
        cluster.wait_until_healthy()
        cluster.wait_for_learning()

    def test_down_and_up_lose_nothing_and_end_in_a_policy(self, cluster, tmp_path):
        self.check_that_down_and_up_lose_nothing_and_end_in_a_policy(cluster, tmp_path)


class TestRay(EitherFile):
    # With no evaluations, only actors step an environment.
    FILE, ACTING, EVAL_EVERY, PINS = RAY, "worker", 0, "python-3.11-and-later.txt"

    def test_a_learner_and_the_nodes_that_hang_fail_their_health_checks(self, cluster):
        cluster.wait_until_healthy()
        job, (head,) = cluster.learner, cluster.containers("head")
        worker, other = cluster.containers("worker")
        metrics = "/runs/default/metrics.jsonl"
        with (
            job.frozen(lambda process: "ray::Learner" in " ".join(process.cmdline())),
            worker.frozen(lambda process: process.name() == "raylet"),
        ):
            wait_for_failed_checks(cluster, [job, worker], metrics)
            cluster.wait_until(lambda: head.passes_its_check() and other.passes_its_check())
        with head.frozen(lambda process: process.name() == "gcs_server"):
            wait_for_failed_checks(cluster, [head], metrics)
        wait_for_actors(cluster, 2)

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

    def test_down_and_up_lose_nothing_and_end_in_a_policy(self, cluster, tmp_path):
        self.check_that_down_and_up_lose_nothing_and_end_in_a_policy(cluster, tmp_path)

    def test_bad_input_ends_the_cluster(self, cluster):
        cluster.compose("down", "--timeout=0")
        cluster.variables["QFLEET_ARGS"] = own_arguments(env="simulator:Missing")
        cluster.variables["QFLEET_RUN"] = "bad"
        cluster.up()
        assert cluster.finish() == {0, 2}
        assert cluster.learner.status == 2
        output = cluster.compose("logs", "job")
        assert "Missing" in output
        assert "The policy is" not in output

    def test_a_head_ends_when_its_job_stays_away(self, cluster):
        cluster.compose("down", "--timeout=0")
        cluster.create()
        cluster.compose("run", "--detach", "--env=JOB_PATIENCE_SECONDS=2", "head")
        (head,) = (x for x in cluster.containers("head") if "-run-" in x.name)
        cluster.wait_until(lambda: head.status is not None)
        assert head.status == 0
