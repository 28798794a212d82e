"""Fitted Q evaluation (Le et al., 2019), by least squares on random features.

Values are undiscounted, so they are fitted backwards from the last step of an episode. Each fit
uses every step, whatever its time.
"""

import numpy as np

from qfleet.logs.estimators.features import random_features
from qfleet.logs.estimators.steps import Steps

_RIDGE = 2.0
_TRACE_DECAY = (0.5, 1.0)


class FittedQ:
    """One draw of all that is uncertain: the episodes' weights, the features, the traces, and the
    rewards where the log has none. The spread of many is the error of an estimate.
    """

    def __init__(self, steps: Steps, units: int, seed: int, resamples: bool = True) -> None:
        self._steps, log = steps, steps.log
        sampling, fitting = (np.random.default_rng([seed, stream]) for stream in range(2))
        # The Bayesian bootstrap (Rubin, 1981), which never drops an episode whole.
        self.weights = sampling.exponential(size=len(log)) if resamples else np.ones(len(log))
        features, logged = random_features(steps, units, fitting)
        self._rows = rows = steps.is_relevant.nonzero()[0]
        x, size = logged[rows], features.shape[1]
        self._features, self._logged = features, x
        self._traces = traces = self._eligibility(x, fitting.uniform(*_TRACE_DECAY))
        self._ridge = np.diag(np.append(1e-6, np.full(size - 1, _RIDGE)))
        self._gram = traces.T @ x + self._ridge
        # Where a step that stops would have led is unknown, so it only shows its reward.
        stops, following = steps.stops[rows], features[np.minimum(rows + 1, len(features) - 1)]
        following[steps.is_last[rows]] = 0
        self._step_back = np.linalg.solve(
            self._gram - traces[stops].T @ x[stops], traces.T @ following
        )
        self._going_on = steps.chances_to_go_on(self.weights)
        self._prior = fitting.standard_normal(size) * np.sqrt(np.diag(self._ridge)) * resamples

    def values(self) -> np.ndarray:
        """At each row, the policy's expected sum of rewards from there on."""
        steps, values = self._steps, np.zeros(len(self._features))
        coefficients = self._coefficients()
        for rows in np.array_split(np.arange(len(values)), 1 + len(values) // 4096):
            values[rows] = np.einsum(
                "ij,ij->i", self._features[rows], coefficients[steps.times[rows]]
            )
        return values * steps.is_step

    def first_value(self) -> float:
        return float(self._first_features() @ self._coefficients()[0])

    def share_outlasting(self) -> float:
        """Of the policy's episodes, those that go on beyond the horizon."""
        alive = np.eye(len(self._step_back))[0]
        with np.errstate(all="ignore"):
            for chance in self._going_on:
                alive = chance * (self._step_back @ alive)
            return float(self._first_features() @ alive)

    def is_unsupported(self) -> np.ndarray:
        """For each row: the log has less than one step like the policy's there, by leverage."""
        inverse = np.linalg.inv(self._logged.T @ self._logged + self._ridge).astype(np.float32)
        return np.einsum("ij,ij->i", self._features @ inverse, self._features) > 1

    def _first_features(self) -> np.ndarray:
        return self.weights @ self._features[self._steps.log.starts[:-1]] / self.weights.sum()

    def _coefficients(self) -> np.ndarray:
        rewards = self._steps.log.rewards
        paid = rewards[self._steps.is_step]
        mean, unit = paid.mean(), paid.std() or 1.0
        scaled = ((rewards[self._rows] - mean) / unit).astype(np.float32)
        immediate = unit * np.linalg.solve(
            self._gram, scaled @ self._traces + self._prior * (np.ptp(paid) > 0)
        )
        immediate[0] += mean
        coefficients = np.zeros((len(self._going_on) + 1, len(immediate)))
        with np.errstate(all="ignore"):  # A fit may diverge.
            for time, chance in reversed(list(enumerate(self._going_on))):
                coefficients[time] = immediate + chance * (self._step_back @ coefficients[time + 1])
        return coefficients

    def _eligibility(self, x: np.ndarray, decay: float) -> np.ndarray:
        """As in LSTD(lambda), and cut where the logger left the policy (Precup et al., 2000).

        Errors then count most along the policy's own paths, which lowers the bias of the fit.
        """
        rows, places = self._rows, np.arange(len(self._rows))
        begins = (np.diff(rows, prepend=-2) > 1) | (self._steps.times[rows] == 0)
        begins |= ~self._steps.is_matched[rows]
        run = places - np.maximum.accumulate(places * begins)
        traces = x * self.weights[self._steps.episodes[rows], None].astype(np.float32)
        order = np.argsort(run, kind="stable")
        for alike in np.split(order, np.bincount(run).cumsum()[:-1])[1:]:
            traces[alike] += np.float32(decay) * traces[alike - 1]
        return traces
