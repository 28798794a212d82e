"""Turns the columns of Parquet, JSON and data frames into what a CSV file of them would hold.

Whatever its type was, a column comes out as numbers, truth values, dates or text.
"""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from qfleet.envs.cell_values import text_of
from qfleet.logs.cells import trimmed

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NOT_OF_ONE_TYPE = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def frame_columns(frame: Any) -> list[tuple[str, pa.Array]]:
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


def array_of(values: Sequence[Any]) -> pa.Array:
    """Python's values in their common type, or as text if they have none."""
    try:
        return pa.array(values, from_pandas=True)
    except _NOT_OF_ONE_TYPE:
        return texts_of(values)


def texts_of(values: Sequence[Any]) -> pa.Array:
    """A stray byte, which Python holds as a lone surrogate, is spelled as an escape."""
    texts = map(text_of, values)
    return pa.array([x and x.encode(errors="backslashreplace") for x in texts], pa.string())


def plain_columns(name: str, column: Any) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """A record gives a column for each field, and a vector one for each element."""
    column = _decoded(column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column]))
    if pa.types.is_struct(column.type):
        for field, part in zip(column.type, column.flatten(), strict=True):
            yield from plain_columns(f"{name}.{field.name}", part)
    elif length := _vector_length(column):
        for index in range(length):
            yield f"{name}_{index}", _plain(pc.list_element(column, index))
    else:
        yield name, _plain(column)


def _of_pandas(column: Any) -> pa.Array:
    array = array_of(column)
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    # Intervals, periods and the like, which Arrow would hold as the numbers behind them.
    return texts_of(column) if isinstance(kind, pa.BaseExtensionType) else array


def _of_polars(column: Any) -> pa.Array:
    is_unknown_to_arrow = str(column.dtype) in ("Object", "Int128", "UInt128")
    return texts_of(column.to_list()) if is_unknown_to_arrow else column.to_arrow()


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
    """0 unless its cells are lists of numbers, all of one length."""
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
    """Decimals come here too, since a float would round them."""
    if column.type == pa.binary(16):
        values = [cell and uuid.UUID(bytes=cell) for cell in column.to_pylist()]
        return pa.chunked_array([texts_of(values)])
    with contextlib.suppress(pa.ArrowException):
        if _is_list(column.type):
            return pc.binary_join(column.cast(pa.list_(pa.string())), "|")
        return column.cast(pa.string())
    values = column.to_pylist()
    if pa.types.is_map(column.type):
        values = [None if pairs is None else dict(pairs) for pairs in values]
    return pa.chunked_array([texts_of(values)])
