"""Tells the values that single out a few episodes from categories and amounts.

Such a value says nothing of any other episode. It is also apt to be personal, and a policy's file
holds the labels that it knows.
"""

import re

import numpy as np

from qfleet.logs.cell_values import words_of
from qfleet.logs.episode_rows import EpisodeRows

_FEW_VALUES = 20
_MANY_VALUES = 50
_FEW_EPISODES = 4
_FEW_EPISODES_AMONG_MANY = 9  # Where there are many values, and each episode has one.
_LONGEST_SCALE = 101  # Consecutive values, as of an age or a percentage.
_CELLS_TO_JUDGE_BY = 10_000
_OWNERS = "account|acct|customer|client|user|member|patient|subject|employee|phone|mobile"
_NAME_OF_IDENTIFIER = re.compile(
    r"(.* )?(id|uid|uuid|key|code|no|nr|number|ref|serial|ssn|iban|zip|postcode|#)|id .*"
    rf"|{_OWNERS}|(.* )?({_OWNERS}) ?(id|no|nr|num|number)"
    r"|(?!.* (per|of|as|to|from|in|on|by|for|with) ).* (account|acct|phone)"
)


def rare_values(rows: EpisodeRows, codes: np.ndarray, count: int) -> np.ndarray:
    """Whether each of `count` values is in only a few episodes. A code of -1 is an empty cell.

    A value that is in more than a tenth of the episodes is never rare, however small the log. A
    small log has few episodes for each of a category's few values too, so there the bar is lower.
    """
    episodes = len(rows.starts) - 1
    is_first = np.append(True, codes[1:] != codes[:-1])
    is_first[rows.starts[:-1]] = True
    firsts = np.flatnonzero(is_first & (codes >= 0))
    episode_of = np.searchsorted(rows.starts, firsts, "right") - 1
    pairs = episode_of * count + codes[firsts]  # One number for an episode and a value.
    pairs.sort()
    distinct = pairs[np.diff(pairs, prepend=-1) != 0]
    is_one_of_many = count > _MANY_VALUES and len(distinct) <= episodes
    few = min(_FEW_EPISODES_AMONG_MANY if is_one_of_many else _FEW_EPISODES, episodes / 10)
    if count <= _FEW_VALUES:
        few = min(few, max(1, episodes / 50))
    return np.bincount(distinct % max(count, 1), minlength=count) <= few


def are_identifiers(rows: EpisodeRows, name: str, cells: np.ndarray) -> bool:
    """Whether whole numbers are names, as account numbers are, and not amounts.

    An income singles out an episode as surely as an account number does. So there must also be a
    sign that they are no amounts, in the column's name or in their form.
    """
    known = cells[~np.isnan(cells)]
    sample = np.unique(known[:: 1 + len(known) // _CELLS_TO_JUDGE_BY])
    if sample[0] >= 2**53 and np.ptp(sample) < 1e-12 * sample[0]:
        return True  # They differ only in digits that a float cannot hold.
    episodes_per_value = min(len(rows.starts) - 1, _CELLS_TO_JUDGE_BY) / len(sample)
    if sample[0] < 0 or episodes_per_value > 10 * _FEW_EPISODES_AMONG_MANY:
        return False
    is_named_so = bool(_NAME_OF_IDENTIFIER.fullmatch(words_of(name)))
    is_within_episode = np.ones(len(cells), bool)
    is_within_episode[rows.starts[:-1]] = False
    is_constant = not (abs(np.diff(cells, prepend=np.nan))[is_within_episode] > 0).any()
    if not (is_named_so or is_constant):
        return False
    values, codes = np.unique(cells, return_inverse=True)
    values = values[~np.isnan(values)]
    codes[np.isnan(cells)] = -1
    if rare_values(rows, codes, len(values))[codes[codes >= 0]].mean() <= 0.5:
        return False
    if is_named_so:
        # "visit_number" counts within its episode, and only a long episode gets far.
        return is_constant or len(values) > (len(rows.starts) - 1) / 2
    firsts = codes[rows.starts[:-1]]
    episodes = np.bincount(firsts[firsts >= 0], minlength=len(values))
    return rows.table.has_leading_zeros(name) or _have_form_of_identifiers(values, episodes)


def _have_form_of_identifiers(values: np.ndarray, episodes: np.ndarray) -> bool:
    """Whether numbers look like serial numbers, account numbers or hashes.

    `values` are sorted and distinct, and `episodes` says in how many episodes each is.
    """
    is_consecutive = values[-1] - values[0] == len(values) - 1
    if is_consecutive and np.ptp(episodes) <= 1 and len(values) > _LONGEST_SCALE:
        return True
    fewest_digits, most_digits = (len(f"{x:.0f}") for x in values[[0, -1]])
    is_round = values[-1] < 2**53 and (values % 100 == 0).all()
    if is_round or len(values) < 2:
        return False
    if fewest_digits != most_digits:
        return np.median(values) >= 1e14  # Beyond any amount: hashes, or random numbers.
    # Amounts of six digits or more would not come again by chance.
    return most_digits >= 8 or (most_digits >= 6 and np.median(episodes) > 1)
