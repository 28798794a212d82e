"""`qfleet node`, with each role on a host of its own."""

import shutil
import signal
import time

import psutil
import pytest

import qfleet
from qfleet.cli import main
from qfleet.config.layers import new_config
from qfleet.launch.isolation import private_folder
from qfleet.launch.launchpad.transport import UNIX, OneHost, make_secret_file
from qfleet.messages import Disconnected
from tests.launch.faults import audit, fragile_run, goes_on, last_row, order
from tests.launch.node_fleet import Fleet
from tests.support import ROOT, TINY, flags, is_learning, rows_of, summary_of, toy

HOSTS = ["learner", "replay", "evaluator", "actor-0", "actor-1"]


def start_all(fleet, run_dir, *preset, **settings):
    fleet.start("learner", *preset, run_dir=run_dir, **settings)
    fleet.start("replay", run_dir=run_dir)
    for host in HOSTS[2:]:
        fleet.start(host)
    fleet.wait_until(lambda: is_learning(run_dir))


@pytest.mark.launchpad
def test_nodes_start_in_any_order_come_and_go_and_exit_at_the_end(tmp_path, run_dir):
    with Fleet(tmp_path, [*HOSTS, "replay-1", "actor-2"]) as fleet:
        first = fleet.start("actor-0")
        first.wait_until(lambda: "Waiting for the run's secret" in first.output)
        fleet.start("replay", run_dir=run_dir)
        fleet.start("replay-1", run_dir=run_dir, shard=1)
        settings = fragile_run(tmp_path) | {"actors": 1, "steps": 2500}
        fleet.start("learner", run_dir=run_dir, shards=2, **settings)
        fleet.wait_until(lambda: is_learning(run_dir))

        late, stranger = fleet.start("actor-1"), fleet.start("actor-2", env="CartPole-v1")
        assert stranger.finish() == 2
        assert "This node has env=CartPole-v1, but the run trains on" in stranger.output
        (tmp_path / "guess").write_text("correct horse battery staple")
        stranger = fleet.start("actor-2", secret_file=tmp_path / "guess")
        assert stranger.finish() == 2
        assert "The node at learner:7700 has another secret" in stranger.output
        del fleet.nodes["actor-2"]
        fleet.wait_until(lambda: "Actor 1 has joined" in fleet.nodes["learner"].output)
        first.process.send_signal(signal.SIGTERM)
        assert fleet.nodes.pop("actor-0").finish() == 130
        fleet.start("evaluator")  # Without one the run cannot end, however slow the rest was.
        assert fleet.finish() == {0}
        assert "Actor 0 has left" in fleet.nodes["learner"].output
        assert "Traceback" not in late.output
    summary = summary_of(run_dir)
    assert (summary["actor_restarts"], summary["eval_return"]) == (0, 5)
    assert len(list(run_dir.glob("checkpoints/shard-*-of-2/replay-*"))) == 2

    rows = len(rows_of(run_dir))
    qfleet.resume(run_dir, steps=summary["env_steps"] + 50)
    assert rows_of(run_dir)[rows]["replay_size"] >= summary["env_steps"] - 2 * 2
    stored = [audit(saved, "reverb") for saved in run_dir.glob("checkpoints/shard-*/replay-*")]
    assert len(stored) == 2
    assert sum(stored) >= summary["env_steps"] + 50 - 3 * 2


@pytest.mark.launchpad
def test_nodes_show_health_until_a_role_hangs(tmp_path, run_dir):
    hosts = ["learner", "replay", "evaluator", "actor"]
    with Fleet(tmp_path, hosts) as fleet:
        settings = fragile_run(tmp_path) | {"actors": 1, "step_timeout": "none"}
        for host in hosts:
            own = {"learner": settings | {"run_dir": run_dir}}.get(host, {})
            fleet.start(host, health_file=tmp_path / host, **own)
        fleet.wait_until(lambda: is_learning(run_dir))
        order(tmp_path, "hang")
        fleet.wait_until(lambda: any(tmp_path.glob("order-for-*")))
        for _ in range(3):  # Each time, the others show that a second has passed.
            for host in hosts:
                (tmp_path / host).unlink(missing_ok=True)
            fleet.wait_until(lambda: all((tmp_path / host).exists() for host in hosts[:3]))
            assert not (tmp_path / "actor").exists()


@pytest.mark.launchpad
@pytest.mark.full
def test_every_role_comes_back_and_no_transition_is_doubled_or_spliced(tmp_path, run_dir):
    with Fleet(tmp_path, HOSTS) as fleet:
        start_all(fleet, run_dir, **fragile_run(tmp_path), step_timeout=4)
        for count, how in enumerate(["raise", "hang", "die"], start=1):
            order(tmp_path, how)
            fleet.wait_until(lambda count=count: last_row(run_dir)["actor_restarts"] == count)
        for fail in (fleet.kill_worker, fleet.replace):
            for host in ("learner", "replay"):
                fail(host)
                fleet.wait_until(goes_on(run_dir, 600))
        assert "with 0 transitions" not in fleet.nodes["replay"].output

        starts = fleet.nodes["learner"].output.count("Resuming")
        for host in ("learner", "replay"):
            fleet.network.cut(host)
            time.sleep(30)
            fleet.network.heal(host)
            fleet.wait_until(goes_on(run_dir, 600))
        assert fleet.nodes["learner"].output.count("Resuming") == starts

        for host in ("actor-0", "actor-1", "learner", "replay"):
            fleet.nodes[host].process.send_signal(signal.SIGTERM)
            assert fleet.nodes[host].finish() == 130
    steps = [row["env_steps"] for row in rows_of(run_dir)]
    assert steps == sorted(set(steps))
    stored = audit(next(run_dir.glob("checkpoints/replay-*")), "reverb")
    open_windows = 2 * 2
    assert stored + last_row(run_dir)["dropped_transitions"] + open_windows >= steps[-1]


@pytest.mark.launchpad
@pytest.mark.full
def test_a_partition_that_loses_only_the_answers_ends_no_run(tmp_path, run_dir):
    with Fleet(tmp_path, HOSTS) as fleet:
        start_all(fleet, run_dir, **fragile_run(tmp_path))
        [server] = psutil.Process(fleet.nodes["replay"].process.pid).children()
        server.suspend()  # Its host still takes the calls in.
        time.sleep(2)
        fleet.network.cut("replay")
        server.resume()
        time.sleep(30)
        fleet.network.heal("replay")
        fleet.wait_until(goes_on(run_dir, 600))


@pytest.mark.launchpad
@pytest.mark.full
@pytest.mark.timeout(1200)
def test_ten_kills_and_two_partitions_still_solve_cartpole(tmp_path, run_dir):
    with Fleet(tmp_path, HOSTS) as fleet:

        def partition(host):
            fleet.network.cut(host)
            time.sleep(30)
            fleet.network.heal(host)

        script = [
            *((fleet.kill_worker, host) for host in HOSTS),
            (partition, "actor-0"),
            *((fleet.replace, host) for host in HOSTS),
            (partition, "learner"),
        ]
        start_all(fleet, run_dir, "cartpole", actors=2, steps=10**9, checkpoint_every=2)
        for fail, host in script:
            fleet.wait_until(goes_on(run_dir, 5000))
            fail(host)
        fleet.nodes["learner"].process.send_signal(signal.SIGTERM)
        assert fleet.nodes["learner"].finish() == 130
        budget = max(100_000, last_row(run_dir)["env_steps"] + 20_000)
        fleet.start("learner", "cartpole", run_dir=run_dir, steps=budget)
        assert fleet.finish() == {0}
    summary = summary_of(run_dir)
    config = new_config("cartpole", {"actors": 2})
    assert 0 <= summary["env_steps"] - budget < 2 * config.envs_per_actor * config.block_steps
    assert summary["eval_return"] >= 475
    assert qfleet.load(run_dir).q_values([0, 0, 0, 0]).shape == (2,)


@pytest.mark.launchpad
@pytest.mark.full
def test_a_run_whose_actors_have_given_up_ends_too(tmp_path, run_dir):
    settings = TINY | {"env": toy("Faulty"), "env_kwargs": {"fault": "raise"}, "max_restarts": 1}
    with Fleet(tmp_path, ["learner", "replay", "actor"]) as fleet:
        learner = fleet.start("learner", run_dir=run_dir, patience=30, **settings)
        fleet.start("replay")
        actor = fleet.start("actor")
        assert fleet.finish() == {1}
        assert "ZeroDivisionError" in actor.output.partition("failed after 1 restarts")[2]
        assert "The run has lacked an actor for 30 s" in learner.output


@pytest.mark.launchpad
@pytest.mark.parametrize(
    ("shard", "seen"), [("127.0.1.1:7701", "trainer:7701"), ("10.0.0.9:7701", "10.0.0.9:7701")]
)
def test_a_shard_beside_the_learner_is_found_from_other_hosts(shard, seen):
    from qfleet.launch.launchpad.actor_node import as_seen_from_afar

    assert as_seen_from_afar(shard, "trainer:7700") == seen


@pytest.mark.launchpad
@pytest.mark.full
def test_a_node_gives_up_on_a_learner_that_never_answers(tmp_path):
    with Fleet(tmp_path, ["learner", "actor"]) as fleet:
        make_secret_file(tmp_path / "secret")
        actor = fleet.start("actor", patience=8)
        assert actor.finish() == 1
        assert "Waiting for the learner at learner:7700" in actor.output
        assert "learner:7700 has not answered for 8 s" in actor.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learner cartpole", "needs --run-dir"),
        ("learner cartpole --run-dir run --port 70000", "--port needs a port"),
        ("learner cartpole --run-dir run --shards 0", "--shards must be a whole number"),
        ("learner cartpole --run-dir run --launch ray", "takes neither launch"),
        ("replay --learner localhost --shard first", "--shard must be a whole number"),
        ("actor --learner http://localhost", "--learner takes HOST or HOST:PORT"),
        ("evaluator --learner localhost --patience soon", "--patience must be seconds"),
        ("learner cartpole --run-dir run", "needs --secret-file"),
        ("learner cartpole --run-dir run --secret-file=", "needs --secret-file"),
        ("replay --learner localhost", "needs --secret-file"),
        ("actor --learner localhost", "needs --secret-file"),
        ("evaluator --learner localhost", "needs --secret-file"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["node", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_learner_runs_no_code_that_only_a_stored_config_names(tmp_path, run_dir, capsys):
    shutil.copytree(ROOT / "tests/data/format-1/dqn", run_dir)
    config = run_dir / "config.toml"
    config.write_text(config.read_text().replace('on_metrics = "none"', 'on_metrics = "os:fspath"'))
    assert main(["node", "learner", *flags(run_dir=run_dir, secret_file=tmp_path / "secret")]) == 2
    assert "--on-metrics os:fspath" in capsys.readouterr().err


@pytest.mark.launchpad
def test_an_actor_that_the_learner_turns_away_hears_why_and_no_traceback_is_printed(capfd):
    from qfleet.launch.launchpad import actor_node, learner_node, membership

    def report_block(slot):
        raise Disconnected(f"Actor {slot} has lost its slot.")

    with private_folder() as folder:
        address = f"{UNIX}{folder}/learner"
        node = learner_node._LearnerNode(
            membership.Node("0", address, OneHost(folder)), None, shards=1
        )
        node._serve()
        node._bind(report_block)
        with pytest.raises(Disconnected, match=r"^Actor 3 has lost its slot"):
            actor_node._CourierLink(address).report_block(3)
        node._server.Stop()
    assert "Traceback" not in capfd.readouterr().err
