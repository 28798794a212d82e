"""An environment that hangs is named, and ends a process that would be started again."""

import threading

import numpy as np
import pytest

from qfleet.actors import watchdog
from qfleet.actors.watchdog import WatchedEnvs
from tests.support import Command, in_full_only

SCRIPT = """
import ctypes, sys, time
from qfleet.actors import watchdog

class Hanging:
    count = 1

    def reset(self, seed):
        pass

    def step(self, actions):
        time.sleep(600) if sys.argv[1] == "sleeping" else ctypes.PyDLL(None).sleep(600)

watchdog._SPARE_SECONDS = 3
envs = watchdog.WatchedEnvs(Hanging, timeout=0.3, on_progress=lambda: None)
envs.reset(0)
time.sleep(0.7)
print("Waiting is no hang.", flush=True)
envs.step(None)
"""


@pytest.mark.parametrize("how", ["sleeping", in_full_only("holding the GIL")])
def test_a_hang_ends_the_process_and_shows_where_it_was(tmp_path, how):
    with Command(tmp_path, "-c", SCRIPT, how) as command:
        assert command.finish() == 1
        assert "Waiting is no hang." in command.output
        assert "in step" in command.output


def test_where_nobody_would_restart_it_a_hang_is_reported_and_waited_for(monkeypatch):
    noticed, said = threading.Event(), []

    class Slow:
        count = 1

        def step(self, actions):
            return noticed.wait(60)

        def close(self):
            pass

    def notify(*lines):
        said.append("\n".join(lines))
        noticed.set()

    monkeypatch.setattr(watchdog, "notify", notify)
    envs = WatchedEnvs(Slow, timeout=0.1)
    assert envs.step(np.zeros(1))
    envs.close()
    [message] = said
    assert "has not answered for 0.1 s" in message
    assert "noticed.wait(60)" in message
