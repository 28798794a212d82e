"""A table of named columns, from files or a data frame, that knows where each row came from."""

import collections
import contextlib
import itertools
import re
from collections.abc import Collection, Container
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from qfleet.envs.cell_values import LARGEST, flag_of, name_key, shown, sole_mark
from qfleet.errors import InputError
from qfleet.logs import cells
from qfleet.logs.table_files import Part, Reader
from qfleet.logs.typed_columns import frame_columns
from qfleet.system.files import write_atomically

_FRAME = "The data frame"
_MARKS = {None: "", "point": ".", ".": ".", "comma": ",", ",": ","}


class Table:
    """Names match in any letter case. A column with no name, such as an index, is left out."""

    def __init__(
        self, source: Any, landmark: str, as_text: Container[str], decimal_mark: Any = None
    ) -> None:
        """`source` is a path or a frame. See `Reader` for the rest."""
        if decimal_mark not in _MARKS:
            raise InputError(f"In columns, decimal_mark is point or comma, not {decimal_mark!r}.")
        reader = Reader(landmark, as_text, _MARKS[decimal_mark])
        if isinstance(source, Path):
            self.name, self._parts = str(source), reader.parts(source)
        else:
            self.name, self._parts = _FRAME, [reader.of_columns(_FRAME, frame_columns(source))]
        self.names = _names(self._parts[0])
        self.part_starts = [0, *itertools.accumulate(part.rows for part in self._parts)]
        self._dialects = _dialects(self._parts)
        self._notations: dict[str, tuple[str, str]] = {}
        # For each column, the chunks of each part.
        self._chunks: dict[str, list[list[pa.Array]]] = {name_key(x): [] for x in self.names}
        for part in self._parts:
            if odd := self._chunks.keys() ^ map(name_key, _names(part)):
                raise InputError(
                    f"Only one of {self._parts[0].name} and {part.name} has a column "
                    f"{min(odd)!r}. The files of a log must have the same columns."
                )
            for name, chunks in part.columns:
                self._chunks[name_key(name)].append(chunks)
            part.columns.clear()

    def __len__(self) -> int:
        return self.part_starts[-1]

    def find(self, name: str) -> str | None:
        """The column's name as the table spells it, perhaps with spaces for underscores."""
        for key in (name_key, lambda x: re.sub("[ -]", "_", name_key(x))):
            wanted = key(name)
            if found := next((x for x in self.names if key(x) == wanted), None):
                return found
        return None

    def place(self, row: int) -> str:
        index = int(np.searchsorted(self.part_starts, row, "right")) - 1
        return self._parts[index].place(int(row) - self.part_starts[index])

    def fault(self, name: str, row: int, fault: str) -> InputError:
        chunks = self._column(name)
        starts = np.cumsum([0, *map(len, chunks)])
        index = int(np.searchsorted(starts, row, "right")) - 1
        cell = chunks[index][int(row - starts[index])].cast(pa.string()).as_py()
        return InputError(f"{self.place(row)}: {name} is {shown(cell)}, which {fault}.")

    def numbers(self, name: str) -> np.ndarray:
        """NaN stands for an empty cell."""
        results, start, unit = [], 0, ""
        parts = zip(self._dialects, self._chunks[name_key(name)], strict=True)
        for dialect, alike in itertools.groupby(parts, key=lambda part: part[0]):
            chunks = [chunk for _, own in alike for chunk in own]
            try:
                results.append(cells.as_numbers(chunks, dialect, unit))
            except cells.BadCell as error:
                raise self.fault(name, start + error.row, error.fault) from None
            start, unit = start + len(results[-1].values), results[-1].unit
        values = np.concatenate([x.values for x in results]) if results[1:] else results[0].values
        if (is_bad := abs(values) > LARGEST).any():
            raise self.fault(name, int(is_bad.argmax()), "is too large")
        self._notations[name_key(name)] = sole_mark(x.mark for x in results), unit
        return values

    def notation(self, name: str) -> tuple[str, str]:
        """The decimal mark and the unit of a column's numbers, each "" where none is shown."""
        if name_key(name) not in self._notations:
            self.numbers(name)
        return self._notations[name_key(name)]

    def flags(self, name: str) -> np.ndarray:
        """An empty cell is false."""
        codes, labels = self.text(name)
        flags = [flag_of(label, if_empty=False) for label in labels.to_pylist()]
        if None in flags:
            is_bad = np.array([*(flag is None for flag in flags), False])[codes]
            raise self.fault(name, int(is_bad.argmax()), "is neither true nor false")
        return np.array([*flags, False])[codes]

    def order(self, name: str) -> np.ndarray:
        """Numbers that sort as the cells do, which are numbers or times. None may be empty."""
        chunks = self._column(name)
        is_empty = pa.chunked_array([chunk.is_null() for chunk in chunks], pa.bool_())
        if (row := pc.index(is_empty, True).as_py()) >= 0:
            raise self.fault(name, row, "is neither a number nor a time")
        if (integers := cells.exact_order(chunks)) is not None:
            return integers
        if not self.is_numeric(name):
            try:
                return cells.local_times(chunks)
            except cells.BadCell as error:
                raise self.fault(name, error.row, error.fault) from None
        if (is_bad := np.isnan(numbers := self.numbers(name))).any():
            raise self.fault(name, int(is_bad.argmax()), "is neither a number nor a time")
        return numbers

    def possible_times(self, name: str) -> list[np.ndarray]:
        """Unlike `order`, this refuses nothing: it gives each reading, with NaN for other cells."""
        if self.is_numeric(name):
            with contextlib.suppress(InputError):
                return [self.numbers(name)]
        return cells.possible_times(self._column(name)) if self.is_date(name) else []

    def text(self, name: str) -> cells.Text:
        return cells.as_text(self._column(name))

    def is_numeric(self, name: str) -> bool:
        return cells.is_meant_as_numbers(self._column(name))

    def is_date(self, name: str) -> bool:
        return cells.is_date(self._column(name))

    def has_leading_zeros(self, name: str) -> bool:
        """Whether any whole number is written as 007 is."""
        texts = (chunk for chunk in self._column(name) if pa.types.is_string(chunk.type))
        return any(pc.any(pc.match_substring_regex(x, r"^0\d+$")).as_py() for x in texts)

    def type_of(self, name: str) -> pa.DataType:
        """Where its files or blocks differ, a float if any is one, or else text."""
        kinds = {chunk.type for chunk in self._column(name)}
        if len(kinds) == 1:
            return kinds.pop()
        return pa.float64() if any(map(pa.types.is_floating, kinds)) else pa.string()

    def release(self, name: str) -> None:
        """Frees a column that has been read."""
        del self._chunks[name_key(name)]
        pa.default_memory_pool().release_unused()

    def _column(self, name: str) -> list[pa.Array]:
        return [chunk for chunks in self._chunks[name_key(name)] for chunk in chunks]


def write_frame(frame: Any, path: Path, unused: Collection[str] = ()) -> None:
    """Writes a frame as Parquet. The `unused` columns keep their names, and none of their cells."""
    part = Reader("", (), "").of_columns(_FRAME, frame_columns(frame))
    keys = set(map(name_key, unused))
    columns = {
        name: pa.nulls(part.rows) if name_key(name) in keys else pa.chunked_array(chunks)
        for name, chunks in part.columns
    }
    file = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table(columns), file)
    write_atomically(path, file.getvalue())


def _dialects(parts: list[Part]) -> list[cells.Dialect]:
    """A file that shows no decimal mark has that of the others with its delimiter."""
    marks = collections.defaultdict(set)
    for part in parts:
        marks[part.dialect.delimiter].add(part.dialect.mark)
    dialects = [part.dialect for part in parts]
    return [x._replace(mark=x.mark or sole_mark(marks[x.delimiter])) for x in dialects]


def _names(part: Part) -> list[str]:
    names = [name for name, _ in part.columns]
    for name, count in collections.Counter(map(name_key, names)).items():
        if count > 1:
            raise InputError(f"{part.name} has two columns named {name!r}. Rename one.")
    if not names:
        raise InputError(f"{part.name} has no header that names its columns.")
    return names
