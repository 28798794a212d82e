"""Steps that take uneven times, and what a simulation tells of the events within one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qfleet.envs.arrays import SpecError

DURATION, EVENTS = "duration", "qfleet_events"  # Keys of the info.
UNTIMED = -1.0  # In place of the duration of a step that gave none.
EVERYONE = -1  # In place of a stream.


class Payment(NamedTuple):
    """A part of a step's reward."""

    stream: int
    amount: float
    delay: float  # Since the step began.


class Events(NamedTuple):
    """What happened between two decisions.

    Each decision maker has a stream of decisions, and an episode numbers those from 0 as they come.
    """

    payments: Sequence[Payment] = ()
    stream: int = 0  # Whose decision is next.
    ended: Sequence[int] = ()  # Streams that are over.
    is_final: bool = False  # A time limit has cut that stream, so its decision will be ignored.


def duration_in(info: Mapping[str, Any] | None) -> float:
    """A step's duration. A faulty one is NaN, and no error yet, since a run may ignore it."""
    if not info or DURATION not in info:
        return UNTIMED
    try:
        duration = float(info[DURATION])
    except (TypeError, ValueError):
        return math.nan
    return duration if 0 <= duration < math.inf else math.nan


def durations_in(infos: Sequence[Mapping[str, Any]]) -> np.ndarray | None:
    """The duration in each info, if any has one."""
    if not any(infos) or not any(DURATION in (info or ()) for info in infos):
        return None
    return np.array(list(map(duration_in, infos)))


def checked_durations(durations: np.ndarray, time_unit: float) -> np.ndarray:
    """The time that each step took. One that did not say took a `time_unit`."""
    if np.isnan(durations).any():
        raise SpecError(
            f"info[{DURATION!r}] must be a finite number, and not negative. If it is not the "
            "simulated time that a step took, set time_unit=none."
        )
    return np.where(durations == UNTIMED, time_unit, durations)


def present_value(events: Events, gamma: float, time_unit: float | None) -> float:
    """A step's payments, discounted to its start if time counts."""
    unit = time_unit or math.inf
    return sum(amount * gamma ** (delay / unit) for _, amount, delay in events.payments)
