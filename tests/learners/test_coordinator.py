import threading

import pytest

from qfleet.learners.coordinator import Coordinator
from qfleet.messages import BlockReport, Snapshot
from qfleet.replay.limiter import RateLimiter


def make(actors, ratio=1.0, per_call=10):
    limiter = RateLimiter(ratio, min_size=20, samples_per_call=per_call, slack=per_call)
    return Coordinator(budget=2000, actors=actors, limiter=limiter, snapshot=Snapshot(3, "params"))


@pytest.mark.parametrize(("ratio", "per_call"), [(0.25, 256), (32, 7), (1, 1)])
def test_threads_finish_at_the_ratio_and_overshoot_by_at_most_a_block_each(ratio, per_call):
    coordinator = make(4, ratio, per_call)

    def act():
        coordinator.join()
        while not coordinator.is_finished():
            if coordinator.request_permit(0.01):
                coordinator.report_block(BlockReport(7, 7, [], 0.0, 0, 0.0))

    threads = [threading.Thread(target=act, daemon=True) for _ in range(4)]
    for thread in threads:
        thread.start()
    calls = 0
    while not coordinator.is_finished():
        calls += coordinator.claim_call(0.01)
    assert 2000 <= coordinator.env_steps < 2000 + 4 * 7
    assert calls == ratio * (coordinator.env_steps - 20) // per_call


def test_nobody_starts_before_everyone_has_a_seat():
    coordinator = make(actors=2)
    assert coordinator.join().slot == 0
    assert coordinator.request_permit(0) is None
    assert coordinator.join().slot == 1
    assert coordinator.request_permit(0) == (0, 2000, 3)


def test_parameters_are_sent_only_when_new():
    assert make(1).fetch(held_version=3) is None
    assert make(1).fetch(held_version=2) == (3, "params")
