"""The one place that knows the budget, the limiter's counts and the newest parameters."""

import threading

from qfleet.messages import BlockReport, Permit, Seat, Snapshot
from qfleet.replay.limiter import RateLimiter


class Coordinator:
    """Safe to call from many threads. Every wait has a time-out, so a role can always stop."""

    def __init__(
        self,
        *,
        budget: int,
        actors: int,
        limiter: RateLimiter,
        snapshot: Snapshot,
        env_steps: int = 0,
        incarnation: int = 0,
    ) -> None:
        self._budget = budget
        self._actors = actors
        self._snapshot = snapshot
        self._changed = threading.Condition()
        self._joined = 0
        self._open_permits = 0
        self._closed = False
        self._reports: list[BlockReport] = []
        self.limiter = limiter
        self.env_steps = env_steps
        self.incarnation = incarnation

    def join(self) -> Seat:
        with self._changed:
            self._joined += 1
            self._changed.notify_all()
            return Seat(self._joined - 1, self.incarnation)

    def request_permit(self, timeout: float) -> Permit | None:
        with self._changed:
            if not self._changed.wait_for(self._may_collect, timeout):
                return None
            self._open_permits += 1
            return Permit(self.env_steps, self._budget - self.env_steps, self._snapshot.version)

    def report_block(self, report: BlockReport) -> None:
        with self._changed:
            self._open_permits -= 1
            self.env_steps += report.env_steps
            self.limiter.record_inserts(report.items)
            self._reports.append(report)
            self._changed.notify_all()

    def fetch(self, held_version: int) -> Snapshot | None:
        snapshot = self._snapshot
        return None if snapshot.version == held_version else snapshot

    def publish(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def claim_call(self, timeout: float) -> bool:
        """Whether the learner may make one call. If so, it is counted."""
        with self._changed:
            self._changed.wait_for(lambda: self._may_learn() or self._budget_spent(), timeout)
            if not self._may_learn():
                return False
            self.limiter.record_call()
            self._changed.notify_all()
            return True

    def take_reports(self) -> list[BlockReport]:
        with self._changed:
            reports, self._reports = self._reports, []
            return reports

    def is_finished(self) -> bool:
        """Every block is in, and the learner has made every call that they paid for."""
        with self._changed:
            return self._budget_spent() and not self._may_learn()

    def close(self) -> None:
        """Gives no more permits."""
        self._closed = True

    def _may_collect(self) -> bool:
        # Waiting for every actor keeps the first to start from filling replay alone.
        is_open = self._joined >= self._actors and not self._closed
        return is_open and self.env_steps < self._budget and self.limiter.can_insert()

    def _may_learn(self) -> bool:
        is_unlimited = self.limiter.samples_per_insert is None
        return self.limiter.can_sample() and not (is_unlimited and self._budget_spent())

    def _budget_spent(self) -> bool:
        return self.env_steps >= self._budget and not self._open_permits
