"""A table of named columns, from a file, a folder of files or a data frame.

It knows where each row came from, so that a fault is named with its file and line.
"""

import collections
import contextlib
import csv
import itertools
import lzma
import re
import urllib.parse
import zipfile
import zlib
from collections.abc import Collection, Container
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from qfleet.errors import InputError, notify
from qfleet.logs import column_values
from qfleet.logs.cell_values import LARGEST, flag_of, name_key, quoted, sole_mark, text_of
from qfleet.logs.column_values import BadCell, Dialect, TextColumn
from qfleet.logs.formats import FORMATS, FileFormat, ReadOptions, format_of, uncompressed
from qfleet.logs.table_parts import FRAME, TablePart, is_named, part_of_frame
from qfleet.system.files import write_atomically

_MARKS = {None: "", "point": ".", ".": ".", "comma": ",", ",": ","}
_EMPTY_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_UNREADABLE = (
    OSError,
    EOFError,
    RecursionError,
    csv.Error,
    pa.ArrowException,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


class LogTable:
    """The cells of a log, by column, in the order of its files and rows.

    Names match in any letter case. A column with no name, such as an index, is left out.
    """

    def __init__(
        self,
        source: Any,
        landmark: str,
        as_text: Container[str] = (),
        decimal_mark: str | None = None,
    ) -> None:
        """Reads `source`, which is a path or a frame. See `ReadOptions` for the rest."""
        if decimal_mark not in _MARKS:
            raise InputError(f"In columns, decimal_mark is point or comma, not {decimal_mark!r}.")
        options = ReadOptions(landmark, as_text, _MARKS[decimal_mark])
        if isinstance(source, Path):
            self.name = str(source)
            self._parts = _PartsReader(options).read(source)
        else:
            self.name = FRAME
            self._parts = [part_of_frame(source, options.mark)]
        self.names = _names(self._parts[0])
        self.part_starts = [0, *itertools.accumulate(part.rows for part in self._parts)]
        self._dialects = _dialects(self._parts)
        self._notations: dict[str, tuple[str, str]] = {}
        # For each column, the chunks of each part.
        self._chunks: dict[str, list[list[pa.Array]]] = {name_key(x): [] for x in self.names}
        for part in self._parts:
            unshared = self._chunks.keys() ^ map(name_key, _names(part))
            if unshared:
                raise InputError(
                    f"Only one of {self._parts[0].name} and {part.name} has a column "
                    f"{min(unshared)!r}. The files of a log must have the same columns."
                )
            for name, chunks in part.columns:
                self._chunks[name_key(name)].append(chunks)
            part.columns.clear()  # So that `release` frees the only reference.

    def __len__(self) -> int:
        return self.part_starts[-1]

    def find(self, name: str) -> str | None:
        """The column's name as the table spells it, perhaps with spaces for underscores."""
        for key in (name_key, _key_with_underscores):
            wanted = key(name)
            for own in self.names:
                if key(own) == wanted:
                    return own
        return None

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        index = int(np.searchsorted(self.part_starts, row, "right")) - 1
        return self._parts[index].place(int(row) - self.part_starts[index])

    def fault(self, name: str, row: int, fault: str) -> InputError:
        """The error for a cell. `fault` ends the sentence "x is 'a', which ..."."""
        chunks = self._column(name)
        starts = np.cumsum([0, *map(len, chunks)])
        index = int(np.searchsorted(starts, row, "right")) - 1
        cell = chunks[index][int(row - starts[index])].cast(pa.string()).as_py()
        return InputError(f"{self.place(row)}: {name} is {quoted(cell)}, which {fault}.")

    def numbers(self, name: str) -> np.ndarray:
        """A column's numbers, with NaN for an empty cell."""
        results, start, unit = [], 0, ""
        parts = zip(self._dialects, self._chunks[name_key(name)], strict=True)
        for dialect, alike in itertools.groupby(parts, key=lambda part: part[0]):
            chunks = [chunk for _, own in alike for chunk in own]
            try:
                results.append(column_values.as_numbers(chunks, dialect, unit))
            except BadCell as error:
                raise self.fault(name, start + error.row, error.fault) from None
            start, unit = start + len(results[-1].values), results[-1].unit
        if len(results) == 1:  # A long column is not copied.
            values = results[0].values
        else:
            values = np.concatenate([result.values for result in results])
        is_bad = abs(values) > LARGEST
        if is_bad.any():
            raise self.fault(name, int(is_bad.argmax()), "is too large")
        self._notations[name_key(name)] = sole_mark(x.mark for x in results), unit
        return values

    def notation(self, name: str) -> tuple[str, str]:
        """The decimal mark and the unit of a column's numbers, each "" where none is shown."""
        if name_key(name) not in self._notations:
            self.numbers(name)
        return self._notations[name_key(name)]

    def flags(self, name: str) -> np.ndarray:
        """A column's truth values, with false for an empty cell."""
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
        row = pc.index(is_empty, True).as_py()
        if row >= 0:
            raise self.fault(name, row, "is neither a number nor a time")
        if (integers := column_values.exact_order(chunks)) is not None:
            return integers
        if not self.is_numeric(name):
            try:
                return column_values.local_times(chunks)
            except BadCell as error:
                raise self.fault(name, error.row, error.fault) from None
        numbers = self.numbers(name)
        is_bad = np.isnan(numbers)
        if is_bad.any():
            raise self.fault(name, int(is_bad.argmax()), "is neither a number nor a time")
        return numbers

    def possible_times(self, name: str) -> list[np.ndarray]:
        """Each way to read a column as times, with NaN for other cells. It refuses nothing."""
        if self.is_numeric(name):
            with contextlib.suppress(InputError):
                return [self.numbers(name)]
        return column_values.possible_times(self._column(name)) if self.is_date(name) else []

    def text(self, name: str) -> TextColumn:
        return column_values.as_text(self._column(name))

    def is_numeric(self, name: str) -> bool:
        return column_values.is_meant_as_numbers(self._column(name))

    def is_date(self, name: str) -> bool:
        return column_values.is_date(self._column(name))

    def has_leading_zeros(self, name: str) -> bool:
        """Whether any whole number is written as 007 is."""
        texts = (chunk for chunk in self._column(name) if pa.types.is_string(chunk.type))
        return any(pc.any(pc.match_substring_regex(x, r"^0\d+$")).as_py() for x in texts)

    def type_of(self, name: str) -> pa.DataType:
        """A column's type. Where its chunks differ, a float if any is one, or else text."""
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
    part = part_of_frame(frame, mark="")
    keys = set(map(name_key, unused))
    columns = {
        name: pa.nulls(part.rows) if name_key(name) in keys else pa.chunked_array(chunks)
        for name, chunks in part.columns
    }
    file = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table(columns), file)
    write_atomically(path, file.getvalue())


class _PartsReader:
    """Reads the parts of one table from a file or a folder, and says what it passed over."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._unread: list[str] = []

    def read(self, path: Path) -> list[TablePart]:
        landmark = self._options.landmark
        if path.is_dir():
            parts = self._read_folder(path)
            if not parts:
                *others, last = (each.name for each in FORMATS)
                raise InputError(
                    f"{path} holds no {', '.join(others)} or {last} file with a column "
                    f"{landmark!r}."
                )
        else:
            file_format = format_of(path)
            assert file_format, "only a table's file is read as one"
            parts = self._read_file(path, file_format, is_alone=True)
            if not parts:
                raise InputError(f"{path} is empty.")
        if self._unread:
            rest = f" and {len(self._unread) - 10:,} more" if len(self._unread) > 10 else ""
            notify(
                f"Not read, being no table with a column {landmark!r}: "
                f"{', '.join(self._unread[:10])}{rest}."
            )
        return parts

    def _read_folder(self, folder: Path) -> list[TablePart]:
        parts = []
        first_by_name_and_size: dict[tuple[Path, int], Path] = {}
        for path in _visible_files(folder):
            file_format = format_of(path)
            if file_format is None or self._is_note(path, file_format):
                self._unread.append(str(path.relative_to(folder)))
                continue
            own = self._read_file(path, file_format, is_alone=False)
            stem = uncompressed(path).with_suffix("")
            rows = sum(part.rows for part in own)
            twin = first_by_name_and_size.setdefault((stem, rows), path)
            if rows and twin != path:
                raise InputError(
                    f"{twin} and {path} have one name and as many rows, so they may be one table "
                    "that would count twice. Move one out of the folder, or rename it."
                )
            for part in own:
                _add_partitions(part, path.relative_to(folder).parent)
            parts += own
        return parts

    def _is_note(self, path: Path, file_format: FileFormat) -> bool:
        """Whether a file whose suffix serves for other things too is no part of the log."""
        is_shared = uncompressed(path).suffix.lower() in file_format.shared_suffixes
        if not is_shared or file_format.has_landmark is None:
            return False
        try:
            return not file_format.has_landmark(path, self._options)
        except (*_UNREADABLE, UnicodeError):
            return False  # Reading it will name the fault.

    def _read_file(self, path: Path, file_format: FileFormat, is_alone: bool) -> list[TablePart]:
        try:
            parts = file_format.read(path, self._options)
        except UnicodeError:
            raise InputError(f"{path} is not in one encoding. Save it as UTF-8.") from None
        except _UNREADABLE as error:
            raise InputError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None
        if not file_format.has_sheets:
            return parts
        landmark = self._options.landmark
        of_log = [part for part in parts if part.has(landmark)]
        if is_alone and not of_log:
            return parts[:1]  # So that the refusal can list its columns.
        self._unread += [part.name for part in parts if not part.has(landmark)]
        return of_log


def _visible_files(folder: Path) -> list[Path]:
    """The files in a folder and below it, less hidden ones and those of Spark and Excel."""

    def is_hidden(name: str) -> bool:
        return name.startswith((".", "~", "_")) and "=" not in name

    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(map(is_hidden, file.relative_to(folder).parts))
    ]


def _add_partitions(part: TablePart, folders: Path) -> None:
    """Adds the columns that Hive keeps in the names of folders, as in region=EU."""
    for folder in folders.parts:
        key, is_partition, value = map(urllib.parse.unquote, folder.partition("="))
        if is_partition and is_named(key) and not part.has(key):
            cell = None if value == _EMPTY_PARTITION else text_of(value)
            part.columns.append((key, [pa.repeat(pa.scalar(cell, pa.string()), part.rows)]))


def _dialects(parts: list[TablePart]) -> list[Dialect]:
    """Each part's dialect.

    A file that shows no decimal mark has that of the others with its delimiter.
    """
    marks = collections.defaultdict(set)
    for part in parts:
        marks[part.dialect.delimiter].add(part.dialect.mark)
    dialects = [part.dialect for part in parts]
    return [x._replace(mark=x.mark or sole_mark(marks[x.delimiter])) for x in dialects]


def _key_with_underscores(name: str) -> str:
    return re.sub("[ -]", "_", name_key(name))


def _names(part: TablePart) -> list[str]:
    names = [name for name, _ in part.columns]
    for name, count in collections.Counter(map(name_key, names)).items():
        if count > 1:
            raise InputError(f"{part.name} has two columns named {name!r}. Rename one.")
    if not names:
        raise InputError(f"{part.name} has no header that names its columns.")
    return names
