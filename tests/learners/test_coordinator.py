import threading

import pytest

from qfleet.learners.coordinator import Coordinator, Faults
from qfleet.messages import BlockReport, Disconnected, Snapshot
from qfleet.replay.limiter import RateLimiter


def make(actors, ratio=1.0, per_call=10, budget=2000, patience=600):
    limiter = RateLimiter(ratio, min_size=20, samples_per_call=per_call, slack=per_call)
    snapshot = Snapshot(3, "params")
    return Coordinator(
        budget=budget, actors=actors, limiter=limiter, snapshot=snapshot, patience=patience
    )


def block(steps, items):
    return BlockReport(steps, items, [], 0.0, 0, 0.0)


@pytest.mark.parametrize(("ratio", "per_call"), [(0.25, 256), (32, 7), (1, 1)])
def test_threads_finish_at_the_ratio_and_overshoot_by_at_most_a_block_each(ratio, per_call):
    coordinator = make(4, ratio, per_call)

    def act(slot):
        actor_id = coordinator.join(slot)
        while not coordinator.is_finished():
            if coordinator.request_permit(actor_id, 0.01):
                coordinator.report_block(actor_id, block(7, 7))

    threads = [threading.Thread(target=act, args=[slot], daemon=True) for slot in range(4)]
    for thread in threads:
        thread.start()
    calls = 0
    while not coordinator.is_finished():
        calls += coordinator.claim_call(0.01)
    assert 2000 <= coordinator.env_steps < 2000 + 4 * 7
    assert calls == ratio * (coordinator.env_steps - 20) // per_call


def test_nobody_starts_before_everyone_has_joined():
    coordinator = make(actors=2)
    actor_id = coordinator.join(0)
    assert coordinator.request_permit(actor_id, 0) is None
    coordinator.join(1)
    assert coordinator.request_permit(actor_id, 0) == (0, 2000, 3)


def test_an_actor_that_never_comes_holds_up_neither_the_start_nor_the_end():
    coordinator = make(actors=3, budget=7, patience=0)
    ids = [coordinator.join(slot) for slot in (0, 1)]
    assert all(coordinator.request_permit(actor_id, 0) for actor_id in ids)
    coordinator.report_block(ids[0], block(7, 7))
    assert coordinator.is_finished()
    assert coordinator.faults().dropped_blocks == 1


def test_a_block_counts_once_however_often_it_arrives():
    coordinator, inserts = make(actors=1), []
    actor_id = coordinator.join(0)
    coordinator.request_permit(actor_id, 0)
    for _ in range(2):
        coordinator.report_block(actor_id, block(7, 5), lambda: inserts.append(1))
    assert (coordinator.env_steps, coordinator.limiter.size, inserts) == (7, 5, [1])


def test_a_replaced_actor_is_heard_no_more_and_its_losses_are_counted():
    coordinator = make(actors=1)
    old = coordinator.join(0)
    coordinator.request_permit(old, 0)
    coordinator.report_block(old, block(7, 5))
    coordinator.request_permit(old, 0)
    new = coordinator.join(0)
    assert (new.slot, new.restart) == (0, 1)
    with pytest.raises(Disconnected):
        coordinator.report_block(old, block(7, 7), pytest.fail)
    assert coordinator.env_steps == 7
    assert coordinator.faults() == Faults(actor_restarts=1, dropped_blocks=1, dropped_transitions=2)


def test_parameters_are_sent_only_when_new():
    assert make(1).fetch(held_version=3) is None
    assert make(1).fetch(held_version=2) == (3, "params")
