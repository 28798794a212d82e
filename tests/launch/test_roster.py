import pytest

from qfleet.launch.launchpad import roster as module
from qfleet.launch.launchpad.protocol import Beat, Briefing, Shard


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(module.time, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def roster():
    return module.Roster(Briefing("1", "run", "boot", "{}", shards=1, addresses=[]), print)


def test_a_newcomer_takes_the_lowest_slot_that_is_free_or_silent(clock, roster):
    assert [roster.take_slot(node) for node in "abca"] == [0, 1, 2, 0]
    assert roster.release("a") == [0]
    assert roster.take_slot("d") == 0
    clock[0] = 10
    for node in "cd":
        roster.hear(Beat(node, "actor"))
    assert [roster.take_slot(node) for node in "eb"] == [1, 3]


def test_a_shard_is_replaced_only_once_its_server_is_silent(clock, roster):
    first, second = (Beat(host, "replay", Shard(0, host, host, "run")) for host in "ab")
    assert roster.shard_addresses() is None
    roster.hear(first)
    assert "is served by a" in roster.hear(second).refusal
    assert (roster.shard_addresses(), roster.has_new_shard) == (["a"], False)
    clock[0] = 10
    assert not roster.hear(second).refusal
    assert roster.has_new_shard
    assert roster.shard_addresses() == ["b"]
