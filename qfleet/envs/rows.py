"""Reads a list of rows, such as waiting jobs or a graph's nodes, into one ragged array.

A row of that array is a flag and then the row's own fields end to end, numbers first.
"""

import enum
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qfleet.envs.actions import checked_flags
from qfleet.envs.arrays import MASK, SpecError, pick, stacked
from qfleet.envs.ragged import concatenated, padded_length

if TYPE_CHECKING:
    from qfleet.envs.spec import Field

MOST_ROWS = 4096
MOST_EDGES = 65_536
# The flags. Padding is 0, and so is a row that the mask forbids, unless it is a graph's node.
FORBIDDEN, PRESENT = 1, 2
LABEL_BITS = 16


@functools.lru_cache(4096)
def label_code(label: Any) -> int:
    """The number that stands for a text. It needs no list of the texts, so all processes agree."""
    text = label.name if isinstance(label, enum.Enum) else str(label)
    return zlib.crc32(text.encode(errors="replace")) % 2**LABEL_BITS


def label_codes(labels: Sequence[Any], name: str) -> list[int]:
    if not all(isinstance(label, str | enum.Enum | None) for label in labels):
        raise SpecError(f"{name} held text at first, and now holds something else.")
    return list(map(label_code, labels))


class RowsReader:
    """Takes a field of rows out of observations: a list of rows, or a column for each part."""

    def __init__(self, field: "Field") -> None:
        self.field = field
        self._most = MOST_EDGES if field.role == "edges" else MOST_ROWS

    def stack(self, nests: Sequence[Any]) -> np.ndarray:
        return self._read([self._rows_in(nest) for nest in nests])

    def batch(self, nest: Any) -> np.ndarray:
        return self._read(self.field.pick(nest))

    def length(self, nest: Any) -> int:
        """How many rows one observation has."""
        return len(self._column(self._rows_in(nest), self.field.row[0]))

    def _rows_in(self, nest: Any) -> Any:
        field = self.field
        if field.role is None:
            return field.pick(nest)
        graph = pick(nest, field.path[:-1], field.name)
        if not hasattr(graph, "edge_links"):
            raise SpecError(f"{field.name} is missing: a Graph's observation is a GraphInstance.")
        if field.role == "nodes":
            return graph.nodes
        if graph.edge_links is None:
            return ()
        links = np.asarray(graph.edge_links)
        if links.size and not 0 <= links.min() <= links.max() < len(graph.nodes):
            raise SpecError(f"{field.name} has a link to a node that does not exist.")
        return {"edge_links": links, "edges": graph.edges}

    def _read(self, lists: Sequence[Any]) -> np.ndarray:
        field, parts, lengths = self.field, [], None
        for member in field.row:
            columns = [self._column(rows, member) for rows in lists]
            if lengths not in (None, lengths := list(map(len, columns))):
                raise SpecError(f"The parts of {field.name} differ in length.")
            if max(lengths) > self._most:
                raise SpecError(
                    f"{field.name} has {max(lengths):,} rows, and the limit is {self._most:,}. "
                    "Offer only the likeliest of them."
                )
            parts.append(self._cells(columns, member))
        assert lengths is not None
        is_row = np.arange(padded_length(max(lengths))) < np.array(lengths)[:, None]
        cells = np.concatenate([np.full((sum(lengths), 1), PRESENT), *parts], 1, dtype=np.float32)
        if not np.isfinite(cells).all():
            raise SpecError(f"{field.name} holds NaN, infinity or a value too large for float32.")
        array = np.zeros((*is_row.shape, field.shape[1]), np.float32)
        array[is_row] = cells
        return array

    def _column(self, rows: Any, member: "Field") -> Any:
        """One part of each row."""
        name = self.field.name_in_row(member)
        is_record_array = isinstance(rows, np.ndarray) and rows.dtype.names is not None
        has_columns = isinstance(rows, Mapping) or is_record_array
        if member.path and (has_columns or self.field.is_stacked):
            rows = pick(rows, member.path, name)
        elif member.path and hasattr(rows, "__len__"):
            return [pick(row, member.path, name) for row in rows]
        if not hasattr(rows, "__len__") or isinstance(rows, str | Mapping):
            raise SpecError(f"{name} is not a list of rows.")
        return rows

    def _cells(self, columns: list[Any], member: "Field") -> np.ndarray:
        """That part of all the rows of all the lists: [rows, the part's size]."""
        name = self.field.name_in_row(member)
        columns = [column for column in columns if len(column)]
        if not columns:
            return np.empty((0, member.size))
        if member.role == "label":
            return np.c_[label_codes([label for column in columns for label in column], name)]
        try:
            cells = np.concatenate(columns)
        except ValueError:
            raise SpecError(f"{name} changes shape, but its space says {member.shape}.") from None
        cells = stacked(cells, f"A row of {name}", member.shape).reshape(len(cells), -1)
        if member.categories:
            index = cells - member.starts
            if ((index < 0) | (index >= member.categories) | (index % 1 != 0)).any():
                raise SpecError(f"{name} holds a value outside its discrete space.")
        return cells


def restrict(rows: np.ndarray, field: "Field", masks: Sequence[Any], actions: int) -> np.ndarray:
    """Marks in place the candidates that cannot be chosen, and gives the mask of the others.

    `masks` are the environment's, if it has any, and `actions` is the size of its action space.
    """
    is_row = rows[..., 0] > 0
    if not len(masks) and actions >= is_row.shape[1]:
        return is_row
    allowed = is_row & (np.arange(is_row.shape[1]) < actions)
    if len(masks):
        sizes = np.array([np.size(mask) for mask in masks])
        if (sizes < allowed.sum(axis=1)).any():
            raise SpecError(f"{MASK} has fewer entries than {field.name} has rows.")
        given = concatenated([np.reshape(mask, (1, -1)) for mask in masks])
        width = min(given.shape[1], allowed.shape[1])
        allowed[:, :width] &= checked_flags(given)[:, :width]
    if field.role == "nodes":
        rows[is_row & ~allowed, 0] = FORBIDDEN
    else:
        rows[~allowed] = 0
    return allowed
