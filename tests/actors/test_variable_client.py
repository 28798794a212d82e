import threading

import jax
import numpy as np
import pytest

from qfleet.actors.variables import VariableClient
from qfleet.messages import Snapshot
from tests.support import wait_for


class Source:
    def __init__(self):
        self.version, self.fetches, self.error = 0, 0, None
        self.gate = threading.Event()
        self.gate.set()

    def fetch(self, held_version):
        self.fetches += 1
        self.gate.wait()
        if self.error:
            raise self.error
        return Snapshot(self.version, {"w": np.float32(self.version)})


@pytest.mark.parametrize("background", [False, True])
def test_only_new_versions_are_fetched(background):
    client = VariableClient(source := Source(), background, jax.device_put)
    source.version = 4
    for version in (0, 0, 4):
        client.announce(version)
    wait_for(lambda: client.params["w"] == 4)
    client.announce(4)
    assert (source.fetches, client.lag) == (2, 0)


def test_acting_goes_on_during_a_slow_fetch_and_the_lag_shows():
    client = VariableClient(source := Source(), background=True, place=jax.device_put)
    source.gate.clear()
    for source.version in (3, 7):
        client.announce(source.version)
    assert (client.params["w"], client.lag) == (0, 7)
    source.gate.set()
    wait_for(lambda: client.params["w"] == 7)
    assert (source.fetches, client.lag) == (2, 0)


def test_a_failed_background_fetch_is_not_hidden():
    client = VariableClient(source := Source(), background=True, place=jax.device_put)
    source.error = ConnectionError()
    client.announce(1)
    with pytest.raises(ConnectionError):
        wait_for(lambda: client.params["w"] == 1)
