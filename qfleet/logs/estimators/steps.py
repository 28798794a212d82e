"""A log's rows as the estimators see them: beside what the policy would have done."""

from typing import NamedTuple

import numpy as np

from qfleet.logs.estimators import regression
from qfleet.logs.estimators.regression import explains
from qfleet.logs.log import Log

_FEWEST_AT_A_LIMIT = 3  # So many episodes that all end at the greatest length did not by chance.
_BEYOND_THE_LONGEST = 4  # Times its length, if the log shows no time limit.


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
        self.is_step = log.is_step()
        self.is_last = self.times == log.steps[self.episodes] - 1
        self.is_matched = (self.taken == self.choices) & self.is_step
        # The steps with an action that the policy takes somewhere.
        self.is_relevant = np.isin(self.taken, np.unique(self.choices)) & self.is_step
        longest = self.horizon = int(log.steps.max())
        self.stopped = ~log.terminated  # For each episode.
        if (is_longest := log.steps == longest).sum() >= _FEWEST_AT_A_LIMIT:
            self.stopped = self.stopped | is_longest
        clocks = regression.clocks(self.times, longest)
        is_open = self.is_step & ~(self.is_last & self.stopped[self.episodes])
        state = regression.features(self.inputs, self.taken)
        ends_by_time = explains(clocks, state, self.is_last, is_open)
        if ends_by_time and not explains(state, clocks, self.is_last, is_open):
            self.stopped, ends_by_time = np.ones(len(log), bool), False
        if depends_on_time := ends_by_time or explains(clocks, state, log.rewards, self.is_step):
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
