"""Roles that fail under a launcher that starts them again."""

import os
import re
import signal
import statistics

import psutil
import pytest

import qfleet
from qfleet.runs.counters import Counters
from qfleet.system.tensors import read_tensors
from tests.launch.faults import audit, fragile_run, goes_on, last_row, order
from tests.support import (
    LAUNCHPAD,
    RAY,
    TINY,
    checkpoints_of,
    is_learning,
    qfleet_command,
    rows_of,
    toy,
)


@pytest.mark.full
@pytest.mark.parametrize("pairing", [LAUNCHPAD, RAY])
def test_an_actor_that_raises_hangs_or_dies_comes_back(tmp_path, run_dir, monkeypatch, pairing):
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
def test_an_environment_that_always_raises_ends_the_run(tmp_path, run_dir, pairing):
    settings = TINY | pairing | {"env": toy("Faulty"), "env_kwargs": {"fault": "raise"}}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, max_restarts=2, **settings) as run:
        assert run.finish() == 1
        assert "Restart 2 of 2" in run.output
        last_words = run.output.partition("failed after 2 restarts")[2]
        assert "toy_envs.py" in last_words
        assert "ZeroDivisionError: the simulator broke" in last_words
        assert not run.survivors()


@pytest.mark.launchpad
def test_any_process_of_a_program_can_be_killed_and_the_run_ends_whole(tmp_path, run_dir):
    settings = fragile_run(tmp_path) | {"launch": "launchpad", "actors": 1}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as run:
        run.wait_until(lambda: is_learning(run_dir) and any(run_dir.glob("checkpoints/replay-*")))
        [launcher] = psutil.Process(run.process.pid).children()
        for count in range(1, 5):
            # A kill makes some others start over too, so take one that has not had its turn.
            min(launcher.children(), key=lambda node: has_failed(node, run.output)).kill()
            run.wait_until(lambda count=count: run.output.count("failed. Restart") == count)
            run.wait_until(goes_on(run_dir, 150))
        launcher.kill()
        run.wait_until(lambda: "The launcher failed" in run.output)
        run.wait_until(goes_on(run_dir, 150))
        run.process.send_signal(signal.SIGTERM)
        assert run.finish() == 130
        assert not run.survivors()
        assert "Traceback" not in run.output
        failed = re.findall(r"The (.+) failed\. Restart 1", run.output)
    assert sorted(failed) == ["actor 0", "evaluator", "launcher", "learner", "replay node"]
    steps = [row["env_steps"] for row in rows_of(run_dir)]
    assert steps == sorted(set(steps))
    stored = audit(next(run_dir.glob("checkpoints/replay-*")), "reverb")
    open_windows = 2
    assert stored + last_row(run_dir)["dropped_transitions"] + open_windows >= steps[-1]
    assert qfleet.resume(run_dir, steps=steps[-1] + 50).summary["eval_return"] == 5


def has_failed(node, output):
    return f"The {node.name().removeprefix('qfleet ')}" in "".join(
        re.findall(r"The .+ failed\. Restart", output)
    )


@pytest.mark.launchpad
@pytest.mark.parametrize(
    ("death", "last_words"),
    [
        ("raise ImportError('libsim.so is gone')", ["ImportError: libsim.so is gone"]),
        ("os.write(2, b'no licence'); os._exit(127)", ["no licence", "exited with status 127"]),
        pytest.param("os.abort()", ["(Aborted.)"], marks=pytest.mark.full),
    ],
)
def test_a_node_that_dies_while_starting_shows_its_last_words(tmp_path, run_dir, death, last_words):
    (tmp_path / "simulator.py").write_text(f"""
import os, gymnasium
if os.environ.setdefault("FIRST_TO_IMPORT", str(os.getpid())) != str(os.getpid()):
    {death}
def make():
    return gymnasium.make("CartPole-v1")
""")
    settings = TINY | {"env": "simulator:make", "launch": "launchpad", "max_restarts": 0}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as run:
        assert run.finish() in (1, 2)
        assert all(words in run.output for words in last_words), run.output
        assert not run.survivors()
