import pytest

from tests.launch.faults import order
from tests.support import Command

SCRIPT = """
import time, numpy as np
from qfleet.actors.watchdog import WatchedEnvs
from qfleet.envs.batched import SyncEnvs
from qfleet.envs.spaces import make_spec
from tests.launch.faults import Fragile

spec = make_spec(Fragile.observation_space, Fragile.action_space, {})
envs = WatchedEnvs(lambda: SyncEnvs([Fragile(".")], spec), timeout=1)
envs.reset(0)
time.sleep(2)
print("Waiting is no hang.", flush=True)
envs.step(np.array([0]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["hang", pytest.param("hang with the GIL", marks=pytest.mark.full)])
def test_a_hang_ends_the_process_and_shows_where_it_was(tmp_path, how):
    order(tmp_path, how)
    with Command(tmp_path, "-c", SCRIPT) as command:
        assert command.finish() == 1
        assert "Waiting is no hang." in command.output
        assert "in _fail" in command.output
