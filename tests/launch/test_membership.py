"""The learner's record of its nodes, with no engine."""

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


def test_a_silent_role_is_missed_at_once_and_forgotten_only_much_later(clock, members):
    assert members.missing_roles() == ["replay shard 0", "an actor", "an evaluator"]
    members.hear(Beat("r", "replay", Shard(0, "r", "boot", "run")))
    members.hear(Beat("e", "evaluator"))
    members.take_slot("a")
    assert members.missing_roles() == []
    clock[0] = 30
    members.hear(Beat("e", "evaluator"))
    assert (members.missing_roles(), members.gone()) == (["replay shard 0", "an actor"], [])
    clock[0] = 130
    assert members.gone() == ["r", "a"]


def test_a_shard_of_another_run_or_beyond_the_count_is_not_used(members):
    assert not members.hear(Beat("a", "replay", Shard(0, "a", "boot", "old run"))).refusal
    assert "no shard 1" in members.hear(Beat("b", "replay", Shard(1, "b", "boot", "run"))).refusal
    assert members.shard_addresses() is None


def test_the_learner_knows_when_every_node_has_heard_of_the_end(members):
    for node in "ab":
        members.hear(Beat(node, "actor"))
    members.info = members.info._replace(is_over=True)
    for node in "ab":
        assert not members.has_told_everyone()
        assert members.hear(Beat(node, "actor")).is_over
    assert members.has_told_everyone()
