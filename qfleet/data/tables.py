"""Named columns from CSV files, Parquet files or a data frame, which know where each row is."""

import collections
import csv
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from qfleet.data import cells
from qfleet.data.csv_files import CsvFile
from qfleet.data.formats import PARQUET_SUFFIXES, table_files
from qfleet.errors import InputError

_MOST_COLUMNS = 50_000
_NAMELESS = ("unnamed: ", "__index_level_")  # What pandas calls an index that had no name.


class _Part(NamedTuple):
    name: str
    columns: list[tuple[str, list[pa.Array]]]
    place: Callable[[int], str]
    mark: str = "."


class Table:
    """Names match in any letter case. A column with no name, such as an index, is left out."""

    def __init__(self, source: Any, landmark: str, as_text: Container[str]) -> None:
        """`source` is a path or a frame. See `CsvFile` for the rest."""
        is_path = isinstance(source, Path)
        self.name = str(source) if is_path else "The data frame"
        if is_path:
            self._parts = [_read(path, landmark, as_text) for path in table_files(source)]
        else:
            self._parts = [_of_arrow(as_arrow(source), self.name)]
        self._chunks: dict[str, list[pa.Array]] = collections.defaultdict(list)
        self.names = _names(self._parts[0])
        self.part_starts = [0]
        for part in self._parts:
            for name in {*map(str.lower, self.names)} ^ {*map(str.lower, _names(part))}:
                raise InputError(
                    f"Only one of {self._parts[0].name} and {part.name} has a column {name!r}. "
                    "The files of a log must have the same columns."
                )
            for name, chunks in part.columns:
                self._chunks[name.lower()] += chunks
            self.part_starts.append(sum(map(len, self._chunks[self.names[0].lower()])))
            part.columns.clear()
        marks = {part.mark for part in self._parts}
        self._mark = marks.pop() if len(marks) == 1 else ""

    def __len__(self) -> int:
        return self.part_starts[-1]

    def find(self, name: str) -> str | None:
        """The column's name as the table spells it."""
        return next((x for x in self.names if x.lower() == name.lower()), None)

    def place(self, row: int) -> str:
        index = int(np.searchsorted(self.part_starts, row, "right")) - 1
        return self._parts[index].place(int(row) - self.part_starts[index])

    def fault(self, name: str, row: int, fault: str) -> InputError:
        cell = self._column(name)[int(row)].as_py()
        shown = "" if cell is None else str(cell)[:80]
        return InputError(f"{self.place(row)}: {name} is {shown!r}, which {fault}.")

    def numbers(self, name: str) -> np.ndarray:
        """NaN stands for an empty cell."""
        values = self._parsed(name, cells.as_numbers)
        if (is_bad := abs(values) > np.finfo(np.float32).max).any():
            raise self.fault(name, int(is_bad.argmax()), "is too large")
        return values

    def flags(self, name: str) -> np.ndarray:
        """An empty cell is false."""
        codes, labels = self.text(name)
        words = {"1": 1, "true": 1, "yes": 1, "t": 1, "y": 1, "0": 0, "false": 0, "no": 0}
        words |= {"f": 0, "n": 0, "1.0": 1, "0.0": 0, "1,0": 1, "0,0": 0}
        values = np.array([*(words.get(x.lower(), -1) for x in labels.to_pylist()), 0], np.int8)
        if (values < 0).any():
            raise self.fault(name, int(values[codes].argmin()), "is neither true nor false")
        return values[codes] > 0

    def order(self, name: str) -> np.ndarray:
        if (row := pc.index(self._column(name).is_null(nan_is_null=True), True).as_py()) >= 0:
            raise self.fault(name, row, "is neither a number nor a time")
        return self._parsed(name, cells.as_order)

    def text(self, name: str) -> cells.Text:
        return cells.as_text(self._column(name))

    def is_numeric(self, name: str) -> bool:
        return cells.is_meant_as_numbers(self._column(name), self._mark)

    def type_of(self, name: str) -> pa.DataType:
        return self._column(name).type

    def release(self, name: str) -> None:
        """Frees a column that has been read."""
        del self._chunks[name.lower()]
        pa.default_memory_pool().release_unused()

    def _parsed(self, name: str, parse: Callable[[pa.ChunkedArray, str], np.ndarray]) -> np.ndarray:
        try:
            return parse(self._column(name), self._mark)
        except cells.BadCell as error:
            raise self.fault(name, error.row, error.fault) from None

    def _column(self, name: str) -> pa.ChunkedArray:
        chunks = self._chunks[name.lower()]
        if len({chunk.type for chunk in chunks}) > 1:
            numbers = [cells.plain_numbers(chunk, self._mark) for chunk in chunks]
            is_text = any(x is None for x in numbers)
            chunks[:] = [self._spelled(x) for x in chunks] if is_text else numbers
        return pa.chunked_array(chunks, None if chunks else pa.string())

    def _spelled(self, chunk: pa.Array) -> pa.Array:
        is_converted = pa.types.is_floating(chunk.type) and self._mark == ","
        text = chunk.cast(pa.string())
        return pc.replace_substring(text, ".", ",") if is_converted else text


def as_arrow(frame: Any) -> pa.Table:
    """From pandas or Polars."""
    if not hasattr(frame, "iloc"):
        return pa.table(frame.collect() if hasattr(frame, "collect") else frame)
    frame = frame.reset_index() if {*frame.index.names} - {None, *frame.columns} else frame
    arrays = []
    for _, column in frame.items():
        try:
            arrays.append(pa.array(column, from_pandas=True))
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # It holds both numbers and text.
            arrays.append(pa.array(column.astype("string"), from_pandas=True))
    return pa.table(arrays, names=list(map(str, frame.columns)))


def write_frame(frame: Any, path: Path) -> None:
    pyarrow.parquet.write_table(as_arrow(frame), path)


def _read(path: Path, landmark: str, as_text: Container[str]) -> _Part:
    try:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return _of_arrow(pyarrow.parquet.ParquetFile(path).read(), str(path))
        file = CsvFile(path, landmark)
        _check_width(len(file.names), str(path))
        columns = zip(file.names, file.columns(as_text), strict=True)
        return _Part(str(path), [x for x in columns if _is_named(x[0])], file.place, file.mark)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save it as CSV UTF-8.") from None
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None


def _of_arrow(table: pa.Table, name: str) -> _Part:
    table, columns = table.flatten(), []
    for title, column in zip(table.column_names, table.columns, strict=True):
        if _is_named(title):
            columns += [(key, x.chunks) for key, x in _plain_columns(title.strip(), column)]
    _check_width(len(columns), name)
    return _Part(name, columns, lambda row: f"{name}, row {row + 1}")


def _plain_columns(name: str, column: Any) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """A vector becomes a column for each element, and any other list becomes text."""
    if pa.types.is_dictionary(column.type):
        values = column.type.value_type
        parts = (x.dictionary.cast(_plain(values)).take(x.indices) for x in column.chunks)
        column = pa.chunked_array(parts, _plain(values))
    if not hasattr(column.type, "value_type"):
        column = column.cast(_plain(column.type))
        yield name, cells.trimmed(column) if pa.types.is_string(column.type) else column
        return
    least, most = pc.min_max(pc.list_value_length(column)).as_py().values()
    if least == most and most and pa.types.is_primitive(column.type.value_type):
        _check_width(most, name)
        yield from ((f"{name}_{i}", pc.list_element(column, i)) for i in range(most))
    else:
        yield name, cells.trimmed(pc.binary_join(column.cast(pa.list_(pa.string())), "|"))


def _plain(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_null(kind) or pa.types.is_decimal(kind) or pa.types.is_float16(kind):
        return pa.float64()
    return kind if pa.types.is_primitive(kind) or pa.types.is_temporal(kind) else pa.string()


def _is_named(name: str) -> bool:
    return bool(name.strip()) and not name.lower().startswith(_NAMELESS)


def _check_width(columns: int, name: str) -> None:
    if columns > _MOST_COLUMNS:
        raise InputError(f"{name} has {columns:,} columns. A log may have up to {_MOST_COLUMNS:,}.")


def _names(part: _Part) -> list[str]:
    names = [name for name, _ in part.columns]
    for name, count in collections.Counter(map(str.lower, names)).items():
        if count > 1:
            raise InputError(f"{part.name} has two columns named {name!r}. Rename one.")
    if not names:
        raise InputError(f"{part.name} has no header that names its columns.")
    return names
