"""The parts of a table: the columns of one file, sheet or data frame, as plain Arrow arrays.

Whatever its type was, a column comes out as a CSV file of it would: as numbers, truth values, dates
or text. So nothing later depends on the format.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from qfleet.errors import InputError
from qfleet.logs.cell_values import is_empty, name_key, text_of
from qfleet.logs.column_values import ROWS_TO_JUDGE_BY, Dialect, trimmed

FRAME = "The data frame"  # Its name in a message.
MOST_TITLE_LINES = 20  # Before a header.
_MOST_COLUMNS = 50_000
_NAMELESS = ("unnamed: ", "__index_level_")  # What pandas calls an index that had no name.
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NOT_OF_ONE_TYPE = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


class TablePart(NamedTuple):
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


def part_of_columns(
    name: str,
    columns: Iterable[tuple[str, pa.Array | pa.ChunkedArray]],
    mark: str,
    place: Callable[[int], str] | None = None,
) -> TablePart:
    """The part for named Arrow arrays of any type. `mark` is the user's decimal mark, or ""."""
    plain: list[tuple[str, list[pa.Array]]] = []
    texts: list[str] = []
    for title, column in columns:
        if not is_named(title):
            continue
        for key, cells in _plain_columns(header_name(title), column):
            plain.append((key, cells.chunks))
            check_width(len(plain), name)
            if pa.types.is_string(cells.type):
                texts += cells[:ROWS_TO_JUDGE_BY].drop_null().to_pylist()

    def by_row(row: int) -> str:
        return f"{name}, row {row + 1}"

    return TablePart(name, plain, place or by_row, Dialect.of("", texts, mark))


def part_of_frame(frame: Any, mark: str) -> TablePart:
    return part_of_columns(FRAME, _frame_columns(frame), mark)


def part_of_sheet(name: str, rows: list[list[Any]], landmark: str, mark: str) -> TablePart:
    """The part for a grid of Python values, whose header may follow a title."""
    filled = [index for index, row in enumerate(rows) if not all(map(is_empty, row))]
    headers = {
        index: [text_of(cell) or "" for cell in rows[index]] for index in filled[:MOST_TITLE_LINES]
    }
    top = max(headers, key=lambda index: header_merit(headers[index], landmark), default=0)
    body = [index for index in filled if index > top]
    columns = [
        (title, _sheet_column([rows[index][place] for index in body]))
        for place, title in enumerate(headers.get(top, []))
    ]
    return part_of_columns(name, columns, mark, lambda row: f"{name}, row {body[row] + 1}")


def header_name(cell: str) -> str:
    """The name in a header's cell, on one line."""
    return " ".join(line.strip() for line in cell.strip().strip('"').strip().splitlines())


def header_merit(cells: Sequence[str], landmark: str) -> tuple[bool, int]:
    """How like a header a row is: first whether it has the landmark, and then its width."""
    names = [name_key(name) for name in map(header_name, cells) if name]
    return name_key(landmark) in names and len(names) > 1, len(names)


def is_named(name: str) -> bool:
    return bool(header_name(name)) and not name.lower().startswith(_NAMELESS)


def check_width(columns: int, name: str) -> None:
    if columns > _MOST_COLUMNS:
        raise InputError(f"{name} has over {_MOST_COLUMNS:,} columns, the most for a log.")


def array_of(values: Sequence[Any]) -> pa.Array:
    """Python's values in their common type, or as text if they have none."""
    try:
        return pa.array(values, from_pandas=True)
    except _NOT_OF_ONE_TYPE:
        return _texts_of(values)


def _texts_of(values: Sequence[Any]) -> pa.Array:
    """Python's values as text. A stray byte, held as a lone surrogate, becomes an escape."""
    texts = map(text_of, values)
    return pa.array([x and x.encode(errors="backslashreplace") for x in texts], pa.string())


def _sheet_column(cells: list[Any]) -> pa.Array:
    """A sheet's column as floats, if it holds only numbers and some fraction, or else as text.

    A workbook has no integers, and whole numbers may be identifiers.
    """
    filled = [cell for cell in cells if cell != ""]
    if all(type(cell) in (int, float) for cell in filled) and any(cell % 1 for cell in filled):
        return pa.array([None if cell == "" else float(cell) for cell in cells], pa.float64())
    return _texts_of(cells)


def _frame_columns(frame: Any) -> list[tuple[str, pa.Array]]:
    """The columns of a pandas or Polars frame, with those of a named index."""
    if hasattr(frame, "iloc"):
        if {*frame.index.names} - {None, *frame.columns}:
            frame = frame.reset_index()
        return [(str(name), _of_pandas(column)) for name, column in frame.items()]
    if hasattr(frame, "collect"):
        frame = frame.collect()
    if hasattr(frame, "get_columns"):
        return [(column.name, _of_polars(column)) for column in frame.get_columns()]
    table = pa.table(frame)
    return list(zip(table.column_names, table.columns, strict=True))


def _plain_columns(
    name: str, column: pa.Array | pa.ChunkedArray
) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """The plain columns in one: a record has one for each field, a vector for each element."""
    column = _decoded(column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column]))
    if pa.types.is_struct(column.type):
        for field, part in zip(column.type, column.flatten(), strict=True):
            yield from _plain_columns(f"{name}.{field.name}", part)
    elif length := _vector_length(column):
        for index in range(length):
            yield f"{name}_{index}", _plain(pc.list_element(column, index))
    else:
        yield name, _plain(column)


def _of_pandas(column: Any) -> pa.Array:
    array = array_of(column)
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    # Intervals, periods and the like, which Arrow would hold as the numbers behind them.
    return _texts_of(column) if isinstance(kind, pa.BaseExtensionType) else array


def _of_polars(column: Any) -> pa.Array:
    is_unknown_to_arrow = str(column.dtype) in ("Object", "Int128", "UInt128")
    return _texts_of(column.to_list()) if is_unknown_to_arrow else column.to_arrow()


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values that a column of categories, or of an extension's type, stands for."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        chunks = [_plain(pa.chunked_array([x.dictionary])).take(x.indices) for x in column.chunks]
        parts = [part for chunk in chunks for part in chunk.chunks]
        return pa.chunked_array(parts, None if parts else pa.string())
    if isinstance(kind, pa.BaseExtensionType):
        return pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
    return column


def _is_list(kind: pa.DataType) -> bool:
    tests = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(is_kind(kind) for is_kind in tests)


def _vector_length(column: pa.ChunkedArray) -> int:
    """The length of its cells, if they are lists of numbers of one length, or else 0."""
    if not _is_list(column.type) or not pa.types.is_primitive(column.type.value_type):
        return 0
    least, most = pc.min_max(pc.list_value_length(column)).as_py().values()
    return most if most and least == most else 0


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_duration(kind):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, _TICKS_PER_SECOND[kind.unit])
    if pa.types.is_floating(kind):
        column = column.cast(pa.float32()) if pa.types.is_float16(kind) else column
        return pc.if_else(pc.is_nan(column), None, column)
    tests = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_timestamp, pa.types.is_date)
    if any(is_kind(kind) for is_kind in tests):
        return column
    return trimmed(_as_text(column))


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column of any other type as text. That includes decimals, which a float would round."""
    if column.type == pa.binary(16):
        values = [cell and uuid.UUID(bytes=cell) for cell in column.to_pylist()]
        return pa.chunked_array([_texts_of(values)])
    with contextlib.suppress(pa.ArrowException):
        if _is_list(column.type):
            return pc.binary_join(column.cast(pa.list_(pa.string())), "|")
        return column.cast(pa.string())
    values = column.to_pylist()
    if pa.types.is_map(column.type):
        values = [None if pairs is None else dict(pairs) for pairs in values]
    return pa.chunked_array([_texts_of(values)])
