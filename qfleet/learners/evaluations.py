"""Hands parameters to the evaluator and takes its returns, one evaluation at a time."""

import queue
from typing import NamedTuple

from qfleet.messages import EvaluationJob, Snapshot


class Evaluation(NamedTuple):
    snapshot: Snapshot
    returns: list[float]
    busy_seconds: float


class EvaluationQueue:
    def __init__(self) -> None:
        # Not SimpleQueue: on Python 3.10 its `get` can wait for ever on a time-out of 0.
        self._jobs: queue.Queue[EvaluationJob] = queue.Queue()
        self._results: queue.Queue[tuple[list[float], float]] = queue.Queue()
        self._asked: Snapshot | None = None

    @property
    def is_idle(self) -> bool:
        return self._asked is None

    def ask(self, job: EvaluationJob) -> None:
        self._asked = job.snapshot
        self._jobs.put(job)

    def take_job(self, timeout: float) -> EvaluationJob | None:
        try:
            return self._jobs.get(timeout=timeout)
        except queue.Empty:
            return None

    def report_returns(self, returns: list[float], busy_seconds: float) -> None:
        self._results.put((returns, busy_seconds))

    def take_result(self, timeout: float) -> Evaluation | None:
        if self._asked is None:
            return None
        try:
            returns, busy_seconds = self._results.get(timeout=timeout)
        except queue.Empty:
            return None
        snapshot, self._asked = self._asked, None
        return Evaluation(snapshot, returns, busy_seconds)
