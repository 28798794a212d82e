"""What a Launchpad program is built from."""

import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

if TYPE_CHECKING:
    from qfleet.runs.plan import Plan


class Deferred:
    """Stays pickled until a worker asks for it: the user's modules may not survive a fork."""

    def __init__(self, value: Any, pickled: bytes | None = None) -> None:
        self._value, self._pickled = value, pickled

    def get(self) -> Any:
        return pickle.loads(self._pickled) if self._pickled else self._value

    def __reduce__(self) -> Any:
        return Deferred, (None, self._pickled or cloudpickle.dumps(self._value))


class Job(NamedTuple):
    plan: Deferred
    task: Deferred
    run_dir: str
    actors: int
    shards: int
    max_restarts: int

    @classmethod
    def of(cls, plan: "Plan") -> "Job":
        sizes = plan.config.actors, plan.shards, plan.config.max_restarts
        return cls(Deferred(plan), Deferred(plan.task), str(plan.directory.path), *sizes)
