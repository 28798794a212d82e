"""From episodes to a score: how long each is played, what it counts for, and how sure the mean is.

The evaluator and `compare` step environments in different ways, and both score by this module. An
episode counts whole, or up to a cut if it does not end. A task with no end is scored by its reward
per step over a window. Nothing declares that a task has no end, so a `Horizon` holds what play has
shown.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from qfleet.config.settings import Config
from qfleet.envs.timing import UNTIMED, checked_durations
from qfleet.messages import Amounts, Horizon, Measure

LONGEST_WAIT = 100_000  # Steps for which an episode's end is awaited.
_LEAST_CUT = 10_000
LONGEST_WINDOW = 10_000


class PlayLimits(NamedTuple):
    """The steps for which an episode is played."""

    cut_at: int  # One that does not end counts for what it had earned by then.
    wait: int  # It is played this far, in case it does end.
    is_per_step: bool = False
    time_unit: float | None = None  # With one, that is per unit of time if steps have durations.


def limits_of(
    config: Config, horizon: Horizon, is_final: bool = True, window: int = 0
) -> PlayLimits:
    """How long an evaluation plays each episode.

    Those that are not final only draw a curve and rank policies, so they are brief. A `window` is
    for a task with no end, in place of the usual one.
    """
    if config.eval_max_steps:
        return PlayLimits(config.eval_max_steps, config.eval_max_steps)
    if horizon.is_endless:
        window = window or _window(config, is_final)
        return PlayLimits(window, window, is_per_step=True, time_unit=config.time_unit)
    cut_at = max(_LEAST_CUT, 10 * round(horizon.longest))
    if is_final and not horizon.waited:
        return PlayLimits(cut_at, max(cut_at, LONGEST_WAIT))
    return PlayLimits(cut_at, cut_at)


def _window(config: Config, is_final: bool) -> int:
    """The steps of each copy, such that ten copies use about an evaluation's share of steps."""
    if is_final:
        return min(max(config.steps // 200, 300), LONGEST_WINDOW)
    return min(max(config.eval_period // 50, 50), LONGEST_WINDOW)


def warm_up_steps(window: int) -> int:
    """The start of a window, which is not scored since it shows the state that `reset` gave."""
    return window // 5


def needs_search(config: Config, horizon: Horizon) -> bool:
    """Whether it must first be found out if episodes end."""
    return not (config.eval_max_steps or horizon.longest or horizon.waited)


class ScoredEpisode(NamedTuple):
    """One episode of an evaluation."""

    earned: float  # Its return, its return up to the cut, or its reward per step.
    steps: int
    cut_at: int | None  # None if it has ended.
    fingerprint: int | None  # Of what it showed and paid, if that was traced.
    is_stuck: bool
    is_timed: bool = False  # It has earned that per unit of time.
    amounts: Mapping[str, float] = {}  # Of each measured name, counted as the rewards are.

    @classmethod
    def of(
        cls,
        rewards: ArrayLike,
        has_ended: bool,
        limits: PlayLimits,
        fingerprint: int | None,
        is_stuck: bool = False,
        durations: ArrayLike = (),
        amounts: Mapping[str, ArrayLike] = {},
    ) -> "ScoredEpisode":
        """`rewards` has one number for each step that was played, and so may the others."""
        times, unit = np.asarray(durations)[warm_up_steps(limits.cut_at) : limits.cut_at], 0.0
        if limits.time_unit and not has_ended and (times != UNTIMED).any():
            unit = checked_durations(times, limits.time_unit).mean()
        cut_at, start = limits.cut_at, warm_up_steps(limits.cut_at)

        def counted(each_step: ArrayLike) -> float:
            totals = np.cumsum(np.append(0.0, each_step))
            if has_ended:
                return float(totals[-1])
            if limits.is_per_step:
                return float((totals[cut_at] - totals[start]) / (cut_at - start) / (unit or 1))
            return float(totals[cut_at])

        sums = {key: counted(np.nan_to_num(x)) for key, x in amounts.items()}
        cut = None if has_ended else cut_at
        return cls(counted(rewards), np.size(rewards), cut, fingerprint, is_stuck, bool(unit), sums)


def traced(fingerprint: int, reward: float, shown: Iterable[np.ndarray]) -> int:
    """An episode's fingerprint, which starts at 0, after a step that paid and showed this."""
    paid = str(reward)  # As numbers, -1 and -2 have one hash.
    return hash((fingerprint, paid, *[array.tobytes() for array in shown]))


def are_same(episodes: Sequence[ScoredEpisode]) -> bool:
    """Whether all are known to have shown and paid the same."""
    fingerprints = {episode.fingerprint for episode in episodes}
    return len(fingerprints) == 1 and None not in fingerprints


class EpisodeSample(NamedTuple):
    """The returns of some episodes or, if `measure` says so, their rewards per step."""

    returns: list[float]
    measure: Measure
    horizon: Horizon  # With what these episodes have added to it.
    steps: int
    # For each return, which start it had. In two samples from one seed, equal places are pairs.
    places: Sequence[int] = ()
    length: float = 0  # The episodes' mean.
    ran_out: bool = False  # Of steps, before the first episode had been played in full.
    amounts: Amounts = {}

    @classmethod
    def of(
        cls,
        episodes: Sequence[ScoredEpisode],
        horizon: Horizon,
        steps: int,
        is_per_step: bool,
        are_repeats: bool = False,
    ) -> "EpisodeSample":
        cuts = [episode.cut_at for episode in episodes if episode.cut_at]
        measure = Measure(
            is_per_step=is_per_step,
            cut=len(cuts),
            cut_at=min(cuts, default=None),
            stuck=sum(episode.is_stuck for episode in episodes),
            are_identical=len(episodes) > 1 and are_same(episodes),
            are_repeats=are_repeats,
            is_timed=any(episode.is_timed for episode in episodes),
        )
        length = sum(episode.steps for episode in episodes) / max(1, len(episodes))
        keys = episodes[0].amounts if episodes else ()
        amounts = {key: [x.amounts[key] for x in episodes] for key in keys}
        returns = [x.earned for x in episodes]
        return cls(returns, measure, horizon, steps, length=length, amounts=amounts)


def t_margin(values: ArrayLike) -> np.ndarray:
    """Half the width of Student's 95% interval of the mean, along the first axis."""
    values = np.asarray(values)
    count = len(values)
    return stdtrit(count - 1, 0.975) * (np.std(values, axis=0, ddof=1) / math.sqrt(count))


class Score(NamedTuple):
    """The mean of some returns, with its 95% interval.

    Episodes that were all the same count as one, which leaves no doubt and has no interval.
    """

    mean: float
    margin: float  # Half the width of the interval. Infinite if only one was played.
    episodes: int
    measure: Measure = Measure()

    @classmethod
    def of(cls, returns: Sequence[float], measure: Measure = Measure()) -> "Score":  # noqa: B008
        if measure.are_identical:
            one = measure._replace(cut=min(measure.cut, 1), stuck=min(measure.stuck, 1))
            return cls(returns[0], 0.0, 1, one)
        count, mean = len(returns), math.fsum(returns) / len(returns)
        margin = math.inf if count == 1 else float(t_margin(returns))
        return cls(mean, margin, count, measure)

    @property
    def interval(self) -> list[float] | None:
        return [self.mean - self.margin, self.mean + self.margin] if self.episodes > 1 else None

    def is_surely_above(self, other: "Score") -> bool:
        """Whether the lead is beyond both margins, for scores from different episodes."""
        return self.mean - other.mean > math.hypot(self.margin, other.margin)


def shown(number: float) -> str:
    """A score in four digits, with no exponent unless it is tiny or vast."""
    rounded = float(f"{number:.4g}")
    return f"{rounded:,.12g}"


def shown_with_interval(mean: float, interval: Sequence[float] | None) -> str:
    if not interval:
        return shown(mean)
    low, high = interval
    return f"{shown(mean)} (95% interval {shown(low)} to {shown(high)})"
