"""Parameters, from the learner's server through a host's cache."""

import fcntl
import os

import numpy as np
import pytest

from qfleet.actors import variables
from qfleet.actors.variables import VariableCache, pack
from qfleet.learners.variable_server import VariableServer
from qfleet.messages import Snapshot


class Learner:
    def __init__(self):
        self.version = self.sent = self.packed = 0
        self._server = VariableServer(self, self._pack)

    def fetch(self, held):
        return None if held == self.version else Snapshot(self.version, np.full(3, self.version))

    def host(self, actors, root, key="boot"):
        server = type("Server", (), {"fetch": lambda _, held: self._send(held)})()
        return [VariableCache(server, key, root) for _ in range(actors)]

    def _send(self, held):
        packed = self._server.fetch(held)
        self.sent += packed is not None
        return packed

    def _pack(self, params):
        self.packed += 1
        return pack(params)


@pytest.fixture
def clock(monkeypatch):
    now = [variables.time.time()]
    monkeypatch.setattr(variables.time, "time", lambda: now[0])
    return now


@pytest.mark.parametrize("actors", [10, 100])
def test_a_host_fetches_four_times_a_block_however_many_actors_it_has(tmp_path, clock, actors):
    learner = Learner()
    caches = learner.host(actors, tmp_path)
    held = [cache.fetch(-1).version for cache in caches]
    assert learner.sent == 1
    for _ in range(3):
        learner.sent = 0
        for index, cache in enumerate(caches):
            clock[0] += 1
            learner.version += 1
            held[index], params = cache.fetch(held[index])
            assert params.tolist() == [held[index]] * 3
            assert learner.version - held[index] <= actors / 4
    assert 3 <= learner.sent <= 4


def test_a_lone_actor_always_gets_the_newest_and_nothing_twice(tmp_path):
    learner = Learner()
    [cache] = learner.host(1, tmp_path)
    for learner.version in range(5):
        assert cache.fetch(learner.version - 1).version == learner.version
        assert cache.fetch(learner.version) is None
    assert learner.sent == 5


def test_while_one_actor_waits_for_a_slow_learner_the_others_take_the_older_copy(tmp_path, clock):
    learner = Learner()
    first, second = learner.host(2, tmp_path)
    first.fetch(-1)
    clock[0] += 100
    learner.version = 9
    with next(tmp_path.glob("*/boot.lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert second.fetch(-1).version == 0
    assert learner.sent == 1
    assert second.fetch(0).version == 9


def test_each_version_is_packed_once_for_all_hosts(tmp_path):
    learner = Learner()
    for key in "abc":
        learner.host(1, tmp_path, key)[0].fetch(-1)
    assert (learner.sent, learner.packed) == (3, 1)


@pytest.mark.parametrize("flaw", ["open to all", "a link", "missing"])
def test_a_folder_that_is_not_safe_or_not_there_is_done_without(tmp_path, flaw):
    folder = tmp_path / f"qfleet-{os.getuid()}"
    if flaw == "open to all":
        folder.mkdir()
        folder.chmod(0o777)
    elif flaw == "a link":
        folder.symlink_to(tmp_path)
    learner = Learner()
    for cache in learner.host(2, tmp_path / "none" if flaw == "missing" else tmp_path):
        assert cache.fetch(-1).params.tolist() == [0, 0, 0]
    assert learner.sent == 2
    assert not list(tmp_path.rglob("boot*"))


def test_an_actor_that_leaves_takes_the_copy_along_and_the_others_go_on(tmp_path):
    first, second = Learner().host(2, tmp_path)
    first.fetch(-1)
    first.close()
    assert not list(tmp_path.glob("*/*"))
    assert second.fetch(-1).version == 0
