"""Signals, crashes and what a run leaves behind."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import qfleet
from tests.conftest import HAS_LAUNCHPAD, HAS_RAY
from tests.launch.faults import fragile_run, leaving_nothing, listening_ports, order
from tests.support import (
    LAUNCHPAD,
    LOCAL,
    RAY,
    REVERB,
    TINY,
    Command,
    in_full_only,
    is_learning,
    last_state,
    qfleet_command,
    rows_of,
    toy,
    train_tiny,
    wait_for,
)

ENDLESS = TINY | {"env": "CartPole-v1", "steps": 10**9}


def check_sockets_are_private(run):
    """The run has no port, its environments keep their network, and nothing loads TensorFlow."""
    processes = [psutil.Process(run.process.pid), *run.survivors()]
    assert not listening_ports(processes)
    sockets = {each.laddr for process in processes for each in process.net_connections("unix")}
    assert {Path(path).parent.stat().st_mode & 0o777 for path in sockets - {""}} == {0o700}
    for process in processes:
        assert os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink("/proc/self/ns/net")
        assert not any("_pywrap_tensorflow" in each.path for each in process.memory_maps())
    assert "no authentication" not in run.output


@pytest.mark.skipif(HAS_LAUNCHPAD, reason="needs the launchpad extra to be missing")
@pytest.mark.parametrize("settings", [{"launch": "launchpad"}, {"replay": "reverb"}])
def test_a_missing_extra_gets_its_remedy(run_dir, settings):
    with pytest.raises(qfleet.InputError, match=r"is not installed.*Python 3.10.*\[launchpad\]"):
        train_tiny(run_dir, **settings)
    assert not run_dir.exists()


@pytest.mark.skipif(HAS_RAY, reason="needs the ray extra to be missing")
def test_so_does_a_missing_ray(run_dir):
    with pytest.raises(qfleet.InputError, match=r"ray is not installed.*\[ray\]"):
        train_tiny(run_dir, launch="ray")
    assert not run_dir.exists()


@pytest.mark.parametrize("pairing", [REVERB, LAUNCHPAD, RAY])
def test_an_extra_that_fails_to_import_starts_no_worker(tmp_path, run_dir, pairing):
    for extra in ("reverb", "ray"):
        (tmp_path / f"{extra}.py").write_text("raise OSError('a library is gone')")
    with qfleet_command(tmp_path, "train", "cartpole", run_dir=run_dir, **pairing) as command:
        assert command.finish() == 2
        assert "a library is gone" in command.output
        assert "Traceback" not in command.output
        assert len(command.descendants()) <= 2  # At most a host, and one helper of an import.
    assert not run_dir.exists()


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({}, signal.SIGINT),
        pytest.param({}, signal.SIGTERM, marks=pytest.mark.full),
        pytest.param({"replay": "reverb"}, signal.SIGTERM, marks=pytest.mark.launchpad),
        pytest.param({"launch": "launchpad"}, signal.SIGINT, marks=pytest.mark.launchpad),
    ],
    ids=["local-sigint", "local-sigterm", "local-reverb", "launchpad"],
)
def test_a_run_opens_no_port_and_a_signal_while_its_limiter_blocks_saves_it(
    tmp_path, run_dir, settings, kind
):
    """test_ray.py has the same signal for Ray."""
    has_server = bool(settings)
    settings = ENDLESS | settings | {"samples_per_insert": 100_000}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as command:
        command.wait_until(lambda: any(row["replay_size"] > 100 for row in rows_of(run_dir)))
        if has_server:
            check_sockets_are_private(command)
        os.killpg(command.process.pid, kind)
        assert command.finish() == 130
        assert "qfleet resume" in command.output
        assert "Traceback" not in command.output
        assert not command.survivors()
    assert last_state(run_dir)["steps"] > 0
    assert any(run_dir.glob("checkpoints/replay-*"))


@pytest.mark.parametrize("pairing", [LOCAL, LAUNCHPAD, RAY])
def test_ctrl_c_during_start_up(tmp_path, run_dir, pairing):
    settings = ENDLESS | pairing | {"progress": True}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as command:
        command.wait_until(lambda: "Training dqn" in command.output)
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 130
        assert "Traceback" not in command.output
        assert not command.survivors()


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_ctrl_c_during_a_stuck_evaluation_gives_the_handlers_back(tmp_path, run_dir, pairing):
    # Nine steps of training leave it to the evaluator to reach the hang at the tenth.
    marker = tmp_path / "stuck"
    settings = TINY | pairing | {"env": toy("Faulty"), "steps": 9, "envs_per_actor": 1}
    settings |= {"env_kwargs": {"fault": "hang", "marker": str(marker)}, "run_dir": str(run_dir)}
    script = f"""
import signal, qfleet
def mine(*_): pass
for kind in signal.SIGINT, signal.SIGTERM:
    signal.signal(kind, mine)
try:
    qfleet.train(**{settings!r})
except KeyboardInterrupt:
    assert signal.getsignal(signal.SIGINT) is signal.getsignal(signal.SIGTERM) is mine
    raise SystemExit(42)
"""
    with Command(tmp_path, "-c", script) as command:
        command.wait_until(marker.exists)
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 42, command.output
    assert rows_of(run_dir)[-1]["env_steps"] == 9


def test_train_twice_with_subprocesses_leaves_nothing_behind(tmp_path):
    """test_learning.py checks the same on each engine."""
    for name in "ab":
        with leaving_nothing() as on_metrics:
            result = train_tiny(
                tmp_path / name,
                vectorization="subprocess",
                envs_per_actor=2,
                eval_episodes=1,
                on_metrics=on_metrics,
            )
        assert result.summary["env_steps"] >= 600


def test_sigkill_of_the_command_ends_every_subprocess_even_a_stuck_one(tmp_path, run_dir):
    """test_restarts.py and test_ray.py check the same of their engines."""
    settings = fragile_run(tmp_path) | {"actors": 1, "envs_per_actor": 2, "step_timeout": "none"}
    settings["vectorization"] = "subprocess"
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as command:
        command.wait_until(lambda: is_learning(run_dir))
        order(tmp_path, "hang")
        command.wait_until(lambda: any(tmp_path.glob("order-for-*")))
        assert len(command.survivors()) >= 4
        command.process.kill()
        wait_for(lambda: not command.survivors(), seconds=60)


def test_a_fault_in_the_environment_ends_a_local_run_with_its_traceback(tmp_path, run_dir):
    settings = ENDLESS | {"env": toy("Faulty"), "env_kwargs": {"fault": "raise"}}
    with qfleet_command(tmp_path, "train", run_dir=run_dir, **settings) as command:
        assert command.finish() == 1
        assert "toy_envs.py" in command.output
        assert command.output.count("ZeroDivisionError: the simulator broke") == 1


@pytest.mark.launchpad
@pytest.mark.parametrize("kind", ["local_mp", in_full_only("local_mt")])
def test_users_can_launch_the_program_themselves(tmp_path, run_dir, kind):
    script = f"""
import qfleet
program = qfleet.make_program(env="CartPole-v1", run_dir={str(run_dir)!r}, **{TINY!r})
import launchpad as lp
assert isinstance(program, lp.Program)
kinds = [lp.ReverbNode, lp.CourierNode, lp.CourierNode, lp.CourierNode]
assert all(map(isinstance, program.get_all_nodes(), kinds))
lp.launch(program, {kind!r}, terminal="current_terminal").wait()
"""
    with Command(tmp_path, "-c", script) as command:
        assert command.finish() == 0, command.output
        assert "Traceback" not in command.output
        wait_for(lambda: not command.survivors(), seconds=60)
    assert qfleet.resume(run_dir).summary["env_steps"] >= 600
