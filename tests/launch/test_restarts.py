"""Roles that fail under a launcher that starts them again."""

import contextlib
import os
import re
import signal
import statistics

import psutil
import pytest

import qfleet
from qfleet.runs.checkpoints import Counters
from qfleet.system.tensors import read_tensors
from tests.launch.faults import audit, fragile_run, goes_on, hurry, last_row, order
from tests.launch.ray_cluster import workers_of
from tests.support import (
    LAUNCHPAD,
    RAY,
    TINY,
    checkpoints_of,
    is_learning,
    qfleet_command,
    rows_of,
    toy,
    wait_for,
)


@pytest.mark.full
@pytest.mark.parametrize("pairing", [LAUNCHPAD, RAY])
def test_in_a_private_network_an_actor_that_raises_hangs_or_dies_comes_back(
    tmp_path, run_dir, monkeypatch, pairing
):
    monkeypatch.setenv("QFLEET_TESTS_PID", str(os.getpid()))
    is_ray = pairing["launch"] == "ray"
    settings = fragile_run(tmp_path) | pairing | {"step_timeout": 4, "private_network": True}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as run:
        run.wait_until(lambda: is_learning(run_dir))
        networks = {os.readlink(f"/proc/{node.pid}/ns/net") for node in run.survivors()}
        assert len(networks) == 1
        assert os.readlink("/proc/self/ns/net") not in networks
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


WITNESS = """
import os, jax, numpy
from tests.launch.faults import Fragile
jax.numpy.ones(3).sum().block_until_ready()  # A fork would not survive this.
def make(folder):
    with open(f"{folder}/made", "a") as log:
        print(os.getpid(), os.environ.get("JAX_PLATFORMS"), numpy.random.random(), file=log)
    return Fragile(folder)
"""


def made_in_nodes(folder, run):
    """The process, JAX's platforms and a random number, for each environment that a node made."""
    made = [line.split() for line in (folder / "made").read_text().splitlines()]
    return [line for line in made if line[0] != str(run.process.pid)]


@pytest.mark.launchpad
def test_any_process_of_a_program_can_be_killed_and_the_run_ends_whole(
    tmp_path, run_dir, monkeypatch
):
    (tmp_path / "witness.py").write_text(WITNESS)
    settings = fragile_run(tmp_path) | {"launch": "launchpad", "env": "witness:make"}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as run:
        run.wait_until(lambda: is_learning(run_dir) and any(run_dir.glob("checkpoints/replay-*")))
        # Forked actors keep to the CPU, and share no random state.
        run.wait_until(lambda: len({pid for pid, _, _ in made_in_nodes(tmp_path, run)}) == 3)
        _, platforms, numbers = zip(*made_in_nodes(tmp_path, run), strict=True)
        assert set(platforms) == {"cpu"}
        assert len(set(numbers)) == len(numbers)

        [launcher] = psutil.Process(run.process.pid).children()
        for names in (["actor 0", "evaluator"], ["learner"], ["replay node"]):
            for name in names:
                kill_node(run, launcher, name)
            run.wait_until(steps_anew(run_dir))
        launcher.kill()
        run.wait_until(lambda: "The launcher failed" in run.output)
        run.wait_until(steps_anew(run_dir))
        assert len(run.survivors()) >= 6
        run.process.kill()  # The nodes then take a checkpoint, and stop.
        wait_for(lambda: not run.survivors(), seconds=60)
        assert "Traceback" not in run.output
        failed = re.findall(r"The (.+) failed\. Restart", run.output)
    assert sorted(failed) == ["actor 0", "evaluator", "launcher", "learner", "replay node"]
    steps = [row["env_steps"] for row in rows_of(run_dir)]
    assert steps == sorted(set(steps))
    stored = audit(next(run_dir.glob("checkpoints/replay-*")), "reverb")
    open_windows = 2 * 2
    assert stored + last_row(run_dir)["dropped_transitions"] + open_windows >= steps[-1]
    hurry(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert qfleet.resume(run_dir, steps=steps[-1] + 50, launch="local").summary["eval_return"] == 5


def kill_node(run, launcher, name):
    title = f"qfleet {name}"[:15]  # Linux keeps no more.

    def has_killed():
        with contextlib.suppress(psutil.NoSuchProcess):  # It may be starting over.
            for node in launcher.children():
                if node.name() == title:
                    node.kill()
                    return True
        return False

    wait_for(has_killed)
    run.wait_until(lambda: f"The {name} failed" in run.output)


def steps_anew(run_dir):
    """A condition: rows that are not there yet show steps being taken."""
    old = {row["wall_seconds"] for row in rows_of(run_dir)}
    return lambda: (
        len({row["env_steps"] for row in rows_of(run_dir) if row["wall_seconds"] not in old}) > 1
    )


@pytest.mark.launchpad
def test_a_node_that_dies_while_starting_shows_its_last_words(tmp_path, run_dir):
    """The learner is the first node to import the module, and dies in another way each time."""
    (tmp_path / "simulator.py").write_text("""
import os, gymnasium
if os.environ.setdefault("FIRST_TO_IMPORT", str(os.getpid())) != str(os.getpid()):
    with open("lives", "a") as lives:
        life = lives.tell()
        lives.write("x")
    if life == 0:
        os.abort()
    if life == 1:
        raise ImportError("libsim.so is gone")
    os.write(2, b"no licence")
    os._exit(127)
def make():
    return gymnasium.make("CartPole-v1")
""")
    settings = TINY | {"env": "simulator:make", "launch": "launchpad", "max_restarts": 2}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as run:
        assert run.finish() == 1
        for words in ("(Aborted.)", "ImportError: libsim.so is gone", "no licence"):
            assert words in run.output
        assert "exited with status 127" in run.output.partition("failed after 2 restarts")[2]
        assert not run.survivors()


@pytest.mark.ray
@pytest.mark.full
def test_a_learner_on_ray_that_alone_gets_sigterm_saves_itself_and_comes_back(tmp_path, run_dir):
    settings = fragile_run(tmp_path) | {"actors": 1, "checkpoint_every": 3600, "launch": "ray"}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as run:
        run.wait_until(lambda: is_learning(run_dir))
        [learner] = workers_of(run, "Learner")
        learner.terminate()
        run.wait_until(lambda: last_row(run_dir)["learner_restarts"])
        assert last_row(run_dir)["rewound_steps"] == 0
        run.process.send_signal(signal.SIGTERM)
        assert run.finish() == 130
