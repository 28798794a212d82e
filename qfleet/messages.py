"""What the roles say to each other. Plain tuples, so that any transport can carry them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

Params = Any  # A nest of arrays.
Listener = Callable[[dict[str, float]], Any]  # Takes each row of metrics.


class Disconnected(Exception):
    """The other side has gone or has started afresh. The caller should join again."""


class Snapshot(NamedTuple):
    version: int  # The number of learner steps behind these parameters.
    params: Params


class ActorId(NamedTuple):
    slot: int  # Fixes the actor's rungs on the epsilon ladder.
    incarnation: int  # Differs for each start of a run, so that no seed is used twice.
    restart: int  # Differs for each actor that has had this slot since then.


class Permit(NamedTuple):
    """Leave to collect one block."""

    env_steps: int
    steps_left: int
    version: int


class BlockReport(NamedTuple):
    """What an actor did with a permit."""

    env_steps: int
    items: int
    episode_returns: list[float]
    epsilon: float
    policy_lag: int
    busy_seconds: float
    restarts: int = 0  # Of its environments' workers. Each cost a block.
    reward_range: tuple[float, float] = (0.0, 0.0)  # Always holds 0.


class EvaluationJob(NamedTuple):
    name: str  # No other job of the run has it.
    seed: int
    snapshot: Snapshot
    spare_steps: float = 0  # Within these, more episodes are played while the score is unsure.
    is_random: bool = False  # Every action is, whatever the parameters.
    rival: Snapshot | None = None  # In self-play, an earlier policy to play against.


class EvaluationReport(NamedTuple):
    returns: list[float]
    without_rewards: list[float]  # Of further episodes, if the agent is shown rewards.
    steps: int
    busy_seconds: float
    # In self-play, `returns` are against the run's opponent, and these against others.
    against_random: Sequence[float] = ()
    against_rival: Sequence[float] = ()


class VariableSource(Protocol):
    def fetch(self, held_version: int) -> Snapshot | None:
        """The newest parameters, or None if the caller already holds them."""


class ActorLink(VariableSource, Protocol):
    """The coordinator, as an actor sees it."""

    def join(self, slot: int) -> ActorId: ...

    def request_permit(self, actor_id: ActorId, timeout: float) -> Permit | None: ...

    def report_block(self, actor_id: ActorId, report: BlockReport) -> None: ...


class EvaluatorLink(Protocol):
    """The queue of evaluations, as the evaluator sees it."""

    def take_job(self, timeout: float) -> EvaluationJob | None: ...

    def report_returns(self, name: str, report: EvaluationReport) -> None: ...
