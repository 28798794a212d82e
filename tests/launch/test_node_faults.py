"""Kills, partitions and lost nodes under `qfleet node`, with each role on a host of its own."""

import signal
import time

import psutil
import pytest

import qfleet
from qfleet.launch.launchpad.secret import make_secret_file
from tests.launch.faults import (
    PARTITION_SECONDS,
    audit,
    fragile_run,
    goes_on,
    last_row,
    order,
    side_by_side,
)
from tests.launch.node_fleet import HOSTS, Fleet
from tests.support import TINY, rows_of, summary_of, toy

pytestmark = [pytest.mark.launchpad, pytest.mark.full]


def every_role_comes_back_and_no_transition_is_doubled_or_spliced(folder, run_dir):
    with Fleet(folder, HOSTS) as fleet:
        fleet.start_all(run_dir, **fragile_run(folder), step_timeout=4)
        starts = fleet.nodes["learner"].output.count("Resuming")
        fleet.partition("learner")
        fleet.wait_until(goes_on(run_dir, 400))
        assert fleet.nodes["learner"].output.count("Resuming") == starts

        for how in ("raise", "hang", "die"):
            restarts = last_row(run_dir)["actor_restarts"]
            order(folder, how)
            fleet.wait_until(lambda n=restarts: last_row(run_dir)["actor_restarts"] == n + 1)
        for fail in (fleet.kill_worker, fleet.replace):
            for host in ("learner", "replay"):
                fail(host)
                fleet.wait_until(goes_on(run_dir, 600))
        assert "with 0 transitions" not in fleet.nodes["replay"].output

        for host in ("actor-0", "actor-1", "learner", "replay"):
            fleet.nodes[host].process.send_signal(signal.SIGTERM)
            assert fleet.nodes[host].finish() == 130
    steps = [row["env_steps"] for row in rows_of(run_dir)]
    assert steps == sorted(set(steps))
    stored = audit(next(run_dir.glob("checkpoints/replay-*")), "reverb")
    open_windows = 2 * 2
    assert stored + last_row(run_dir)["dropped_transitions"] + open_windows >= steps[-1]


def a_partition_of_replay_only_delays_the_run_even_if_it_loses_just_answers(folder, run_dir):
    with Fleet(folder, HOSTS) as fleet:
        fleet.start_all(run_dir, **fragile_run(folder))
        fleet.partition("replay")
        fleet.wait_until(goes_on(run_dir, 400))
        assert "Resuming" not in fleet.nodes["learner"].output

        [server] = psutil.Process(fleet.nodes["replay"].process.pid).children()
        server.suspend()  # Its host still takes the calls in.
        time.sleep(2)
        fleet.network.cut("replay")
        server.resume()
        time.sleep(PARTITION_SECONDS)
        fleet.network.heal("replay")
        fleet.wait_until(goes_on(run_dir, 400))

        # The other nodes outlive their learner's command, and the next one keeps its budget.
        fleet.nodes["learner"].process.send_signal(signal.SIGTERM)
        assert fleet.nodes["learner"].finish() == 130
        budget = last_row(run_dir)["env_steps"] + 400
        fleet.start("learner", run_dir=run_dir, **fragile_run(folder) | {"steps": budget})
        assert fleet.finish() == {0}
    assert 0 <= summary_of(run_dir)["env_steps"] - budget < 2 * 8


def ten_kills_and_two_partitions_still_solve_cartpole(folder, run_dir):
    with Fleet(folder, HOSTS) as fleet:
        fleet.start_all(run_dir, "cartpole", actors=2, steps=10**9, checkpoint_every=2)
        for fail in (fleet.kill_worker, fleet.replace):
            for host in HOSTS:
                fleet.wait_until(goes_on(run_dir, 5000))
                fail(host)
        fleet.wait_until(goes_on(run_dir, 5000))
        # The other actor goes on alone at first, and then nobody can.
        fleet.network.cut("actor-0")
        fleet.wait_until(goes_on(run_dir, 5000))
        fleet.partition("learner")
        fleet.network.heal("actor-0")
        fleet.wait_until(goes_on(run_dir, 5000))
        fleet.nodes["learner"].process.send_signal(signal.SIGTERM)
        assert fleet.nodes["learner"].finish() == 130
        fleet.start("learner", "cartpole", run_dir=run_dir, stop_at_return=495)
        assert fleet.finish() == {0}
    summary = summary_of(run_dir)
    assert summary["stopped_by"] == "stop_at_return"
    assert summary["eval_return"] >= 475
    assert qfleet.load(run_dir).q_values([0, 0, 0, 0]).shape == (2,)


def a_run_whose_actors_have_given_up_ends_too(folder, run_dir):
    settings = TINY | {"env": toy("Faulty"), "env_kwargs": {"fault": "raise"}, "max_restarts": 1}
    with Fleet(folder, ["learner", "replay", "actor"]) as fleet:
        learner = fleet.start("learner", run_dir=run_dir, patience=60, **settings)
        fleet.start("replay")
        actor = fleet.start("actor")
        assert fleet.finish() == {1}
        assert "ZeroDivisionError" in actor.output.partition("failed after 1 restarts")[2]
        assert "The run has lacked an actor for 60 s" in learner.output


def a_node_gives_up_on_a_learner_that_never_answers(folder, run_dir):
    with Fleet(folder, ["learner", "actor"]) as fleet:
        make_secret_file(folder / "secret")
        actor = fleet.start("actor", patience=8)
        assert actor.finish() == 1
        assert "Waiting for the learner at learner:7700" in actor.output
        assert "learner:7700 has not answered for 8 s" in actor.output


test_that = side_by_side(
    every_role_comes_back_and_no_transition_is_doubled_or_spliced,
    a_partition_of_replay_only_delays_the_run_even_if_it_loses_just_answers,
    ten_kills_and_two_partitions_still_solve_cartpole,
    a_run_whose_actors_have_given_up_ends_too,
    a_node_gives_up_on_a_learner_that_never_answers,
)
