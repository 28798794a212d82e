"""What the roles say to each other. Plain tuples, so that any transport can carry them."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

Params = Any  # A nest of arrays.
Row = dict[str, float]  # Metrics by name, as in a line of metrics.jsonl.
Listener = Callable[[Row], object]
Amounts = Mapping[str, Sequence[float]]  # For each measured name in info, each episode's sum.


class Disconnected(Exception):
    """The other side has gone or has started afresh. The caller should join again."""


class Snapshot(NamedTuple):
    """The learner's parameters at one moment."""

    version: int  # The number of learner steps behind these parameters.
    params: Params


class ActorId(NamedTuple):
    """One occupant of an actor's slot. No two in a run are the same."""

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
    simulator_steps: int = 0  # Since its last report, with those that went into no block.


class Horizon(NamedTuple):
    """What play has shown of a task's episodes."""

    longest: float = 0  # The steps of the longest that has ended.
    waited: int = 0  # The steps after which one was given up, since it had not.
    in_lockstep: bool = False  # All copies play the same episodes, whatever their seeds.
    repeats: bool = False  # Each copy plays one episode of its own over and over.
    # Lockstep shows only among copies that have played as much as each other. So until it has been
    # ruled out, no more of them play than have played in every round.
    copies_in_step: float = math.inf
    is_lockstep_ruled_out: bool = False

    @property
    def is_endless(self) -> bool:
        return bool(self.waited) and not self.longest

    def joined(self, other: "Horizon") -> "Horizon":
        """What the two have shown together."""
        return Horizon(
            max(self.longest, other.longest),
            max(self.waited, other.waited),
            self.in_lockstep or other.in_lockstep,
            self.repeats or other.repeats,
            min(self.copies_in_step, other.copies_in_step),
            self.is_lockstep_ruled_out or other.is_lockstep_ruled_out,
        )


# In a row, a measure's mean and half its interval are under these, followed by its name.
MEASURE, MARGIN = "measure/", "margin/"
PER_STEP, PER_TIME = "reward per step", "reward per unit of time"


class Measure(NamedTuple):
    """How a sample differs from the returns of whole, different episodes."""

    is_per_step: bool = False  # The task has no end, so it holds rewards per step.
    cut: int = 0  # Episodes that had not ended.
    cut_at: int | None = None  # The steps that count of those.
    stuck: int = 0  # Episodes in which the policy went in circles until it was stopped.
    are_identical: bool = False
    are_repeats: bool = False  # They are all that the copies have, so none is fresh.
    is_timed: bool = False  # With `is_per_step`: the rewards are per unit of time instead.

    @property
    def name(self) -> str:
        if self.is_per_step:
            return PER_TIME if self.is_timed else PER_STEP
        return "partial return" if self.cut else "return"

    def as_json(self) -> dict[str, Any]:
        return {
            "measure": self.name,
            "cut_episodes": self.cut,
            "cut_at": self.cut_at,
            "are_identical": self.are_identical,
            "are_repeats": self.are_repeats,
        }

    @classmethod
    def of_json(cls, entries: dict[str, Any], prefix: str) -> "Measure":
        return cls(
            is_per_step=entries[f"{prefix}measure"] in (PER_STEP, PER_TIME),
            is_timed=entries[f"{prefix}measure"] == PER_TIME,
            cut=entries[f"{prefix}cut_episodes"],
            cut_at=entries[f"{prefix}cut_at"],
            are_identical=entries[f"{prefix}are_identical"],
            are_repeats=entries[f"{prefix}are_repeats"],
        )


class Quota(NamedTuple):
    """How much an evaluation may play."""

    episodes: int = 1  # It plays at least these, if `most_steps` allows.
    spare_steps: float = 0  # Within these, it plays more while the score is unsure.
    most_steps: float = math.inf  # It never takes more.
    window: int = 0  # The steps from each start, in a task with no end. 0 leaves it to `steps`.
    places: Sequence[int] = ()  # Of another sample from this seed, whose episodes it plays again.
    stops_when_sure: bool = True

    def after(self, steps: int) -> "Quota":
        return self._replace(
            spare_steps=max(0, self.spare_steps - steps), most_steps=max(0, self.most_steps - steps)
        )

    def shared_by(self, samples: int) -> "Quota":
        return self._replace(
            spare_steps=self.spare_steps / samples, most_steps=self.most_steps / samples
        )


class Play(enum.Enum):
    """What the evaluator is to play."""

    CANDIDATE = enum.auto()  # A policy, briefly and in every way that counts for keeping it.
    POLICY = enum.auto()  # For the score that the run reports, as are the next two.
    RULE = enum.auto()
    RANDOM = enum.auto()
    SEARCH = enum.auto()  # Random moves, only to find out whether episodes end.


class EvaluationJob(NamedTuple):
    """A request to the evaluator."""

    name: str  # No other job of the run has it.
    play: Play
    seed: int
    snapshot: Snapshot
    quota: Quota
    horizon: Horizon = Horizon()
    rival: Snapshot | None = None  # In self-play, an earlier policy to play against.


class EvaluationReport(NamedTuple):
    """The evaluator's answer to a job."""

    returns: list[float]
    without_rewards: list[float]  # Of further episodes, if the agent is shown rewards.
    steps: int  # All since the last report.
    busy_seconds: float
    # In self-play, `returns` are against the run's opponent, and these against others.
    against_random: Sequence[float] = ()
    against_rival: Sequence[float] = ()
    horizon: Horizon = Horizon()
    # These are of `returns`, as in `EpisodeSample`.
    measure: Measure = Measure()
    places: Sequence[int] = ()
    length: float = 0
    ran_out: bool = False
    amounts: Amounts = {}


class VariableSource(Protocol):
    """Where an actor gets the learner's parameters."""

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
