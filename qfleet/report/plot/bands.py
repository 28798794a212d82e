"""The mean of several runs' curves, and its 95% confidence band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_MOST_POINTS = 4000


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def thinned(self) -> "Curve":
        """The means of neighbouring points, if there are more than a picture can show."""
        starts = np.arange(0, len(self.x), -(-len(self.x) // _MOST_POINTS))
        counts = np.diff(starts, append=len(self.x))
        return Curve(*(np.add.reduceat(values, starts) / counts for values in self))

    def smoothed(self) -> "Curve":
        """A centred moving average over about a twentieth of the points. Few stay as they are."""
        window = np.ones(len(self.y) // 40 * 2 + 1)
        counts = np.convolve(np.ones_like(self.y), window, "same")
        return Curve(self.x, np.convolve(self.y, window, "same") / counts)


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    margin: np.ndarray  # Half the width of Student's t interval; 0 for a single run.


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """At each place, the mean of the curves that reach it."""
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    values = [np.interp(x, *curve, left=np.nan, right=np.nan) for curve in curves]
    return Curve(x, np.nanmean(values, axis=0))


def confidence_band(curves: Sequence[Curve]) -> Band:
    """Covers only the stretch that every run has, so that no run's end makes the mean jump.

    Runs log at slightly different places, so each is interpolated at the others' places.
    """
    if all(len(curve.x) == 1 for curve in curves):  # One evaluation each, at about the same place.
        x = np.mean([curve.x for curve in curves], axis=0)
    else:
        x = np.unique(np.concatenate([curve.x for curve in curves]))
        x = x[(x >= max(c.x[0] for c in curves)) & (x <= min(c.x[-1] for c in curves))]
    values, count = np.array([np.interp(x, *curve) for curve in curves]), len(curves)
    if count == 1:
        return Band(x, values[0], np.zeros(len(x)))
    standard_error = values.std(axis=0, ddof=1) / np.sqrt(count)
    return Band(x, values.mean(axis=0), stdtrit(count - 1, 0.975) * standard_error)
