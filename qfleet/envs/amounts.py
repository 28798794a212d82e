"""Reads the numbers that measures name out of each step's info. NaN stands for an absent one."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qfleet.envs.arrays import SpecError
from qfleet.errors import display_value

AGENT_INFOS = "qfleet_agent_infos"  # In a parallel game's info: one for each possible agent.


def amounts_in(info: Mapping[str, Any], keys: Sequence[str]) -> list[float]:
    """In a parallel game each is the mean over the agents, as the reward is."""
    if AGENT_INFOS not in info:
        return [_checked(info[key], key) if key in info else math.nan for key in keys]
    means = []
    for key in keys:
        if any(key in each for each in info[AGENT_INFOS]):
            means.append(statistics.fmean(_checked(x.get(key, 0), key) for x in info[AGENT_INFOS]))
        else:
            means.append(math.nan)
    return means


def infos_of_vector(info: Mapping[str, Any], keys: Sequence[str], count: int) -> list[dict]:
    """These entries of a vector's info, for each copy.

    Beside each key Gymnasium says which copies gave it. Where a copy has been reset within the
    step, the step's own entries are in `final_info`.
    """
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    was_reset = np.broadcast_to(info.get("_final_info", False), count)
    for source, is_source in ((info, ~was_reset), (info.get("final_info", {}), was_reset)):
        for key in keys:
            if isinstance(source, Mapping) and key in source:
                values = source[key] if np.ndim(source[key]) else [source[key]] * count
                for row in np.flatnonzero(is_source & source.get(f"_{key}", True)):
                    infos[row][key] = values[row]
    return infos


def _checked(value: Any, key: str) -> float:
    try:
        number = value if isinstance(value, int | float) else np.asarray(value).item()
        if math.isfinite(number):
            return number
    except (TypeError, ValueError):
        pass
    raise SpecError(
        f"info[{key!r}] is measured, so it must be one finite number, not {display_value(value)}."
    )
