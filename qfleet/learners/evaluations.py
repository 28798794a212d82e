"""Hands parameters to the evaluator and takes its returns, one evaluation at a time."""

import threading

from qfleet.messages import EvaluationJob, EvaluationReport

Evaluation = tuple[EvaluationJob, EvaluationReport]


class EvaluationQueue:
    """A job stays on offer until it is answered, so it outlives an evaluator that dies."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._job: EvaluationJob | None = None
        self._result: Evaluation | None = None

    @property
    def is_idle(self) -> bool:
        with self._changed:
            return self._job is None and self._result is None

    def ask(self, job: EvaluationJob) -> None:
        with self._changed:
            self._job = job
            self._changed.notify_all()

    def take_job(self, timeout: float) -> EvaluationJob | None:
        with self._changed:
            return self._changed.wait_for(lambda: self._job, timeout)

    def report_returns(self, name: str, report: EvaluationReport) -> None:
        """An answer to any but the open job is passed over."""
        with self._changed:
            if self._job and self._job.name == name:
                self._result = self._job, report
                self._job = None
                self._changed.notify_all()

    def take_result(self, timeout: float) -> Evaluation | None:
        with self._changed:
            self._changed.wait_for(lambda: self._job is None, timeout)
            result, self._result = self._result, None
            return result
