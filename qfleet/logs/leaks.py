"""Refuses columns that look like outcomes of the action, until the user says what they are.

A policy that is shown an outcome learns to rely on it, and every estimate then flatters it.
"""

import re
import shlex
from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from qfleet.envs.cell_values import words_of
from qfleet.envs.columns import Column
from qfleet.errors import InputError
from qfleet.logs.log import Log
from qfleet.logs.rows import NAMES_OF_ENDS, Rows, shows_an_end

_MOST_ROWS, _MOST_CELLS = 100_000, 10**7  # To judge by.
_MOST_ACTIONS, _MOST_LEVELS, _MOST_FITTED_COLUMNS = 20, 4, 100
_FEWEST_ROWS = 12  # Fewer may agree by chance.
_SAME, _ALL_BUT_SAME, _CLOSE = 0.9999, 0.995, 0.97  # Correlations.
_UNLIKELY, _NO_CHANCE = 0.01, 1e-7  # Chances, beside other evidence and without any.
# A state follows from the step before it. These are shares of its variance that show so.
_FORESEEN, _HALF_FORESEEN, _PARTLY_FORESEEN = 0.8, 0.5, 0.3
_WORD_FOR_A_LAG = re.compile(r"\b(prev|previous|prior|last|lag|lagged|ago|yesterday)\d*\b")
_MARK_OF_A_NEXT_VALUE = re.compile(
    r"^(new|after|post) | (new|after|post|prime|t ?[+p]?1)$|['\u2032]$"
)


def refuse_outcomes(rows: Rows, log: Log) -> None:
    """`log` has been inferred from `rows`."""
    sample = _Sample(log)
    found = {}
    for index, column in enumerate(log.spec.columns):
        if column.name in rows.roles.known:
            continue
        if column.name.lower() in NAMES_OF_ENDS and sample.changes_only_at_ends(index):
            raise shows_an_end(rows.table.name, column.name)
        if reason := sample.why_outcome(index, column):
            found[column.name] = reason
        elif base := sample.holds_next_value_of(index, is_sorted=bool(rows.roles.step)):
            found[column.name] = f"seems to be the next {base} (if it is, rename it next_{base})"
    if found:
        names = ",".join(found)
        reasons = "; ".join(f"{name} {reason}" for name, reason in list(found.items())[:10])
        raise InputError(
            f"{rows.table.name} has what looks like an outcome of the action: {reasons}. A policy "
            "can only be shown what is known before it acts. Say of each which it is, by adding to "
            f"--columns {shlex.quote(f'ignore={names}')} for what came after the action, or "
            f"{shlex.quote(f'known={names}')} for what was known before it."
        )


class _Sample:
    """The steps of a log's first episodes."""

    def __init__(self, log: Log) -> None:
        most = min(_MOST_ROWS, max(1000, _MOST_CELLS // len(log.spec.columns)))
        log = log.first(most)
        times, is_step = log.times(), log.is_step()
        self._times, self._actions = times[is_step], log.actions[is_step]
        self._rewards = log.rewards[is_step]
        self._cells = log.observations[log.spec.fields[0].name][is_step].astype(np.float64)
        self._sums = {name: x[is_step] for name, x in _sums_of_rewards(log).items()}
        counts = np.bincount(self._actions)
        commonest = np.argsort(-counts, kind="stable")[:_MOST_ACTIONS]
        self._groups = [
            (self._actions == x).nonzero()[0] for x in commonest if counts[x] >= _FEWEST_ROWS
        ]
        self._is_paid = np.zeros(len(self._rewards), bool)
        for group in self._groups:  # An action's usual reward may be its cost, and not 0.
            self._is_paid[group] = self._rewards[group] != _mode(self._rewards[group])
        self._pays_amounts = len(np.unique(self._rewards[self._is_paid])) >= _FEWEST_ROWS
        chances = log.probabilities
        self._is_logger_blind = chances is not None and np.allclose(
            chances[is_step], 1 / log.spec.actions.count, rtol=0.02
        )
        numbers = [index for index, column in enumerate(log.spec.columns) if not column.labels]
        self._fitted = numbers[:_MOST_FITTED_COLUMNS]
        self._names = [column.name for column in log.spec.columns]
        self._later = self._times.nonzero()[0]  # The steps that have one before them.
        first_columns = self._cells[:, :_MOST_FITTED_COLUMNS]
        self._before = _standardized(first_columns[self._later - 1])
        # For each two columns, the correlation of the first with the second's next value.
        self._leads = self._before.T @ _standardized(first_columns[self._later])
        self._leads /= max(len(self._later), 1)
        self._parts_of_reward = self._find_parts_of_reward()

    def changes_only_at_ends(self, index: int) -> bool:
        cells, goes_on = self._cells[:, index], np.append(self._times[1:] > 0, False)
        return len(np.unique(cells[goes_on])) <= 1 < len(np.unique(cells))

    def why_outcome(self, index: int, column: Column) -> str | None:
        cells = self._cells[:, index]
        is_filled = ~np.isnan(cells)
        if is_filled.sum() < _FEWEST_ROWS:
            return None
        is_copy = _correspond if column.labels else _is_in_line
        for what, outcome in self._sums.items():
            if np.ptp(cells[is_filled]) and is_copy(cells[is_filled], outcome[is_filled]):
                return f"gives away {what}"
        if self._follows_from_action(cells):
            return "gives away the action"
        if not column.labels:
            x = _filled(cells)
            if self._is_reward_in_disguise(x, cells):
                return "moves with the reward"
            if index in self._parts_of_reward:
                return "is one of the columns that together give away the reward"
            if self._is_logger_blind and self._chance_if_independent(x) < _NO_CHANCE:
                return "differs by action, though the logger chose at random"
        for flag in _flags(cells, bool(column.labels)):
            if reason := self._why_flag_is_outcome(flag, cells):
                return reason
        return None

    def holds_next_value_of(self, index: int, is_sorted: bool) -> str | None:
        """The name of the other column. Where rows may not follow on, only names can show it."""
        name = self._names[index]
        if index < len(self._leads) and len(self._later) >= _FEWEST_ROWS:
            for other in (self._leads[index] > _SAME).nonzero()[0]:
                if not _is_lag(self._names[other], name) and not self._is_settled_before(index):
                    return self._names[other]
        base, is_marked = _MARK_OF_A_NEXT_VALUE.subn("", words_of(name))
        if is_sorted or not is_marked:
            return None
        return next((x for x in self._names if words_of(x) in (base, f"{base} t")), None)

    def _is_settled_before(self, index: int) -> bool:
        """By the whole of the step before, as an order on its way is, or the day of the week."""
        before = np.hstack([self._before, self._actions_and_times_before()])
        x = _filled(self._cells[:, index])[self._later]
        errors = x - before @ np.linalg.lstsq(before, x, rcond=None)[0]
        return errors.var() <= (1 - _SAME) * x.var()

    def _why_flag_is_outcome(self, flag: np.ndarray, cells: np.ndarray) -> str | None:
        never = self._combinations_never_seen(flag)
        if (
            never > 1
            and self._pays_amounts
            and self._share_foreseen(flag, cells) < _PARTLY_FORESEEN
        ):
            return "shows whether there was a reward"
        if never and self._is_unforeseen_effect(flag, cells):
            return "rules a reward in or out, and differs by action"
        if self._splits_rewards(flag) and self._is_unforeseen_effect(flag, cells):
            return "splits the rewards into high and low, and differs by action"
        if self._is_reward_in_disguise(flag, cells):
            return "moves with the reward"
        if self._is_logger_blind and self._chance_if_independent(flag) < _NO_CHANCE:
            return "differs by action, though the logger chose at random"
        return None

    def _follows_from_action(self, cells: np.ndarray) -> bool:
        """As an action's cost does."""
        cells = np.nan_to_num(cells, nan=np.inf)
        last_seen = np.zeros(self._actions.max() + 1)
        last_seen[self._actions] = cells
        if (last_seen[self._actions] != cells).any():
            return False
        is_common = len(cells) >= 3 * len(np.unique(self._actions))
        return is_common and int(np.sum(cells != _mode(cells))) >= _FEWEST_ROWS / 2

    def _telling_groups(self, x: np.ndarray) -> list[int]:
        """The actions that let it vary. Two rewards under a single action may be any state's."""
        found = [i for i, group in enumerate(self._groups) if x[group].min() != x[group].max()]
        if len(found) == 1 and len(np.unique(self._rewards[self._groups[found[0]]])) <= 2:
            return []
        return found

    def _is_reward_in_disguise(self, x: np.ndarray, cells: np.ndarray) -> bool:
        """An outcome need not differ by action on average, but then the tie must be closer."""
        groups = [self._groups[i] for i in self._telling_groups(x)]
        tie = _weakest([_correlation(x[group], self._rewards[group]) for group in groups])
        if tie <= _CLOSE or self._is_state(x, cells):
            return False
        return tie > _ALL_BUT_SAME or self._chance_if_independent(x) < _UNLIKELY

    def _find_parts_of_reward(self) -> list[int]:
        """The columns that make up the reward between them, if any may be an outcome.

        The one that differs by action may be honest: the logger chose by the stock, and what was
        sold came after.
        """
        partial = [self._partial_correlations(group) for group in self._groups]
        parts = {}
        for index in self._fitted:
            x = _filled(self._cells[:, index])
            if _weakest([partial[i].get(index, 0) for i in self._telling_groups(x)]) > _CLOSE:
                parts[index] = x
        if all(self._is_state(x, self._cells[:, index]) for index, x in parts.items()):
            return []
        differs = any(self._chance_if_independent(x) < _UNLIKELY for x in parts.values())
        return list(parts) if differs else []

    def _splits_rewards(self, flag: np.ndarray) -> bool:
        """At one threshold, and though they take many values."""
        low, high = sorted((self._rewards[flag], self._rewards[~flag]), key=np.max)
        has_many = min(len(np.unique(low)), len(np.unique(high))) >= _FEWEST_ROWS
        return has_many and low.max() <= high.min()

    def _partial_correlations(self, group: np.ndarray) -> dict[int, float]:
        """Of each numeric column with the reward, given the others."""
        if len(group) < _FEWEST_ROWS + 3 * len(self._fitted) or not np.ptp(self._rewards[group]):
            return {}
        x = _standardized(
            np.column_stack([self._cells[group][:, self._fitted], self._rewards[group]])
        )
        precision = np.linalg.inv(x.T @ x / len(x) + 1e-6 * np.eye(x.shape[1]))
        partial = -precision[-1] / np.sqrt(precision[-1, -1] * np.diag(precision))
        return dict(zip(self._fitted, partial[:-1].tolist(), strict=True))

    def _combinations_never_seen(self, flag: np.ndarray) -> int:
        """Of a flag and of being paid: how many of the four no action shows, but should."""
        seen, expected, signs = np.zeros(4), [], set()
        for group in (self._groups[i] for i in self._telling_groups(flag)):
            pairs = np.bincount(2 * flag[group] + self._is_paid[group], minlength=4).reshape(2, 2)
            seen += pairs.ravel()
            expected.append(np.outer(pairs.sum(axis=1), pairs.sum(axis=0)).ravel() / len(group))
            signs.add(np.sign(_correlation(flag[group], self._rewards[group])))
        if len(signs) != 1:  # A cue pays under one action and not under another.
            return 0
        is_due = (np.sum(expected, axis=0) >= _FEWEST_ROWS) & (np.min(expected, axis=0) > 0)
        return int((is_due & (seen == 0)).sum())

    def _is_unforeseen_effect(self, flag: np.ndarray, cells: np.ndarray) -> bool:
        differs = self._chance_if_independent(flag) < _UNLIKELY
        return differs and self._share_foreseen(flag, cells) < _PARTLY_FORESEEN

    def _is_state(self, x: np.ndarray, cells: np.ndarray) -> bool:
        """Whether it follows from the step before it.

        So does revenue, in part, where some customers always spend more. But then the mean of its
        episode foretells it better still.
        """
        episodes, x = (self._times == 0).cumsum() - 1, x.astype(float)
        means = np.bincount(episodes, x)[episodes] / np.bincount(episodes)[episodes]
        share_between_episodes = means.var() / x.var()
        least = np.clip(share_between_episodes, _HALF_FORESEEN, _FORESEEN)
        return self._share_foreseen(x, cells) >= least

    def _chance_if_independent(self, x: np.ndarray) -> float:
        """Of its differing so much by action: Pearson's test, on its quartiles."""
        bins = (
            x.astype(int) if x.dtype == bool else np.quantile(x, [0.25, 0.5, 0.75]).searchsorted(x)
        )
        counts = np.array([np.bincount(bins[group], minlength=4) for group in self._groups])
        if len(counts) < 2:
            return 1.0
        counts = counts[:, counts.sum(axis=0) >= 5 * len(counts)]
        if counts.shape[1] < 2:
            return 1.0
        counts = counts[counts.sum(axis=1) * counts.sum(axis=0).min() >= 5 * counts.sum()]
        if len(counts) < 2 or not counts.sum(axis=0).all():
            return 1.0
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
        return float(chdtrc(freedom, ((counts - expected) ** 2 / expected).sum()))

    def _share_foreseen(self, x: np.ndarray, cells: np.ndarray) -> float:
        """Of the variance of `x` or of its column, by a linear fit on the step before."""
        later = self._later
        if len(later) < _FEWEST_ROWS:
            return 0.0
        both = np.stack([x, _filled(cells)], axis=1)
        before = np.hstack([both[later - 1], self._actions_and_times_before()])
        errors = both[later] - before @ np.linalg.lstsq(before, both[later], rcond=None)[0]
        return float(1 - (errors.var(axis=0) / both.var(axis=0).clip(min=1e-300)).min())

    def _actions_and_times_before(self) -> np.ndarray:
        """One-hot, for each step that has one before it."""
        codes = self._actions[self._later - 1], self._times[self._later - 1]
        return np.hstack([np.eye(_MOST_ACTIONS)[x.clip(max=_MOST_ACTIONS - 1)] for x in codes])


def _is_lag(name: str, of: str) -> bool:
    """As prev_price is of price, and price_2 of price_1."""
    stem, other_stem = (words_of(x).rstrip("0123456789 ") for x in (name, of))
    is_numbered_alike = stem == other_stem and name[-1].isdigit()
    return is_numbered_alike or bool(_WORD_FOR_A_LAG.search(words_of(name)))


def _weakest(correlations: list[float]) -> float:
    """The size of the smallest, or 0 unless all have one sign."""
    return max(min(correlations, default=0), -max(correlations, default=0), 0)


def _standardized(columns: np.ndarray) -> np.ndarray:
    if not len(columns):
        return columns
    return np.stack([(x - x.mean()) / (x.std() or 1) for x in map(_filled, columns.T)], axis=1)


def _sums_of_rewards(log: Log) -> dict[str, np.ndarray]:
    rewards, lengths = log.rewards, np.diff(log.starts)
    so_far = rewards.cumsum() - np.repeat((rewards.cumsum() - rewards)[log.starts[:-1]], lengths)
    totals = np.repeat(log.returns, lengths)
    sums = {"the reward": rewards, "the episode's return": totals}
    if np.ptp(totals):  # Or else what is left follows from what has been paid.
        sums["the return from this step on"] = totals - so_far + rewards
    if np.ptp(rewards[log.is_step()]):  # Or else it only counts steps.
        sums["the return up to and including this step"] = so_far
    return sums


def _flags(cells: np.ndarray, is_text: bool) -> Iterator[np.ndarray]:
    """Whether a cell holds a common value: a label, an amount of 0, or nothing."""
    if 0 < (is_empty := np.isnan(cells)).sum() < len(cells):
        yield is_empty
    values, counts = np.unique(cells[~is_empty], return_counts=True)
    for index in np.argsort(-counts, kind="stable")[: _MOST_LEVELS if is_text else 1]:
        if _FEWEST_ROWS <= counts[index] < len(cells):
            yield cells == values[index]


def _filled(cells: np.ndarray) -> np.ndarray:
    is_empty = np.isnan(cells)
    return np.where(is_empty, 0 if is_empty.all() else cells[~is_empty].mean(), cells)


def _mode(x: np.ndarray) -> float:
    values, counts = np.unique(x, return_counts=True)
    return values[counts.argmax()]


def _correspond(x: np.ndarray, y: np.ndarray) -> bool:
    """One to one, and not just because every row has its own value."""
    (xs, i), (ys, j) = (np.unique(each, return_inverse=True) for each in (x, y))
    return len(xs) == len(ys) == len(np.unique(i * len(ys) + j)) <= len(x) / 3


def _is_in_line(x: np.ndarray, y: np.ndarray) -> bool:
    return abs(_correlation(x, y)) > _SAME


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    """`x` must vary."""
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(y) else 0.0
