"""Reads a file or a folder of files into the parts of a table. A library reads each format."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import re
import sys
import urllib.parse
import zipfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from qfleet.envs.cell_values import is_empty, name_key, text_of
from qfleet.errors import InputError, import_extra, notify
from qfleet.logs import formats
from qfleet.logs.cells import ROWS_TO_JUDGE_BY, Dialect
from qfleet.logs.csv_files import MOST_TITLE_LINES, CsvFile, header_merit, header_name
from qfleet.logs.typed_columns import array_of, plain_columns, texts_of
from qfleet.system.text import open_text

_MOST_COLUMNS = 50_000
_NAMELESS = ("unnamed: ", "__index_level_")  # What pandas calls an index that had no name.
_EMPTY_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_UNREADABLE = (
    *(OSError, EOFError, RecursionError, csv.Error, pa.ArrowException),
    *(lzma.LZMAError, zipfile.BadZipFile, zlib.error),
)


class Part(NamedTuple):
    """The rows of one file, sheet or frame."""

    name: str
    columns: list[tuple[str, list[pa.Array]]]
    place: Callable[[int], str]  # Where a row is, for a message.
    dialect: Dialect

    @property
    def rows(self) -> int:
        return sum(map(len, self.columns[0][1])) if self.columns else 0

    def has(self, name: str) -> bool:
        return any(name_key(title) == name_key(name) for title, _ in self.columns)


class Reader:
    """Reads the files of one log.

    `landmark` is a column that the log has, by which its tables are told from titles and notes.
    The columns in `as_text` keep their spelling. `mark` is the decimal mark, if the user gave it.
    """

    def __init__(self, landmark: str, as_text: Container[str], mark: str) -> None:
        self._landmark, self._as_text, self._mark = landmark, as_text, mark
        self._unread: list[str] = []

    def parts(self, path: Path) -> list[Part]:
        parts = self._of_folder(path) if path.is_dir() else self._of_file(path)
        if not parts and path.is_dir():
            raise InputError(
                f"{path} holds no CSV, Excel, JSON Lines or Parquet file with a column "
                f"{self._landmark!r}."
            )
        if not parts:
            raise InputError(f"{path} is empty.")
        if self._unread:
            rest = f" and {len(self._unread) - 10:,} more" if len(self._unread) > 10 else ""
            notify(
                f"Not read, being no table with a column {self._landmark!r}: "
                f"{', '.join(self._unread[:10])}{rest}."
            )
        return parts

    def of_columns(
        self,
        name: str,
        columns: Iterable[tuple[str, Any]],
        place: Callable[[int], str] | None = None,
    ) -> Part:
        """The part for named Arrow arrays of any type."""
        plain: list[tuple[str, list[pa.Array]]] = []
        texts: list[str] = []
        for title, column in columns:
            if not _is_named(title):
                continue
            for key, cells in plain_columns(header_name(title), column):
                plain.append((key, cells.chunks))
                _check_width(len(plain), name)
                if pa.types.is_string(cells.type):
                    texts += cells[:ROWS_TO_JUDGE_BY].drop_null().to_pylist()
        dialect = Dialect.of("", texts, self._mark)
        return Part(name, plain, place or (lambda row: f"{name}, row {row + 1}"), dialect)

    def _of_folder(self, folder: Path) -> list[Part]:
        parts = []
        sizes: dict[tuple[Path, int], Path] = {}
        for path in formats.visible_files(folder):
            if not formats.is_table_file(path) or self._is_note(path):
                self._unread.append(str(path.relative_to(folder)))
                continue
            own = self._of_file(path, is_one_of_many=True)
            stem, rows = formats.uncompressed(path).with_suffix(""), sum(x.rows for x in own)
            if rows and (twin := sizes.setdefault((stem, rows), path)) != path:
                raise InputError(
                    f"{twin} and {path} have one name and as many rows, so they may be one table "
                    "that would count twice. Move one out of the folder, or rename it."
                )
            for part in own:
                self._add_partitions(part, path.relative_to(folder).parent)
            parts += own
        return parts

    def _is_note(self, path: Path) -> bool:
        """Whether a file whose suffix serves for other things too is no part of the log."""
        if formats.uncompressed(path).suffix.lower() not in (".txt", ".json", ".jsonl"):
            return False
        try:
            if formats.format_of(path) == formats.CSV:
                return not header_merit(self._csv_file(path).names, self._landmark)[0]
            return name_key(self._landmark.split(".")[0]) not in name_key(_first_lines(path))
        except (*_UNREADABLE, UnicodeError):
            return False  # Reading it will name the fault.

    def _add_partitions(self, part: Part, folders: Path) -> None:
        """Hive keeps a column's value in the name of a folder, as in region=EU."""
        for folder in folders.parts:
            key, is_partition, value = map(urllib.parse.unquote, folder.partition("="))
            if not is_partition or not _is_named(key):
                continue
            if not part.has(key):
                cell = None if value == _EMPTY_PARTITION else text_of(value)
                part.columns.append((key, [pa.repeat(pa.scalar(cell, pa.string()), part.rows)]))

    def _of_file(self, path: Path, is_one_of_many: bool = False) -> list[Part]:
        """No part if the file is empty."""
        try:
            match formats.format_of(path):
                case formats.WORKBOOK:
                    return self._of_workbook(path, is_one_of_many)
                case formats.PARQUET:
                    return [self._of_parquet(path)]
                case formats.JSON_LINES:
                    return self._of_json_lines(path)
                case _:
                    return self._of_csv(path)
        except UnicodeError:
            raise InputError(f"{path} is not in one encoding. Save it as UTF-8.") from None
        except _UNREADABLE as error:
            raise InputError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None

    def _csv_file(self, path: Path) -> CsvFile:
        return CsvFile(str(path), functools.partial(_open_text, path), self._landmark, self._mark)

    def _of_csv(self, path: Path) -> list[Part]:
        file = self._csv_file(path)
        if not any(file.names):
            return []
        _check_width(len(file.names), str(path))
        columns = zip(file.names, file.columns(self._as_text), strict=True)
        return [Part(str(path), [x for x in columns if _is_named(x[0])], file.place, file.dialect)]

    def _of_parquet(self, path: Path) -> Part:
        source = path if formats.uncompressed(path) == path else _in_memory(path)
        table = pyarrow.parquet.ParquetFile(source).read()
        return self.of_columns(str(path), zip(table.column_names, table.columns, strict=True))

    def _of_json_lines(self, path: Path) -> list[Part]:
        """Arrow's reader would round long integers, and refuses a word among numbers."""
        columns: dict[str, list[Any]] = {}
        lines: list[int] = []
        for line, record in _records(path):
            for name in [name for name in record if name not in columns]:
                columns[name] = [None] * len(lines)
                _check_width(len(columns), str(path))
            for name, cells in columns.items():
                cells.append(record.get(name))
            lines.append(line)
        if not lines:
            return []
        arrays = [(name, array_of(columns.pop(name))) for name in list(columns)]
        return [self.of_columns(str(path), arrays, lambda row: f"{path}, line {lines[row]}")]

    def _of_workbook(self, path: Path, is_one_of_many: bool) -> list[Part]:
        """A part for each sheet that holds the landmark."""
        calamine = import_extra("python_calamine", "data")
        try:
            book = calamine.CalamineWorkbook.from_filelike(_in_memory(path))
            sheets = {name: _sheet_rows(book, name) for name in book.sheet_names}
        except calamine.CalamineError as error:
            raise InputError(f"Cannot read {path} as a workbook: {error}.") from None
        parts = [self._of_sheet(f"{path}, sheet {name}", x) for name, x in sheets.items() if x]
        of_log = [part for part in parts if part.has(self._landmark)]
        if not of_log and not is_one_of_many:
            return parts[:1]  # So that the refusal can list its columns.
        self._unread += [part.name for part in parts if not part.has(self._landmark)]
        return of_log

    def _of_sheet(self, name: str, rows: list[list[Any]]) -> Part:
        filled = [index for index, row in enumerate(rows) if not all(map(is_empty, row))]
        tops = {x: [text_of(cell) or "" for cell in rows[x]] for x in filled[:MOST_TITLE_LINES]}
        top = max(tops, key=lambda x: header_merit(tops[x], self._landmark), default=0)
        body = [index for index in filled if index > top]
        columns = [
            (title, _sheet_column([rows[index][place] for index in body]))
            for place, title in enumerate(tops.get(top, []))
        ]
        return self.of_columns(name, columns, lambda row: f"{name}, row {body[row] + 1}")


def _open_bytes(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [x for x in archive.namelist() if not re.match(r"__MACOSX/|.*/$", x)]
            if len(names) != 1:
                raise InputError(f"{path} holds {len(names)} files. Unpack it into a folder.")
            return archive.open(names[0])
    if suffix == ".zst":
        return io.BufferedReader(pa.input_stream(str(path), compression="zstd"))
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers.get(suffix, open)(path, "rb")


def _open_text(path: Path) -> IO[str]:
    return open_text(functools.partial(_open_bytes, path), path)


def _in_memory(path: Path) -> IO[bytes]:
    with _open_bytes(path) as file:
        return io.BytesIO(file.read())


def _sheet_rows(book: Any, name: str) -> list[list[Any]]:
    """Cells that are merged down a column each get the value, which only the first holds."""
    # The releases of python-calamine for Python 3.10 always load them, and lack the option.
    options = {"load_merged_cells": True} if sys.version_info >= (3, 11) else {}
    sheet = book.get_sheet_by_name(name, **options)
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _sheet_column(cells: list[Any]) -> pa.Array:
    """Numbers if it holds only those, with a fraction among them. A workbook has no integers."""
    filled = [cell for cell in cells if cell != ""]
    if all(type(cell) in (int, float) for cell in filled) and any(cell % 1 for cell in filled):
        return pa.array([None if cell == "" else float(cell) for cell in cells], pa.float64())
    return texts_of(cells)


def _first_lines(path: Path) -> str:
    with _open_text(path) as file:
        return "".join(file.readline() for _ in range(2))


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with _open_text(path) as file:
        for line, text in enumerate(file, 1):
            if not text.strip():
                continue
            try:
                record = json.loads(text)
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{path}, line {line}, is not a JSON object. A log in JSON has one on each "
                    'line, as pandas writes with to_json(orient="records", lines=True).'
                )
            yield line, record


def _is_named(name: str) -> bool:
    return bool(header_name(name)) and not name.lower().startswith(_NAMELESS)


def _check_width(columns: int, name: str) -> None:
    if columns > _MOST_COLUMNS:
        raise InputError(f"{name} has over {_MOST_COLUMNS:,} columns, the most for a log.")
