"""A log's rows as the estimators see them: beside what the policy would have done."""

from typing import NamedTuple

import numpy as np

from qfleet.data.log import Log

_FEWEST_AT_A_LIMIT = 3  # So many episodes that all end at the greatest length did not by chance.
_BEYOND_THE_LONGEST = 4  # Times its length, if the log shows no time limit.
_MATTERS = 0.01  # Of the variance.
_CLEARLY = 8.0  # Standard deviations of what chance explains.


class Decisions(NamedTuple):
    """The policy's, at each row of a log."""

    inputs: np.ndarray  # Numbers of about unit size that describe the state.
    choices: np.ndarray  # The index of its action.
    taken: np.ndarray  # That of the logged action.


class Steps:
    """An episode either terminates, for a cause in its state, or stops, for one in its time.

    Logs often mark a time limit as termination, so which it is comes from the data.
    """

    def __init__(self, log: Log, decisions: Decisions) -> None:
        self.log, (self.inputs, self.choices, self.taken) = log, decisions
        self.times = log.times()
        self.episodes = np.repeat(np.arange(len(log)), np.diff(log.starts))
        self.is_step = self.times < log.steps[self.episodes]
        self.is_last = self.times == log.steps[self.episodes] - 1
        self.is_matched = (self.taken == self.choices) & self.is_step
        # The steps with an action that the policy takes somewhere.
        self.is_relevant = np.isin(self.taken, np.unique(self.choices)) & self.is_step
        longest = self.horizon = int(log.steps.max())
        self.stopped = ~log.terminated  # For each episode.
        if (is_longest := log.steps == longest).sum() >= _FEWEST_AT_A_LIMIT:
            self.stopped = self.stopped | is_longest
        clocks = _clocks(self.times, longest)
        is_open = self.is_step & ~(self.is_last & self.stopped[self.episodes])
        state = self._state_features()
        ends_by_time = _explains(clocks, state, self.is_last, is_open)
        if ends_by_time and not _explains(state, clocks, self.is_last, is_open):
            self.stopped, ends_by_time = np.ones(len(log), bool), False
        if depends_on_time := ends_by_time or _explains(clocks, state, log.rewards, self.is_step):
            self.inputs = np.hstack([self.inputs, clocks])
        self.has_time_limit = bool(self.stopped[is_longest].any())
        if not (self.has_time_limit or depends_on_time):
            self.horizon *= _BEYOND_THE_LONGEST
        self.stops = self.is_last & self.stopped[self.episodes]

    def chances_to_go_on(self, weights: np.ndarray) -> np.ndarray:
        """Of not stopping after each time (Kaplan and Meier, 1958). `weights` are by episode."""
        stopped, ended = (
            np.bincount(self.log.steps - 1, x, minlength=self.horizon)
            for x in (weights * self.stopped, weights)
        )
        going_on = np.append(ended[:0:-1].cumsum()[::-1], 0)
        return 1 - stopped / np.maximum(going_on + stopped, 1e-30)

    def _state_features(self) -> np.ndarray:
        actions = self.taken[:, None]
        x = np.hstack([self.inputs[:, :100], actions == np.unique(actions)[:20]], dtype=np.float32)
        weights = np.random.default_rng(0).standard_normal((x.shape[1], 48), np.float32)
        return np.hstack([x, abs(x @ weights[:, :24]), np.tanh(x @ weights[:, 24:])])


def _clocks(times: np.ndarray, longest: int) -> np.ndarray:
    """The time, and how near the start and the end are."""
    left = (longest - 1 - times).clip(min=0)
    near = [2 * np.exp(-x / span) for x in (times, left) for span in (0.1, 1 + longest / 10)]
    return np.stack([3 * times / longest, *near], axis=1).astype(np.float32)


def _explains(added: np.ndarray, given: np.ndarray, y: np.ndarray, rows: np.ndarray) -> bool:
    """Whether the `added` features clearly improve a linear fit of `y` on the `given` ones."""
    if not np.ptp(y := y[rows].astype(np.float64) if rows.any() else np.zeros(1)):
        return False
    x = np.hstack([np.ones((len(y), 1)), given[rows], added[rows]])
    y = (y - y.mean()) / y.std()
    gram, moments = x.T @ x + 1e-3 * np.eye(x.shape[1]), x.T @ y
    before, after = (
        len(y) - moments[:n] @ np.linalg.solve(gram[:n, :n], moments[:n])
        for n in (1 + given.shape[1], x.shape[1])
    )
    count, noise = added.shape[1], after / max(1, len(y) - x.shape[1])
    gain = before - after - count * noise
    return gain > max(_MATTERS * len(y), _CLEARLY * (2 * count) ** 0.5 * noise)
