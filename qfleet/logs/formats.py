"""The formats of a table's files, each with its reader, and their compressions.

To add a format, write its reader and add a row to `FORMATS`. A reader imports its libraries when
it is called, so that a file can be told to be a table, or not, without the `data` extra.
"""

import bz2
import functools
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from qfleet.errors import InputError, import_extra
from qfleet.logs.cell_values import name_key
from qfleet.system.text import open_text

if TYPE_CHECKING:
    from qfleet.logs.csv_files import CsvFile
    from qfleet.logs.table_parts import TablePart


class ReadOptions(NamedTuple):
    """What a reader is told of the log that it reads."""

    landmark: str  # A column that the log has, by which its tables are told from titles and notes.
    as_text: Container[str]  # The `name_key` of each column that must keep its spelling.
    mark: str  # The decimal mark if the user gave it, or else "".


class FileFormat(NamedTuple):
    """One format of a table's files."""

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path, ReadOptions], "list[TablePart]"]  # An empty file has no part.
    has_sheets: bool = False  # If so, only the parts that have the landmark are the log's.
    # Suffixes that notes have too. In a folder, such a file is read only if it `has_landmark`.
    shared_suffixes: tuple[str, ...] = ()
    has_landmark: Callable[[Path, ReadOptions], bool] | None = None


def _read_csv(path: Path, options: ReadOptions) -> "list[TablePart]":
    file = _csv_file(path, options)
    return [file.read(options.as_text)] if any(file.names) else []


def _csv_has_landmark(path: Path, options: ReadOptions) -> bool:
    from qfleet.logs.table_parts import header_merit

    has_landmark, _ = header_merit(_csv_file(path, options).names, options.landmark)
    return has_landmark


def _csv_file(path: Path, options: ReadOptions) -> "CsvFile":
    from qfleet.logs.csv_files import CsvFile

    return CsvFile(str(path), functools.partial(_open_text, path), options.landmark, options.mark)


def _read_workbook(path: Path, options: ReadOptions) -> "list[TablePart]":
    from qfleet.logs.table_parts import part_of_sheet

    calamine = import_extra("python_calamine", "data")
    try:
        book = calamine.CalamineWorkbook.from_filelike(_in_memory(path))
        sheets = {name: _sheet_rows(book, name) for name in book.sheet_names}
    except calamine.CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}.") from None
    return [
        part_of_sheet(f"{path}, sheet {name}", rows, options.landmark, options.mark)
        for name, rows in sheets.items()
        if rows
    ]


def _sheet_rows(book: Any, name: str) -> list[list[Any]]:
    """A sheet's cells. Those merged down a column each get the value that the first holds."""
    # The releases of python-calamine for Python 3.10 always load them, and lack the option.
    options = {"load_merged_cells": True} if sys.version_info >= (3, 11) else {}
    sheet = book.get_sheet_by_name(name, **options)
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _read_json_lines(path: Path, options: ReadOptions) -> "list[TablePart]":
    """Reads with Python's parser: Arrow's rounds long integers and refuses a word among numbers."""
    from qfleet.logs.table_parts import array_of, check_width, part_of_columns

    columns: dict[str, list[Any]] = {}
    lines: list[int] = []
    for line, record in _json_records(path):
        for name in record:
            if name not in columns:
                columns[name] = [None] * len(lines)
                check_width(len(columns), str(path))
        for name, cells in columns.items():
            cells.append(record.get(name))
        lines.append(line)
    if not lines:
        return []

    def place(row: int) -> str:
        return f"{path}, line {lines[row]}"

    arrays = [(name, array_of(columns.pop(name))) for name in list(columns)]  # Frees each list.
    return [part_of_columns(str(path), arrays, options.mark, place)]


def _json_has_landmark(path: Path, options: ReadOptions) -> bool:
    with _open_text(path) as file:
        first_lines = file.readline() + file.readline()
    outer_key = options.landmark.split(".")[0]
    return name_key(outer_key) in name_key(first_lines)


def _json_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a file, with the number of its line."""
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


def _read_parquet(path: Path, options: ReadOptions) -> "list[TablePart]":
    import pyarrow.parquet

    from qfleet.logs.table_parts import part_of_columns

    source = path if uncompressed(path) == path else _in_memory(path)
    table = pyarrow.parquet.ParquetFile(source).read()
    columns = zip(table.column_names, table.columns, strict=True)
    return [part_of_columns(str(path), columns, options.mark)]


FORMATS = (
    FileFormat(
        "CSV",
        (".csv", ".tsv", ".tab", ".txt"),
        _read_csv,
        shared_suffixes=(".txt",),
        has_landmark=_csv_has_landmark,
    ),
    FileFormat("Excel", (".xlsx", ".xlsm", ".xlsb", ".xls"), _read_workbook, has_sheets=True),
    FileFormat(
        "JSON Lines",
        (".jsonl", ".ndjson", ".json"),
        _read_json_lines,
        shared_suffixes=(".jsonl", ".json"),
        has_landmark=_json_has_landmark,
    ),
    FileFormat("Parquet", (".parquet", ".pq"), _read_parquet),
)


def format_of(path: Path) -> FileFormat | None:
    """The format that a file's name shows, or None if it is no table's."""
    suffix = uncompressed(path).suffix.lower()
    return next((each for each in FORMATS if suffix in each.suffixes), None)


def is_frame(source: object) -> bool:
    """Whether a source is a data frame, as those of pandas and Polars are."""
    return hasattr(type(source), "columns")


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.match(r"__MACOSX/|.*/$", name)]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files. Unpack it into a folder.")
        return archive.open(names[0])


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow as pa

    return io.BufferedReader(pa.input_stream(str(path), compression="zstd"))


# How to open a compressed file for reading its bytes, by its last suffix.
_COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": _open_zip,
}


def uncompressed(path: Path) -> Path:
    """The path without the suffix of any compression."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


def _open_bytes(path: Path) -> IO[bytes]:
    decompress = _COMPRESSIONS.get(path.suffix.lower())
    return decompress(path) if decompress else path.open("rb")


def _open_text(path: Path) -> IO[str]:
    return open_text(functools.partial(_open_bytes, path), path)


def _in_memory(path: Path) -> IO[bytes]:
    with _open_bytes(path) as file:
        return io.BytesIO(file.read())
