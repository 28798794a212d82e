"""Finds columns that give away what was not yet known when an action was chosen."""

import shlex

import numpy as np

from qfleet.data.rows import Rows
from qfleet.errors import InputError, notify

_ROWS_TO_JUDGE_BY = 20_000
_FEWEST_ROWS = 12  # Fewer may agree by chance.
_SAME_CORRELATION = 0.9999
_NAMES_OF_ENDS = ("done", "dones", "is_done", "terminal", "terminals", "is_terminal", "timeout")


class LeakCheck:
    """Refuses a column that surely leaks. One that may only be informative is named."""

    def __init__(self, rows: Rows, actions: np.ndarray) -> None:
        self._rows = rows
        starts = rows.starts[: 2 + np.searchsorted(rows.starts[1:], _ROWS_TO_JUDGE_BY)]
        self._end, lengths = starts[-1], np.diff(starts)
        self._actions, self._is_step = actions[: self._end], rows.is_step[: self._end]
        self._goes_on = np.delete(np.arange(self._end), starts[1:] - 1)
        rewards = rows.rewards[: self._end]
        so_far = rewards.cumsum() - np.repeat((rewards.cumsum() - rewards)[starts[:-1]], lengths)
        totals = np.repeat(so_far[starts[1:] - 1], lengths)
        self._outcomes = {"the reward": rewards, "the episode's return": totals}
        self._outcomes["the return from this step on"] = totals - so_far + rewards
        if np.ptp(rewards[self._is_step]):  # Or else it only counts steps.
            self._outcomes["the return up to and including this step"] = so_far
        if not np.ptp(totals):  # Then what is left follows from what has been paid.
            del self._outcomes["the return from this step on"]
        chances = rows.probabilities
        self._is_left_to_chance = chances is not None and chances[: self._end].mean() < 0.95

    def check(self, name: str, cells: np.ndarray, is_text: bool) -> None:
        """`cells` are numbers or the indices of labels, with NaN where they are empty."""
        cells = cells[: self._end]
        places = (~np.isnan(cells) & self._is_step).nonzero()[0]
        if len(places) < _FEWEST_ROWS or not np.ptp(x := cells[places]):
            return
        if name.lower() in _NAMES_OF_ENDS and len(np.unique(cells[self._goes_on])) <= 1:
            raise InputError(
                f"{self._rows.table.place(self._rows.order[places[x != x[0]]].min())}: the column "
                f"{name} shows that an episode ends, which is not known before the action. Say "
                f"what it is by --columns terminated={name}, truncated={name} or ignore={name}."
            )
        if _correspond(x, self._actions[places]):
            self._say(name, places, "the action", is_sure=self._is_left_to_chance)
            return
        for what, outcome in self._outcomes.items():
            y = outcome[places]
            if _correspond(x, y) if is_text else _is_in_line(x, y):
                is_copy = not is_text and np.allclose(x, y, 1e-3, 1e-3 * y.std())
                self._say(name, places[y != 0], what, is_copy and len(np.unique(y)) > 2)
                return

    def _say(self, name: str, places: np.ndarray, what: str, is_sure: bool) -> None:
        rows = self._rows
        text = (
            f"{rows.table.place(rows.order[places].min())}: the column {name} leaks {what}, here "
            "and in the other rows. A policy can only be shown what is known before it acts."
        )
        flag = f"--columns {shlex.quote(f'ignore={name}')}"
        if is_sure:
            raise InputError(
                f"{text} Leave it out by {flag}. If it is known by then, name "
                "it and the other columns to keep in observation_keys."
            )
        notify(f"{text} Unless it is, leave it out by {flag}.")


def _correspond(x: np.ndarray, y: np.ndarray) -> bool:
    """One to one, and not just because every row has its own value."""
    (xs, i), (ys, j) = (np.unique(each, return_inverse=True) for each in (x, y))
    return len(xs) == len(ys) == len(np.unique(i * len(ys) + j)) <= len(x) / 3


def _is_in_line(x: np.ndarray, y: np.ndarray) -> bool:
    return bool(np.ptp(y)) and abs(np.corrcoef(x, y)[0, 1]) > _SAME_CORRELATION
