"""The mean of some returns, and how sure it is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from qfleet.messages import Measure


class Score(NamedTuple):
    """Episodes that were all the same count as one, which leaves no doubt and has no interval."""

    mean: float
    margin: float  # Half the width of Student's 95% interval. Infinite if only one was played.
    episodes: int
    measure: Measure = Measure()

    @classmethod
    def of(cls, returns: Sequence[float], measure: Measure = Measure()) -> "Score":  # noqa: B008
        if measure.are_identical:
            one = measure._replace(cut=min(measure.cut, 1), stuck=min(measure.stuck, 1))
            return cls(returns[0], 0.0, 1, one)
        count, mean = len(returns), math.fsum(returns) / len(returns)
        if count == 1:
            return cls(mean, math.inf, count, measure)
        error = np.std(returns, ddof=1) / math.sqrt(count)
        return cls(mean, float(stdtrit(count - 1, 0.975) * error), count, measure)

    @property
    def interval(self) -> list[float] | None:
        return [self.mean - self.margin, self.mean + self.margin] if self.episodes > 1 else None

    def is_surely_above(self, other: "Score") -> bool:
        """For scores from different episodes."""
        return self.mean - other.mean > math.hypot(self.margin, other.margin)


def shown(number: float) -> str:
    """Four digits, with no exponent unless the number is tiny or vast."""
    return f"{float(f'{number:.4g}'):,.12g}"


def shown_with_interval(mean: float, interval: Sequence[float] | None) -> str:
    return shown(mean) + (
        f" (95% interval {' to '.join(map(shown, interval))})" if interval else ""
    )
