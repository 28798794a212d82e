"""Holds the ratio of samples to inserts, whatever the speeds of actors and learner."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class RateLimiter:
    """Counts in the learner's process, so it serves every kind of table alike.

    Each insert beyond the minimum size earns the learner `samples_per_insert` samples. It may
    take `samples_per_call` when it has earned them, and actors must wait only once it has earned
    that much and `slack` more. So whenever actors wait the learner may go on: there is no deadlock.
    """

    samples_per_insert: float | None
    min_size: int
    samples_per_call: int
    slack: float
    size: int = 0  # Items in the table, but for removals, which never take it below `min_size`.
    credit: float = 0.0
    counted_inserts: int = 0  # Those beyond the minimum size.
    samples: int = 0

    def can_insert(self) -> bool:
        return self.size < self.min_size or self.credit < self.samples_per_call + self.slack

    def can_sample(self) -> bool:
        earned = self.samples_per_insert is None or self.credit >= self.samples_per_call
        return self.size >= self.min_size and earned

    def record_inserts(self, count: int) -> None:
        self.size += count
        counted = max(0, min(count, self.size - self.min_size))
        self.counted_inserts += counted
        self.credit += counted * (self.samples_per_insert or 0)

    def record_call(self) -> None:
        self.samples += self.samples_per_call
        self.credit = max(0.0, self.credit - self.samples_per_call)

    def take_calls(self) -> int:
        """Records every call that is now allowed. Needs a ratio."""
        calls = 0
        while self.can_sample():
            self.record_call()
            calls += 1
        return calls

    def save(self) -> dict[str, Any]:
        names = ("samples_per_insert", "credit", "counted_inserts", "samples")
        return {name: getattr(self, name) for name in names}

    def restore(self, saved: dict[str, Any], size: int) -> None:
        """Takes up saved counts, unless their ratio was another. The table now holds `size`."""
        self.size = size
        if saved["samples_per_insert"] == self.samples_per_insert:
            self.credit, self.samples = saved["credit"], saved["samples"]
            self.counted_inserts = saved["counted_inserts"]

    @property
    def achieved_ratio(self) -> float:
        return self.samples / max(1, self.counted_inserts)


class TakingTurns(RateLimiter):
    """The limiter of rollouts: each block pays for one call, which comes before the next block."""

    def __init__(self, samples_per_insert: float | None, samples_per_call: int) -> None:
        super().__init__(samples_per_insert, 0, samples_per_call, 0)

    def record_inserts(self, count: int) -> None:
        self.counted_inserts += count
        self.credit = self.samples_per_call

    def restore(self, saved: dict[str, Any], size: int) -> None:
        super().restore(saved | {"credit": 0.0}, size)  # No rollout is saved.
