"""Refuses a log whose ends or rewards can be read in two ways, until the user says which.

`columns` is the setting, in which the user answers.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qfleet.errors import InputError, spell_setting
from qfleet.logs.estimators import regression
from qfleet.logs.estimators.decisions import inputs_of
from qfleet.logs.log import Log
from qfleet.logs.table_layout import add_to_columns, spell_entry

_ROWS_TO_JUDGE_BY = 10_000
_FEWEST_ROWS = 100
_MUCH_LOST = 0.2  # Of the steps.
_LARGER = 1.5  # A ratio of rewards.
_SURELY = 3.0  # Standard errors.
_UNLIKELY = 0.01  # A chance.
_ACTION_MATTERS = 0.02  # Of the reward's variance.


def require_usable_ends(log: Log, columns: Mapping[str, Any]) -> None:
    """Refuses cut-off episodes whose last steps are many, or hold something special.

    Training cannot use such a step, since where it led is unknown.
    """
    is_lost = log.transitions < log.steps
    lost, steps = int(is_lost.sum()), int(log.steps.sum())
    if lost == steps or (2 * lost >= steps and "ends" not in columns):
        raise InputError(
            f"Only {steps - lost:,} of the log's {steps:,} steps show where they led, since the "
            "others each end an episode that counts as cut off. If each row is a decision of its "
            f"own, add {spell_setting('one_decision', True)}. If nothing follows an episode's "
            f"last row, {add_to_columns(ends='terminated')}. To train on those few steps, add "
            f"{spell_entry('ends', 'truncated')}."
        )
    if "ends" in columns or not lost:
        return
    if _last_rewards_stand_out(log, is_lost) or _has_rare_prizes(log, is_lost):
        cause = "The rewards in the episodes' last rows are unlike the others"
    elif not log.terminated.any() and _ends_follow_from_states(log, lost / steps):
        cause = "The episodes end in states unlike the others"
        if lost / steps > _MUCH_LOST:
            cause = f"The episodes are so short that their last steps are {lost / steps:.0%} of all"
    else:
        return
    raise InputError(
        f"{cause}, and no column terminated says that they end there. As cut-off episodes, they "
        "would lose their last steps. If nothing follows an episode's last row, "
        f"{add_to_columns(ends='terminated')}. If they were all cut off, add "
        f"{spell_entry('ends', 'truncated')}."
    )


def require_rewards_beside_actions(log: Log, columns: Mapping[str, Any]) -> None:
    """Refuses rewards that go with a neighbouring row's action more than with their own.

    Some loggers write a reward in the row of the step in which it arrives.
    """
    if "reward_offset" in columns or not log.spec.columns or not log.is_whole.any():
        return
    log = log.first(_ROWS_TO_JUDGE_BY)
    is_step = log.is_step()
    is_linked = is_step[:-1] & is_step[1:]
    if log.steps.max() > 1:  # Single decisions have neighbours only in the file.
        is_linked &= log.times()[1:] > 0
    earlier = is_linked.nonzero()[0]
    if len(earlier) < _FEWEST_ROWS:
        return
    inputs = inputs_of(log)
    state, action = regression.features(inputs), regression.action_features(inputs, log.actions)

    def fit(rows: np.ndarray, rewards: np.ndarray) -> tuple[float, float]:
        """The share of the variance that is left, and the share that the action explains."""
        without, left = regression.unexplained(state[rows], action[rows], rewards)
        return left, without - left

    # Ranks, since a fit would chase a few vast rewards.
    in_order = np.sort(log.rewards)
    ranks = in_order.searchsorted(log.rewards) + in_order.searchsorted(log.rewards, "right")
    noise = regression.noticeable_share(action.shape[1], len(earlier))
    for offset, paid, where in ((1, earlier + 1, "before"), (-1, earlier, "after")):
        own_left, by_own_action = fit(paid, ranks[paid])
        other_left, by_other_action = fit(paid - offset, ranks[paid])
        other_matters = by_other_action > max(_ACTION_MATTERS, noise, by_own_action / 2)
        other_fits_better = other_left < own_left - by_other_action / 2
        if other_matters and other_fits_better:
            raise InputError(
                f"The rewards go with the action in the row {where}, more than with their own "
                f"row's. If each is what that action earned, "
                f"{add_to_columns(reward_offset=offset)}. If they stand where they should, add "
                f"{spell_entry('reward_offset', 0)}."
            )


def _last_rewards_stand_out(log: Log, is_lost: np.ndarray) -> bool:
    """Whether the last rewards are unusually large.

    They must exceed those of the step before too, since rewards may simply grow with time.
    """
    last = log.starts[1:][is_lost & (log.steps > 1)] - 1
    if not len(last):
        return False
    is_other = log.is_step()
    is_other[log.starts[1:][is_lost] - 1] = False
    sizes = abs(log.rewards - np.median(log.rewards[is_other]))
    usual = max(sizes[is_other].mean(), sizes[last - 1].mean())
    if not usual:
        return bool(sizes[last].any())
    gains = sizes[last] - sizes[last - 1]
    return sizes[last].mean() > _LARGER * usual and gains.sum() > _SURELY * np.linalg.norm(gains)


def _has_rare_prizes(log: Log, is_lost: np.ndarray) -> bool:
    """Whether more last rewards than chance allows lie far outside the range of all the others."""
    last = log.starts[1:][is_lost] - 1
    others = log.rewards[np.setdiff1d(log.is_step().nonzero()[0], last, assume_unique=True)]
    rewards, span = log.rewards[last], np.ptp(others)
    prizes = np.count_nonzero((rewards > others.max() + span) | (rewards < others.min() - span))
    return bool((len(last) / log.steps.sum()) ** prizes < _UNLIKELY)


def _ends_follow_from_states(log: Log, lost_share: float) -> bool:
    """Whether the observation shows where an episode ends.

    A limit of time may explain the ends of long episodes. Short ones would lose a whole stage, so
    for them time is no excuse.
    """
    log = log.first(_ROWS_TO_JUDGE_BY)
    times, is_step = log.times(), log.is_step()
    is_last = np.zeros(len(times), bool)
    is_last[log.starts[1:][log.transitions < log.steps] - 1] = True
    clocks = regression.clocks(times, int(log.steps.max()))
    no_clocks = clocks[:, :0]
    given = clocks if lost_share <= _MUCH_LOST else no_clocks
    state = regression.features(inputs_of(log), log.actions)
    return is_step.sum() >= _FEWEST_ROWS and regression.explains(state, given, is_last, is_step)
