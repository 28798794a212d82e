"""The learner, as an actor or the evaluator sees it through Ray."""

import contextlib
import pickle
import time
from typing import Any

import jax
import ray

from qfleet.actors.forward import Choice
from qfleet.agents.task import Task
from qfleet.envs.spec import Observation
from qfleet.launch.supervisor import POLL_SECONDS
from qfleet.messages import (
    ActorId,
    BlockReport,
    Disconnected,
    EvaluationJob,
    EvaluationReport,
    Params,
    Permit,
    Snapshot,
)
from qfleet.replay.table import Block

_SECONDS_PER_WAIT = 1.0  # Each call costs the learner's process a little, so idle roles ask rarely.
_MOST_INLINE_BYTES = 96_000  # Ray puts a reply of over 100 KiB in the object store by itself.


def pack(params: Params) -> Any:
    """Small parameters ride in the reply: lending out a reference takes Ray several more calls."""
    is_small = sum(leaf.nbytes for leaf in jax.tree.leaves(params)) <= _MOST_INLINE_BYTES
    return pickle.dumps(params) if is_small else ray.put(params)


def play(task: Task, learner: Any, slot: int | None) -> None:
    """Acts in this slot, or with none evaluates, until the learner has gone."""
    link = RayLink(learner)
    with contextlib.suppress(Disconnected):
        role = (
            task.evaluator(link, on_progress=lambda: None)
            if slot is None
            else task.with_any_evaluation(task.actor(slot, link, link, True, lambda: None), link)
        )
        with contextlib.closing(role):
            while True:
                role.step(_SECONDS_PER_WAIT)
    time.sleep(POLL_SECONDS)


class RayLink:
    """A block and its report ride on the request for the next permit, so one call is in flight."""

    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self._block: Block
        self._delivery: tuple[Block, BlockReport] | None = None
        self._stored: Any = None

    def join(self, slot: int) -> ActorId:
        _get(self._learner.ready.options(max_task_retries=-1).remote())
        actor_id, stored = self._call("join", slot)
        self._stored = stored or Snapshot(-1, None)
        return actor_id

    def insert(self, block: Block) -> None:
        self._block = block

    def report_block(self, actor_id: ActorId, report: BlockReport) -> None:
        self._delivery = (self._block, report)

    def request_permit(self, actor_id: ActorId, timeout: float) -> Permit | None:
        delivery, self._delivery = self._delivery, None
        permit, stored = self._call("exchange", actor_id, delivery, self._stored.version, timeout)
        self._stored = stored or self._stored
        return permit

    def fetch(self, held_version: int) -> Snapshot | None:
        """Large parameters are read from this node's object store, which gets each version once."""
        version, packed = self._stored
        if version == held_version:
            return None
        return Snapshot(version, pickle.loads(packed) if type(packed) is bytes else _get(packed))

    def choose(self, observation: Observation) -> Choice:
        return self._call("choose", observation)

    def take_job(self, timeout: float) -> EvaluationJob | None:
        _get(self._learner.ready.options(max_task_retries=-1).remote())
        return self._call("take_job", timeout)

    def report_returns(self, name: str, report: EvaluationReport) -> None:
        self._call("report_returns", name, report)

    def _call(self, method: str, *arguments: Any) -> Any:
        result = _get(self._learner.serve.remote(method, *arguments))
        if isinstance(result, Disconnected):
            raise result
        return result


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError) as error:
        raise Disconnected("The learner has gone.") from error
