"""Actors that fail under a launcher that starts them again."""

import os
import signal
import statistics

import pytest

from qfleet.errors import RunError
from qfleet.launch import restarts
from qfleet.runs.checkpoints import Counters
from qfleet.runs.tensors import read_tensors
from tests.launch.faults import audit, fragile_run, goes_on, last_row, order
from tests.support import (
    LAUNCHPAD,
    RAY,
    TINY,
    checkpoints_of,
    in_full_only,
    is_learning,
    qfleet_command,
    rows_of,
    toy,
)


@pytest.mark.parametrize("pairing", [in_full_only(LAUNCHPAD), RAY])
def test_d5_an_actor_that_raises_hangs_or_dies_comes_back(tmp_path, run_dir, monkeypatch, pairing):
    monkeypatch.setenv("QFLEET_TESTS_PID", str(os.getpid()))
    settings = fragile_run(tmp_path) | pairing | {"step_timeout": 4}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as run:
        run.wait_until(lambda: is_learning(run_dir))
        for count, how in enumerate(["raise", "hang", "die"], start=1):
            order(tmp_path, how)
            run.wait_until(lambda count=count: last_row(run_dir)["actor_restarts"] == count)
        settled = len(rows_of(run_dir))
        run.wait_until(goes_on(run_dir, 600))
        run.process.send_signal(signal.SIGTERM)
        assert run.finish() == 130
        assert "ZeroDivisionError: the simulator broke" in run.output
        assert "An environment hung for 4 s" in run.output
        assert "The simulator's last words." in run.output.splitlines()
        assert run.output.count("failed. Restart") == 3

    # The ladder's two rungs are 0.4 and nearly 0, and the actors are equally fast.
    epsilons = [row["epsilon"] for row in rows_of(run_dir)[settled:] if "epsilon" in row]
    assert statistics.median(epsilons) == pytest.approx(0.2, abs=0.1)
    counters = Counters.of(read_tensors(checkpoints_of(run_dir)[-1]))
    assert counters.faults["dropped_blocks"] >= 3
    is_ray = pairing["launch"] == "ray"
    stored = audit(next(run_dir.glob("checkpoints/replay-*")), "embedded" if is_ray else "reverb")
    uncounted = stored + counters.faults["dropped_transitions"] - counters.env_steps
    # An actor writes to Reverb before it reports, so its last block may miss the count.
    assert 0 <= uncounted <= (0 if is_ray else 2 * 8)


@pytest.mark.full
@pytest.mark.parametrize("pairing", [LAUNCHPAD, RAY])
def test_d6_an_environment_that_always_raises_ends_the_run(tmp_path, run_dir, pairing):
    settings = TINY | pairing | {"env": toy("Faulty"), "env_kwargs": {"fault": "raise"}}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, max_restarts=2, **settings) as run:
        assert run.finish() == 1
        assert "Restart 2 of 2" in run.output
        last_words = run.output.partition("failed after 2 restarts")[2]
        assert "toy_envs.py" in last_words
        assert "ZeroDivisionError: the simulator broke" in last_words
        assert not run.survivors()


def test_restarts_are_bounded_for_each_role_within_an_hour(monkeypatch):
    now = [0]
    monkeypatch.setattr(restarts.time, "monotonic", lambda: now[0])
    allowance = restarts.Restarts(1)
    allowance.allow("actor 0", "first")
    allowance.allow("actor 1", "second")
    now[0] = 3601
    allowance.allow("actor 0", "third")
    with pytest.raises(RunError, match=r"(?s)actor 0 failed after 1 restart.*fourth"):
        allowance.allow("actor 0", "fourth")
