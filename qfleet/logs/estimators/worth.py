"""A policy's expected return with its interval, or else why the log cannot tell."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

from qfleet.actors.scores import Score
from qfleet.logs.estimators.features import random_features
from qfleet.logs.estimators.fitted_q import FittedQ
from qfleet.logs.estimators.importance import ImportanceWeights, fitted_chances
from qfleet.logs.estimators.steps import Decisions, Steps
from qfleet.logs.log import Log

FEWEST_EPISODES = 10
_FITS, _UNITS = 24, 256
_UNITS_FOR_CHANCES = 48
_MOST_UNSUPPORTED = 0.25
_MOST_OUTLASTING = 0.05
# Features that blur states pull every fit towards the logger's return, which no spread shows.
_SHARED_BIAS = 0.1  # Of the distance from that.
_DISAGREEMENT = 3.0  # Standard errors.


@dataclasses.dataclass(frozen=True)
class Estimate:
    mean: float
    interval: list[float]  # 95%.


@dataclasses.dataclass(frozen=True)
class Worth:
    """Returns are undiscounted, of an episode that stops as the log's do."""

    logged_return: float | None  # None if the rows make no episodes.
    logged_interval: list[float] | None
    episodes: int  # That the estimate rests on.
    estimate: float | None = None
    interval: list[float] | None = None
    cannot_tell: str | None = None  # The reason, in place of those two.
    estimators: dict[str, Estimate | None] = dataclasses.field(default_factory=dict)
    effective_sample_size: float | None = None  # In episodes, of importance sampling.
    has_logged_probabilities: bool = False
    agreement: float | None = None  # The share of logged steps with the policy's action.
    unsupported: float | None = None  # The share of the policy's steps that the log has none like.


def too_few(log: Log, logged: Score | None) -> Worth:
    if logged is None:
        reason = "its rows do not follow on, so they show no whole episode"
        return Worth(None, None, 0, cannot_tell=reason)
    reason = f"it needs {FEWEST_EPISODES} episodes or more, and has {len(log)} to go by"
    return Worth(logged.mean, logged.interval, len(log), cannot_tell=reason)


def estimate_worth(log: Log, decisions: Decisions, logged: Score | None, seed: int = 0) -> Worth:
    """`logged` is the logger's own score, which may come from more episodes."""
    if logged is None or len(log) < FEWEST_EPISODES:
        return too_few(log, logged)
    steps = Steps(log, decisions)
    chances = log.probabilities
    if chances is None:
        features, _ = random_features(steps, _UNITS_FOR_CHANCES, np.random.default_rng([seed, 1]))
        chances = fitted_chances(steps, features)
    importance = ImportanceWeights(steps, steps.is_matched / chances.astype(np.float64))
    plain = FittedQ(steps, _UNITS, seed, resamples=False)
    worth = Worth(
        logged.mean,
        logged.interval,
        len(log),
        effective_sample_size=float(importance.effective_sizes[-1]),
        has_logged_probabilities=log.probabilities is not None,
        agreement=float(steps.is_matched.sum() / steps.is_step.sum()),
        unsupported=_unsupported_share(steps, plain),
    )
    if (worth.unsupported or 0) > _MOST_UNSUPPORTED:
        return _declined(worth, "the policy often does what the log holds nothing like")
    if not (steps.has_time_limit or abs(plain.share_outlasting()) < _MOST_OUTLASTING):
        return _declined(worth, "the policy's episodes may last far longer than any in the log")
    fitted, robust, weighted = np.array(
        [_draw(steps, importance, seed + i) for i in range(_FITS)]
    ).T
    low, high = bounds = possible_returns(steps)
    if np.mean(~(abs(fitted - (low + high) / 2) <= 0.75 * (high - low) + 1e-4 * abs(high))) > 0.25:
        return _declined(worth, "the fits disagree wildly, as the log is too far from the policy")
    fitted, robust = (
        np.nan_to_num(x, nan=low).clip(2 * low - high, 2 * high - low) for x in (fitted, robust)
    )
    bias = 0 if log.is_tabular else _SHARED_BIAS * abs(np.median(fitted) - log.returns.mean())
    first, second = (_estimate(x, len(log), bounds, bias) for x in (fitted, robust))
    third = _estimate(weighted, len(log), bounds)
    mean, interval = first.mean, first.interval
    if abs(np.median(robust - fitted)) > _DISAGREEMENT * _spread(robust - fitted):
        # The fit has missed something, such as a cause that the logger saw and the log lacks.
        mean, ends = second.mean, first.interval + second.interval
        interval = [min(ends), max(ends)]
    is_sound = importance.effective_sizes.min() >= FEWEST_EPISODES
    estimators = {
        "fitted_q": first,
        "doubly_robust": second,
        "per_decision": third if is_sound else None,
    }
    return dataclasses.replace(worth, estimate=mean, interval=interval, estimators=estimators)


def possible_returns(steps: Steps) -> tuple[float, float]:
    """Of episodes with rewards like the logged ones."""
    rewards, shortest = steps.log.rewards[steps.is_step], 1
    if steps.stopped.all():
        shortest = steps.log.steps.min()
    corners = np.outer([rewards.min(), rewards.max()], [shortest, steps.horizon])
    return float(corners.min()), float(corners.max())


def _draw(steps: Steps, importance: ImportanceWeights, seed: int) -> list[float]:
    fit = FittedQ(steps, _UNITS, seed)
    with np.errstate(all="ignore"):
        values = fit.values()
        return [
            np.average(values[steps.log.starts[:-1]], weights=fit.weights),
            importance.doubly_robust(fit.weights, values, FEWEST_EPISODES),
            importance.per_decision(fit.weights),
        ]


def _unsupported_share(steps: Steps, fit: FittedQ) -> float:
    """Among the states that it is known to reach: the first, and those after its own actions."""
    is_reached = (steps.times == 0) | np.roll(steps.is_matched, 1)
    return float(fit.is_unsupported()[is_reached & steps.is_step].mean())


def _spread(draws: Sequence[float] | np.ndarray) -> float:
    """Their standard deviation, unmoved by the odd fit that diverges."""
    low, high = np.quantile(draws, [0.1, 0.9], method="normal_unbiased")
    return float((high - low) / (2 * ndtri(0.9)))


def _estimate(
    draws: np.ndarray, episodes: int, bounds: tuple[float, float], bias: float = 0
) -> Estimate:
    mean = np.median(draws)
    margin = stdtrit(min(episodes - 1, len(draws) // 2), 0.975) * np.hypot(_spread(draws), bias)
    low, mean, high = np.clip([mean - margin, mean, mean + margin], *bounds).tolist()
    return Estimate(mean, [low, high])


def _declined(worth: Worth, reason: str) -> Worth:
    return dataclasses.replace(worth, cannot_tell=reason)
