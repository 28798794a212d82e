"""What a `Spec` and a network know of the columns of a log's table.

The columns are one float32 field of the observation, which the network itself turns into features.
So a cell costs four bytes, and an ONNX file computes the same features.
"""

import dataclasses
import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

_CLIP = 10.0  # Standard deviations: a value never seen before must not swamp the network.


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of a table's observation, with the statistics that make features of it.

    In the field, a cell is its number, or the index of its label. NaN stands for an empty cell.
    """

    name: str
    mean: float = 0.0  # Of the number, less the field's offset.
    deviation: float = 0.0
    has_gaps: bool = False
    labels: tuple[str, ...] = ()  # The categories of a column of text.
    levels: tuple[float, ...] = ()  # Values that each get a feature: labels, or a few integers.
    shares: tuple[float, ...] = ()  # Of the rows, for each level.
    has_rare_labels: bool = False  # The log held others too, which counted as empty.
    # How the log wrote its numbers, where it showed that. See `logs/cell_values.py`.
    decimal_mark: str = dataclasses.field(default="", compare=False)
    unit: str = dataclasses.field(default="", compare=False)

    @functools.cached_property
    def label_indices(self) -> dict[str, int]:
        """Each label's index, also under its spelling with composed accents."""
        exact = {label: index for index, label in enumerate(self.labels)}
        composed = {unicodedata.normalize("NFC", label): index for label, index in exact.items()}
        return composed | exact


def column_features(columns: Sequence[Column], x: Any, xp: Any, standardizes: bool = True) -> Any:
    """A network's inputs: the numbers, flags for empty cells, and one-hot levels.

    An empty cell counts as the column's average. `x` is [..., columns], and `xp` is NumPy or
    jax.numpy.
    """
    is_empty = x != x  # Only NaN differs from itself.
    parts = []
    if places := [index for index, column in enumerate(columns) if not column.labels]:
        mean, deviation = np.array([(c.mean, c.deviation) for c in columns], np.float32).T
        numbers = xp.where(is_empty, mean, x)
        if standardizes:  # Nothing has been learned of a number that never varied, so it is hidden.
            factor = 1 / np.where(deviation > 0, deviation, np.inf).astype(np.float32)
            numbers = xp.clip((numbers - mean) * factor, -_CLIP, _CLIP)
        parts.append(numbers if len(places) == len(columns) else numbers[..., np.array(places)])
    if places := [index for index, column in enumerate(columns) if column.has_gaps]:
        gaps = x[..., np.array(places)]
        parts.append((gaps != gaps).astype("float32"))
    if places := [index for index, column in enumerate(columns) for _ in column.levels]:
        levels = np.array([level for column in columns for level in column.levels], np.float32)
        shares = np.array([share for column in columns for share in column.shares], np.float32)
        cells = x[..., np.array(places)]
        parts.append(xp.where(cells != cells, shares, (cells == levels).astype("float32")))
    return xp.concatenate(parts, axis=-1)
