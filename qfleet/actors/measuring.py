"""From each episode's amounts to the score of a measure, and to the verdict on a limit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qfleet.actors.scores import Score
from qfleet.config.measures import Limit, Quantity, Watched
from qfleet.messages import Amounts, Measure

Measured = dict[str, Score | None]  # By name. None is a ratio with nothing to divide by.


def score_of(quantity: Quantity, amounts: Amounts, measure: Measure) -> Score | None:
    """A ratio is that of the sums over all episodes, and its interval is by the delta method."""
    measure = measure._replace(are_identical=measure.are_identical and _are_alike(amounts))
    values = np.array(amounts[quantity.key])
    if quantity.per is not None:
        divisors = np.array(amounts[quantity.per])
        if not divisors.sum():
            return None
        ratio = values.sum() / divisors.sum()
        values = ratio + (values - ratio * divisors) / divisors.mean()
    return Score.of(values.tolist(), measure)


def measured(watched: Watched, amounts: Amounts, measure: Measure) -> Measured:
    """The score of each measure, or nothing if no episode was played."""
    if not any(amounts.values()):
        return {}
    return {x.name: score_of(x, amounts, measure) for x in watched.quantities}


def measure_entries(scores: Measured) -> dict[str, dict[str, Any]]:
    """The JSON of some measures."""
    return {
        name: {"mean": x.mean if x else None, "interval": x.interval if x else None}
        for name, x in scores.items()
    }


def verdict(limit: Limit, scores: Mapping[str, Score | None]) -> dict[str, Any]:
    """The JSON of a limit. It `is_sure` if the whole interval is on one side of the bound."""
    entry = {"measure": limit.quantity.name, "bound": limit.bound}
    score = scores.get(limit.quantity.name)
    if score is None:
        return entry | {"is_kept": False, "is_sure": False, "miss": None}
    excess = 0 if math.isclose(score.mean, limit.bound) else limit.excess(score.mean)
    is_sure = abs(excess) >= score.margin
    return entry | {"is_kept": excess <= 0, "is_sure": is_sure, "miss": max(0.0, excess)}


def watched_entries(watched: Watched, scores: Measured, prefix: str = "") -> dict[str, Any]:
    """What one player's JSON says of measures and limits: nothing, if none is named."""
    entries: dict[str, Any] = {}
    if watched.quantities:
        entries["measures"] = measure_entries({x.name: None for x in watched.quantities} | scores)
    if watched.limits:
        entries["limits"] = {limit.name: verdict(limit, scores) for limit in watched.limits}
        entries["keeps_limits"] = keeps(watched.limits, scores)
    return {prefix + name: entry for name, entry in entries.items()}


def keeps(limits: Sequence[Limit], scores: Measured) -> bool:
    return all(verdict(limit, scores)["is_kept"] for limit in limits)


def _are_alike(amounts: Amounts) -> bool:
    return all(len(set(values)) == 1 for values in amounts.values())
