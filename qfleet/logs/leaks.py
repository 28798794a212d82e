"""Refuses columns that look like outcomes of the action, until the user says what they are.

A policy that is shown an outcome learns to rely on it, and every estimate then flatters it.

No single test tells an outcome from an honest predictor, so `_why_outcome` weighs three kinds of
evidence: how closely a column goes with the reward, whether it differs by action, and whether it
follows from the step before, as a state does.
"""

import re
from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from qfleet.errors import InputError
from qfleet.logs.cell_values import words_of
from qfleet.logs.episode_rows import NAMES_OF_ENDS, EpisodeRows, shows_an_end
from qfleet.logs.log import Log
from qfleet.logs.table_layout import add_to_columns, spell_entry

# How much of a log is looked at.
_MOST_ROWS = 100_000
_MOST_CELLS = 10**7
_MOST_ACTIONS = 20
_MOST_LABELS = 4  # Of a column of text.
_MOST_FITTED_COLUMNS = 100
_FEWEST_ROWS = 12  # Fewer may agree by chance.

# Correlations.
_SAME = 0.9999
_ALL_BUT_SAME = 0.995
_CLOSE = 0.97

# P-values.
_UNLIKELY = 0.01  # Enough beside other evidence.
_NO_CHANCE = 1e-7  # Enough alone.

# Shares of a column's variance that the step before explains.
_FORESEEN = 0.8
_HALF_FORESEEN = 0.5
_PARTLY_FORESEEN = 0.3

_WORD_FOR_A_LAG = re.compile(r"\b(prev|previous|prior|last|lag|lagged|ago|yesterday)\d*\b")
_MARK_OF_A_NEXT_VALUE = re.compile(
    r"^(new|after|post) | (new|after|post|prime|t ?[+p]?1)$|['\u2032]$"
)
_MOVES_WITH_REWARD = "moves with the reward"
_DIFFERS_UNDER_CHANCE = "differs by action, though the logger chose at random"


def refuse_outcomes(rows: EpisodeRows, log: Log) -> None:
    """Refuses a log, which was inferred from `rows`, if any column looks like an outcome."""
    sample = _StepSample(log)
    parts_of_reward = _parts_of_reward(sample)
    leads = _leads(sample)
    found = {}
    for index, column in enumerate(sample.columns):
        if column.name in rows.roles.known:
            continue
        if column.name.lower() in NAMES_OF_ENDS and _changes_only_at_ends(sample, index):
            raise shows_an_end(rows.table.name, column.name)
        if reason := _why_outcome(sample, index, parts_of_reward):
            found[column.name] = reason
        elif base := _base_of_next_value(sample, index, leads, is_sorted=bool(rows.roles.step)):
            found[column.name] = f"seems to be the next {base} (if it is, rename it next_{base})"
    if found:
        names = ",".join(found)
        reasons = "; ".join(f"{name} {reason}" for name, reason in list(found.items())[:10])
        raise InputError(
            f"{rows.table.name} has what looks like an outcome of the action: {reasons}. A policy "
            "can only be shown what is known before it acts. Say of each which it is: "
            f"{add_to_columns(ignore=names)} for what came after the action, or "
            f"{spell_entry('known', names)} for what was known before it."
        )


class _StepSample:
    """The steps of a log's first episodes, and the measures by which a column is judged.

    In its methods, `cells` is a column, with NaN where it is empty. `x` is something that was
    made of the column: its numbers with the gaps filled, or a flag for one of its values.
    """

    def __init__(self, log: Log) -> None:
        self.columns = log.spec.columns
        log = log.first(min(_MOST_ROWS, max(1000, _MOST_CELLS // len(self.columns))))
        is_step = log.is_step()
        self.times = log.times()[is_step]
        self.actions = log.actions[is_step]
        self.rewards = log.rewards[is_step]
        self.cells = log.observations[log.spec.fields[0].name][is_step].astype(np.float64)
        self.sums_of_rewards = {name: x[is_step] for name, x in _sums_of_rewards(log).items()}
        self.later = np.flatnonzero(self.times)  # The steps that have one before them.
        self.cells_before = _standardized(self.cells[self.later - 1, :_MOST_FITTED_COLUMNS])

        # The steps of each common action.
        counts = np.bincount(self.actions)
        commonest = np.argsort(-counts, kind="stable")[:_MOST_ACTIONS]
        self.groups = [
            np.flatnonzero(self.actions == action)
            for action in commonest
            if counts[action] >= _FEWEST_ROWS
        ]

        # A step is paid if its reward is not its action's usual one, which may be a cost.
        self.is_paid = np.zeros(len(self.rewards), bool)
        for group in self.groups:
            self.is_paid[group] = self.rewards[group] != _mode(self.rewards[group])
        self.pays_many_amounts = len(np.unique(self.rewards[self.is_paid])) >= _FEWEST_ROWS

        self.is_logger_random = False
        if log.probabilities is not None:
            uniform = 1 / log.spec.actions.count
            self.is_logger_random = np.allclose(log.probabilities[is_step], uniform, rtol=0.02)

    def telling_groups(self, x: np.ndarray) -> list[int]:
        """The groups in which `x` varies, by their indices.

        None counts if there is only one and it has two rewards, since any state may settle those.
        """
        found = [i for i, group in enumerate(self.groups) if x[group].min() != x[group].max()]
        if len(found) == 1 and len(np.unique(self.rewards[self.groups[found[0]]])) <= 2:
            return []
        return found

    def differs_by_action(self, x: np.ndarray, p_value: float) -> bool:
        """Whether Pearson's chi-squared test, on a flag or on quartiles, says that it does."""
        if len(self.groups) < 2:
            return False
        if x.dtype == bool:
            bins = x.astype(int)
        else:
            bins = np.quantile(x, [0.25, 0.5, 0.75]).searchsorted(x)
        counts = np.array([np.bincount(bins[group], minlength=4) for group in self.groups])
        # The test needs about five steps in each cell, so thin bins and rare actions go.
        counts = counts[:, counts.sum(axis=0) >= 5 * len(counts)]
        if counts.shape[1] < 2:
            return False
        counts = counts[counts.sum(axis=1) * counts.sum(axis=0).min() >= 5 * counts.sum()]
        if len(counts) < 2 or not counts.sum(axis=0).all():
            return False
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
        statistic = ((counts - expected) ** 2 / expected).sum()
        return bool(chdtrc(freedom, statistic) < p_value)

    def share_foreseen(self, x: np.ndarray, cells: np.ndarray) -> float:
        """The share of the variance that a linear fit on the step before explains.

        It is that of `x` or that of its column, whichever is larger.
        """
        later = self.later
        if len(later) < _FEWEST_ROWS:
            return 0.0
        both = np.stack([x, _filled(cells)], axis=1)
        before = np.hstack([both[later - 1], self.actions_and_times_before()])
        errors = _residuals(before, both[later])
        shares_left = errors.var(axis=0) / both.var(axis=0).clip(min=1e-300)
        return float(1 - shares_left.min())

    def is_state(self, x: np.ndarray, cells: np.ndarray) -> bool:
        """Whether `x` follows from the step before it.

        So does revenue, in part, where some customers always spend more. But then the mean of its
        episode foretells it better still.
        """
        episodes = (self.times == 0).cumsum() - 1
        x = x.astype(float)
        means = np.bincount(episodes, x)[episodes] / np.bincount(episodes)[episodes]
        share_between_episodes = means.var() / x.var()
        least = np.clip(share_between_episodes, _HALF_FORESEEN, _FORESEEN)
        return self.share_foreseen(x, cells) >= least

    def actions_and_times_before(self) -> np.ndarray:
        """The one-hot action and time of the step before, for each step that has one."""
        one_hot, last = np.eye(_MOST_ACTIONS), _MOST_ACTIONS - 1
        actions = self.actions[self.later - 1].clip(max=last)
        times = self.times[self.later - 1].clip(max=last)
        return np.hstack([one_hot[actions], one_hot[times]])


def _why_outcome(sample: _StepSample, index: int, parts_of_reward: list[int]) -> str | None:
    """Why a column looks like an outcome, as the end of a sentence, or None if it does not."""
    cells = sample.cells[:, index]
    is_text = bool(sample.columns[index].labels)
    is_filled = ~np.isnan(cells)
    if is_filled.sum() < _FEWEST_ROWS:
        return None
    is_copy = _are_one_to_one if is_text else _are_in_line
    if np.ptp(cells[is_filled]):
        for what, outcome in sample.sums_of_rewards.items():
            if is_copy(cells[is_filled], outcome[is_filled]):
                return f"gives away {what}"
    if _follows_from_action(sample, cells):
        return "gives away the action"
    if not is_text:
        numbers = _filled(cells)
        if _moves_with_reward(sample, numbers, cells):
            return _MOVES_WITH_REWARD
        if index in parts_of_reward:
            return "is one of the columns that together give away the reward"
        if sample.is_logger_random and sample.differs_by_action(numbers, _NO_CHANCE):
            return _DIFFERS_UNDER_CHANCE
    for flag in _flags_of_common_values(cells, is_text):
        if reason := _why_flag_is_outcome(sample, flag, cells):
            return reason
    return None


def _why_flag_is_outcome(sample: _StepSample, flag: np.ndarray, cells: np.ndarray) -> str | None:
    """The same for one common value of a column, such as a label or an amount of 0."""

    def is_unforeseen() -> bool:
        return sample.share_foreseen(flag, cells) < _PARTLY_FORESEEN

    def is_effect_of_action() -> bool:
        return sample.differs_by_action(flag, _UNLIKELY) and is_unforeseen()

    never_seen = _combinations_never_seen(sample, flag)
    if never_seen > 1 and sample.pays_many_amounts and is_unforeseen():
        return "shows whether there was a reward"
    if never_seen and is_effect_of_action():
        return "rules a reward in or out, and differs by action"
    if _splits_rewards(sample, flag) and is_effect_of_action():
        return "splits the rewards into high and low, and differs by action"
    if _moves_with_reward(sample, flag, cells):
        return _MOVES_WITH_REWARD
    if sample.is_logger_random and sample.differs_by_action(flag, _NO_CHANCE):
        return _DIFFERS_UNDER_CHANCE
    return None


def _changes_only_at_ends(sample: _StepSample, index: int) -> bool:
    cells = sample.cells[:, index]
    goes_on = np.append(sample.times[1:] > 0, False)
    return len(np.unique(cells[goes_on])) <= 1 and len(np.unique(cells)) > 1


def _follows_from_action(sample: _StepSample, cells: np.ndarray) -> bool:
    """Whether each action always comes with the same cell, as it does with its cost."""
    cells = np.nan_to_num(cells, nan=np.inf)  # So that empty cells are equal.
    last_seen = np.zeros(sample.actions.max() + 1)
    last_seen[sample.actions] = cells
    if (last_seen[sample.actions] != cells).any():
        return False
    actions_repeat = len(cells) >= 3 * len(np.unique(sample.actions))
    varies = np.count_nonzero(cells != _mode(cells)) >= _FEWEST_ROWS / 2
    return actions_repeat and bool(varies)


def _moves_with_reward(sample: _StepSample, x: np.ndarray, cells: np.ndarray) -> bool:
    """Whether `x` is no state, and goes closely with the reward under every action.

    An outcome need not differ by action on average, but then the tie must be closer.
    """
    groups = [sample.groups[i] for i in sample.telling_groups(x)]
    tie = _weakest([_correlation(x[group], sample.rewards[group]) for group in groups])
    if tie <= _CLOSE or sample.is_state(x, cells):
        return False
    return tie > _ALL_BUT_SAME or sample.differs_by_action(x, _UNLIKELY)


def _splits_rewards(sample: _StepSample, flag: np.ndarray) -> bool:
    """Whether a flag divides the rewards at one threshold, though they take many values."""
    low, high = sorted((sample.rewards[flag], sample.rewards[~flag]), key=np.max)
    has_many = min(len(np.unique(low)), len(np.unique(high))) >= _FEWEST_ROWS
    return has_many and low.max() <= high.min()


def _combinations_never_seen(sample: _StepSample, flag: np.ndarray) -> int:
    """How many of the four combinations of a flag and of being paid are due, and never occur."""
    seen = np.zeros(4)
    expected = []
    signs = set()
    for index in sample.telling_groups(flag):
        group = sample.groups[index]
        combinations = 2 * flag[group] + sample.is_paid[group]
        counts = np.bincount(combinations, minlength=4).reshape(2, 2)
        seen += counts.ravel()
        expected.append(np.outer(counts.sum(axis=1), counts.sum(axis=0)).ravel() / len(group))
        signs.add(np.sign(_correlation(flag[group], sample.rewards[group])))
    if len(signs) != 1:  # A cue pays under one action and not under another.
        return 0
    is_due = (np.sum(expected, axis=0) >= _FEWEST_ROWS) & (np.min(expected, axis=0) > 0)
    return int((is_due & (seen == 0)).sum())


def _parts_of_reward(sample: _StepSample) -> list[int]:
    """The columns that make up the reward between them, if any of them may be an outcome.

    All are named, since the one that differs by action may be honest: the logger chose by the
    stock, and what was sold came after.
    """
    numeric = [index for index, column in enumerate(sample.columns) if not column.labels]
    numeric = numeric[:_MOST_FITTED_COLUMNS]
    by_group = [_partial_correlations(sample, group, numeric) for group in sample.groups]
    parts = {}
    for index in numeric:
        x = _filled(sample.cells[:, index])
        ties = [by_group[i].get(index, 0) for i in sample.telling_groups(x)]
        if _weakest(ties) > _CLOSE:
            parts[index] = x
    if all(sample.is_state(x, sample.cells[:, index]) for index, x in parts.items()):
        return []
    if not any(sample.differs_by_action(x, _UNLIKELY) for x in parts.values()):
        return []
    return list(parts)


def _partial_correlations(
    sample: _StepSample, group: np.ndarray, columns: list[int]
) -> dict[int, float]:
    """Each column's correlation with the reward, given the other columns, in a group of steps."""
    rewards = sample.rewards[group]
    if len(group) < _FEWEST_ROWS + 3 * len(columns) or not np.ptp(rewards):
        return {}
    x = _standardized(np.column_stack([sample.cells[group][:, columns], rewards]))
    precision = np.linalg.inv(x.T @ x / len(x) + 1e-6 * np.eye(x.shape[1]))
    partial = -precision[-1] / np.sqrt(precision[-1, -1] * np.diag(precision))
    return dict(zip(columns, partial[:-1].tolist(), strict=True))


def _leads(sample: _StepSample) -> np.ndarray:
    """For each two columns, the correlation of the first with the second's next value."""
    cells_after = _standardized(sample.cells[sample.later, :_MOST_FITTED_COLUMNS])
    return sample.cells_before.T @ cells_after / max(len(sample.later), 1)


def _base_of_next_value(
    sample: _StepSample, index: int, leads: np.ndarray, is_sorted: bool
) -> str | None:
    """The name of the column whose next value this one seems to hold, if any.

    Where no step has sorted the rows, they may not follow on, so a name such as new_x is enough.
    """
    name = sample.columns[index].name
    if index < len(leads) and len(sample.later) >= _FEWEST_ROWS:
        for other in np.flatnonzero(leads[index] > _SAME):
            other_name = sample.columns[other].name
            if not _is_lag(other_name, of=name) and not _is_settled_before(sample, index):
                return other_name
    base, is_marked = _MARK_OF_A_NEXT_VALUE.subn("", words_of(name))
    if is_marked and not is_sorted:
        for column in sample.columns:
            if words_of(column.name) in (base, f"{base} t"):
                return column.name
    return None


def _is_settled_before(sample: _StepSample, index: int) -> bool:
    """Whether the step before fixes a column, as it does an order on its way, or the weekday."""
    before = np.hstack([sample.cells_before, sample.actions_and_times_before()])
    x = _filled(sample.cells[:, index])[sample.later]
    return _residuals(before, x).var() <= (1 - _SAME) * x.var()


def _is_lag(name: str, of: str) -> bool:
    """Whether a name is that of another's lag, as prev_price is of price, or price_2 of price_1."""
    if _WORD_FOR_A_LAG.search(words_of(name)):
        return True
    digits = "0123456789 "
    return name[-1].isdigit() and words_of(name).rstrip(digits) == words_of(of).rstrip(digits)


def _sums_of_rewards(log: Log) -> dict[str, np.ndarray]:
    """At each row, the sums of rewards that no column may hold, by their names in a message."""
    rewards, lengths = log.rewards, np.diff(log.starts)
    running = rewards.cumsum()
    before_episode = (running - rewards)[log.starts[:-1]]
    so_far = running - np.repeat(before_episode, lengths)
    totals = np.repeat(log.returns, lengths)
    sums = {"the reward": rewards, "the episode's return": totals}
    if np.ptp(totals):  # Or else what is left follows from what has been paid.
        sums["the return from this step on"] = totals - so_far + rewards
    if np.ptp(rewards[log.is_step()]):  # Or else it only counts steps.
        sums["the return up to and including this step"] = so_far
    return sums


def _flags_of_common_values(cells: np.ndarray, is_text: bool) -> Iterator[np.ndarray]:
    """Flags for the cells that hold a common value: nothing, a label, or an amount such as 0."""
    is_empty = np.isnan(cells)
    if is_empty.any() and not is_empty.all():
        yield is_empty
    values, counts = np.unique(cells[~is_empty], return_counts=True)
    most = _MOST_LABELS if is_text else 1
    for index in np.argsort(-counts, kind="stable")[:most]:
        if _FEWEST_ROWS <= counts[index] < len(cells):
            yield cells == values[index]


def _filled(cells: np.ndarray) -> np.ndarray:
    """The cells, with their mean in place of the empty ones."""
    is_empty = np.isnan(cells)
    return np.where(is_empty, 0 if is_empty.all() else cells[~is_empty].mean(), cells)


def _standardized(columns: np.ndarray) -> np.ndarray:
    if not len(columns):
        return columns
    return np.stack([(x - x.mean()) / (x.std() or 1) for x in map(_filled, columns.T)], axis=1)


def _residuals(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """What a least-squares fit leaves unexplained."""
    return targets - inputs @ np.linalg.lstsq(inputs, targets, rcond=None)[0]


def _mode(x: np.ndarray) -> float:
    values, counts = np.unique(x, return_counts=True)
    return values[counts.argmax()]


def _weakest(correlations: list[float]) -> float:
    """The size of the smallest correlation, or 0 unless all have one sign."""
    if not correlations:
        return 0
    return max(min(correlations), -max(correlations), 0)


def _are_one_to_one(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether each value of one goes with one of the other, and not only by being unique."""
    x_values, x_codes = np.unique(x, return_inverse=True)
    y_values, y_codes = np.unique(y, return_inverse=True)
    pairs = len(np.unique(x_codes * len(y_values) + y_codes))
    return pairs == len(x_values) and pairs == len(y_values) and pairs <= len(x) / 3


def _are_in_line(x: np.ndarray, y: np.ndarray) -> bool:
    return abs(_correlation(x, y)) > _SAME


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Pearson's correlation, or 0 if `y` is constant. `x` must vary."""
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(y) else 0.0
