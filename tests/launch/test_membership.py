import pytest

from qfleet.launch.launchpad import membership as module
from qfleet.launch.launchpad.membership import Beat, RunInfo, Shard


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(module.time, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def members():
    return module.Membership(RunInfo("1", "run", "boot", "{}", shards=1, addresses=[]), print)


def test_a_newcomer_takes_the_lowest_slot_that_is_free_or_silent(clock, members):
    assert [members.take_slot(node) for node in "abca"] == [0, 1, 2, 0]
    assert members.release("a") == [0]
    assert members.take_slot("d") == 0
    clock[0] = 10
    for node in "cd":
        members.hear(Beat(node, "actor"))
    assert [members.take_slot(node) for node in "eb"] == [1, 3]


def test_a_shard_is_replaced_only_once_its_server_is_silent(clock, members):
    first, second = (Beat(host, "replay", Shard(0, host, host, "run")) for host in "ab")
    assert members.shard_addresses() is None
    members.hear(first)
    assert "is served by a" in members.hear(second).refusal
    assert (members.shard_addresses(), members.has_new_shard) == (["a"], False)
    clock[0] = 10
    assert not members.hear(second).refusal
    assert members.has_new_shard
    assert members.shard_addresses() == ["b"]
