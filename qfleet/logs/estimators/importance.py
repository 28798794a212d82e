"""Estimators that weight each step by how much likelier the policy was to reach it."""

import numpy as np
from scipy.special import expit

from qfleet.logs.estimators.steps import Steps

_LEAST_FITTED_CHANCE = 0.01
_NEWTON_STEPS, _RIDGE = 6, 3.0
_LARGEST_LOG_WEIGHT = 300.0  # Its square must still be finite.


class ImportanceWeights:
    """`ratios` holds, for each row, the policy's chance of the logged action over the logger's.

    The estimators take a weight for each episode, by which the log is resampled.
    """

    def __init__(self, steps: Steps, ratios: np.ndarray) -> None:
        self._steps, starts = steps, steps.log.starts
        ratios = np.where(steps.is_step, ratios, 1)

        def so_far(x: np.ndarray) -> np.ndarray:
            return (sums := x.cumsum()) - (sums - x)[starts[:-1]][steps.episodes]

        logs = so_far(np.log(np.where(ratios > 0, ratios, 1))).clip(max=_LARGEST_LOG_WEIGHT)
        self._products = np.exp(logs) * (so_far((ratios == 0).astype(int)) == 0)
        squares = self._totals(self._products**2)
        # For each time, how many episodes of the policy's own they are worth (Kish, 1965).
        self.effective_sizes = self._totals(self._products) ** 2 / np.maximum(squares, 1e-300)

    def per_decision(self, weights: np.ndarray) -> float:
        """Weighted per-decision importance sampling (Precup et al., 2000)."""
        return float(self._normalized(weights) @ self._steps.log.rewards)

    def doubly_robust(self, weights: np.ndarray, values: np.ndarray, fewest: float = 0) -> float:
        """Weighted doubly robust (Thomas and Brunskill, 2016), from the policy's value at each row.

        Once the effective size falls below `fewest`, the values stand in for all that follows.
        """
        steps = self._steps
        is_sound = np.minimum.accumulate(self.effective_sizes) >= fewest
        now = self._normalized(weights) * is_sound[steps.times] * steps.is_step
        before = np.where(steps.times, np.roll(now, 1), weights[steps.episodes] / weights.sum())
        return float(now @ (steps.log.rewards - values) + before @ values)

    def _normalized(self, weights: np.ndarray) -> np.ndarray:
        products = self._products * weights[self._steps.episodes]
        return products / np.maximum(self._totals(products), 1e-300)[self._steps.times]

    def _totals(self, x: np.ndarray) -> np.ndarray:
        """Over the episodes, at each time. One that has ended keeps its last."""
        starts, times = self._steps.log.starts, self._steps.times
        ended = np.bincount(np.diff(starts), x[starts[1:] - 1]).cumsum()
        return np.bincount(times, x) + ended[:-1]


def fitted_chances(steps: Steps, features: np.ndarray) -> np.ndarray:
    """At each row, the logger's chance of the policy's action, by logistic regression."""
    x, agrees = features[steps.is_step], steps.is_matched[steps.is_step]
    ridge, coefficients = np.append(1e-3, np.full(x.shape[1] - 1, _RIDGE)), np.zeros(x.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = expit(x @ coefficients.astype(np.float32))
        curvature = (x.T * (chances * (1 - chances) + 1e-3)) @ x + np.diag(ridge)
        coefficients += np.linalg.solve(curvature, (agrees - chances) @ x - ridge * coefficients)
    return expit(features @ coefficients).clip(min=_LEAST_FITTED_CHANCE)
