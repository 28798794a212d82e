"""Sampling from demonstrations and from play together.

Demonstrations have a table of their own, so that nothing evicts them.
"""

from typing import NamedTuple

import jax
import numpy as np

from qfleet.replay.table import Sample, Table, total_priority


class _Keys(NamedTuple):
    is_demo: np.ndarray
    shown: np.ndarray
    played: np.ndarray | None


class WithDemonstrations:
    """Samples as if the two tables were one, and marks each item with `is_demo`."""

    def __init__(self, played: Table, shown: Table, exponent: float, seed: int) -> None:
        self._played, self._shown = played, shown
        self._exponent = exponent
        self._random = np.random.default_rng(seed)
        self._has_played = False

    def sample(self, count: int) -> Sample:
        """Draws `count` items from each table, and picks between the two row by row."""
        shown = self._shown.sample(count)
        self._has_played = self._has_played or len(self._played) > 0
        if not self._has_played:
            keys = _Keys(np.ones(count, bool), shown.keys, None)
            return Sample(keys, shown.probabilities, shown.data | {"is_demo": keys.is_demo})
        played = self._played.sample(count)
        masses = [total_priority(sample, self._exponent) for sample in (shown, played)]
        share = masses[0] / sum(masses)
        is_demo = self._random.random(count) < share

        def mix(of_shown: np.ndarray, of_played: np.ndarray) -> np.ndarray:
            of_played[is_demo] = of_shown[is_demo]
            return of_played

        return Sample(
            _Keys(is_demo, shown.keys, played.keys),
            mix(share * shown.probabilities, (1 - share) * played.probabilities),
            jax.tree.map(mix, shown.data, played.data) | {"is_demo": is_demo},
        )

    def update_priorities(self, keys: _Keys, priorities: np.ndarray) -> None:
        self._shown.update_priorities(keys.shown[keys.is_demo], priorities[keys.is_demo])
        if keys.played is not None and not keys.is_demo.all():
            self._played.update_priorities(keys.played[~keys.is_demo], priorities[~keys.is_demo])
