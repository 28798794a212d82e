"""`qfleet node`, with each role on a host of its own."""

import shutil
import signal

import pytest

import qfleet
from qfleet.cli import main
from qfleet.config.config_file import read_config
from qfleet.launch.isolation import private_folder
from qfleet.launch.launchpad.transport import UNIX, OneHost
from qfleet.messages import Disconnected
from tests.launch.faults import (
    audit,
    fragile_run,
    hurry,
    order,
    release,
)
from tests.launch.node_fleet import HOSTS, Fleet
from tests.support import ROOT, flags, is_learning, rows_of, summary_of


def check_health_while_the_actor_hangs(fleet, folder, others):
    fleet.wait_until(lambda: all((folder / host).exists() for host in others))
    for _ in range(3):  # Each time, the others show that a second has passed.
        for host in ["actor-0", *others]:
            (folder / host).unlink(missing_ok=True)
        fleet.wait_until(lambda: all((folder / host).exists() for host in others))
        assert not (folder / "actor-0").exists()


@pytest.mark.launchpad
def test_nodes_come_and_go_in_any_order_show_health_and_exit_at_the_end(tmp_path, run_dir):
    settings = fragile_run(tmp_path) | {"actors": 1, "steps": 3000, "step_timeout": "none"}
    (tmp_path / "guess").write_text("correct horse battery staple")
    with Fleet(tmp_path, [*HOSTS, "replay-1", "actor-2", "actor-3"]) as fleet:

        def start(host, **given):
            return fleet.start(host, health_file=tmp_path / host, **given)

        first = start("actor-0")
        start("replay", run_dir=run_dir)
        start("replay-1", run_dir=run_dir, shard=1)
        first.wait_until(lambda: "Waiting for the run's secret" in first.output)
        learner = start("learner", run_dir=run_dir, shards=2, **settings)
        fleet.wait_until(lambda: is_learning(run_dir))
        assert (tmp_path / "actor-0").exists()

        # While the only actor hangs, the budget lasts however slow the rest is.
        order(tmp_path, "hang until released")
        fleet.wait_until(lambda: any(tmp_path.glob("order-for-*")))
        start("evaluator")
        start("actor-2", env="CartPole-v1")
        start("actor-3", secret_file=tmp_path / "guess")
        other_env, other_secret = fleet.nodes.pop("actor-2"), fleet.nodes.pop("actor-3")
        check_health_while_the_actor_hangs(fleet, tmp_path, ["learner", "replay", "evaluator"])
        assert other_env.finish() == other_secret.finish() == 2
        assert "This node has env=CartPole-v1, but the run trains on" in other_env.output
        assert "The node at learner:7700 has another secret" in other_secret.output

        late = start("actor-1")
        fleet.wait_until(lambda: "Actor 1 has joined" in learner.output)
        release(tmp_path)
        first.process.send_signal(signal.SIGTERM)
        assert fleet.nodes.pop("actor-0").finish() == 130
        hurry(tmp_path)
        assert fleet.finish() == {0}
        assert "Actor 0 has left" in learner.output
        assert "Traceback" not in late.output
    summary = summary_of(run_dir)
    assert (summary["actor_restarts"], summary["eval_return"]) == (0, 5)
    assert len(list(run_dir.glob("checkpoints/shard-*-of-2/replay-*"))) == 2

    given = read_config(run_dir / "config.toml").given
    assert {"launch", "steps"} <= set(given)
    assert not {"private_network", "replay"} & set(given)

    rows = len(rows_of(run_dir))
    qfleet.resume(run_dir, steps=summary["env_steps"] + 50)
    assert rows_of(run_dir)[rows]["replay_size"] >= summary["env_steps"] - 2 * 2
    stored = [audit(saved, "reverb") for saved in run_dir.glob("checkpoints/shard-*/replay-*")]
    assert len(stored) == 2
    assert sum(stored) >= summary["env_steps"] + 50 - 3 * 2


@pytest.mark.launchpad
@pytest.mark.parametrize(
    ("shard", "seen"), [("127.0.1.1:7701", "trainer:7701"), ("10.0.0.9:7701", "10.0.0.9:7701")]
)
def test_a_shard_beside_the_learner_is_found_from_other_hosts(shard, seen):
    from qfleet.launch.launchpad.actor_node import as_seen_from_afar

    assert as_seen_from_afar(shard, "trainer:7700") == seen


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
