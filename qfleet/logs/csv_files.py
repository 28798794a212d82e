"""Reads a CSV file as people save them: after any title, and with any usual delimiter."""

import collections
import csv
import itertools
from collections.abc import Callable, Container, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from qfleet.errors import InputError
from qfleet.logs.cell_values import name_key
from qfleet.logs.column_values import (
    ROWS_TO_JUDGE_BY,
    Dialect,
    any_contains,
    plain_numbers,
    trimmed,
)
from qfleet.logs.table_parts import (
    MOST_TITLE_LINES,
    TablePart,
    check_width,
    header_merit,
    header_name,
    is_named,
)

_DELIMITERS = ",;\t|"
_MOST_HEADER_LINES = 200  # A header's cells may be wrapped.
_BLOCK_BYTES = 2**22


class CsvFile:
    """A file of delimited text, whose header has been found.

    `landmark` is the name of a column, by which the header is told from a title. `mark` is the
    decimal mark, if the user has given it.
    """

    def __init__(
        self, name: str, open_text: Callable[[], IO[str]], landmark: str, mark: str
    ) -> None:
        self._name, self._open = name, open_text
        with self._open() as file:
            lines = list(itertools.islice(file, ROWS_TO_JUDGE_BY))
        self._title_lines, self._delimiter = _find_header(lines, landmark)
        reader = self._reader(iter(lines[self._title_lines :]))
        header: list[str] = next(reader, [])
        self._header_lines = reader.line_num
        rows = [row for row in reader if "".join(row).strip()]
        # Every row may end in a delimiter that the header lacks, or the other way round.
        [(width, _)] = collections.Counter(map(len, rows or [header])).most_common(1)
        names = [header_name(cell) for cell in header]
        if not any(names[width:]):
            names = names[:width] + [""] * (width - len(names))
        self.names = names
        self._header_width = len(header)
        self._dialect = Dialect.of(self._delimiter, itertools.chain(*rows), mark)

    def read(self, as_text: Container[str]) -> TablePart:
        """All its named columns. Those whose `name_key` is in `as_text` keep their spelling."""
        check_width(len(self.names), self._name)
        columns = zip(self.names, self._columns(as_text), strict=True)
        named = [(name, chunks) for name, chunks in columns if is_named(name)]
        return TablePart(self._name, named, self._place, self._dialect)

    def _columns(self, as_text: Container[str]) -> list[list[pa.Array]]:
        columns: list[list[pa.Array]] = [[] for _ in self.names]
        for cells in self._blocks():
            if any(x.null_count < len(x) for x in cells[self._header_width :]):
                raise self._uneven(lambda row: any(map(str.strip, row[self._header_width :])))
            for name, chunks, chunk in zip(self.names, columns, cells, strict=True):
                chunks.append(chunk if name_key(name) in as_text else self._compact(chunk))
        return columns

    def _place(self, row: int) -> str:
        found = next(itertools.islice(self._rows(), row, None), None)
        if found is None:
            return f"{self._name}, row {row + 1}"
        return f"{self._name}, line {found[0]}"

    def _compact(self, cells: pa.Array) -> pa.Array:
        """Long fractions as floats, which take less memory than their text.

        Whole numbers stay text, since they may be identifiers that a float would round.
        """
        mark = self._dialect.likely_mark
        if not mark or cells.nbytes <= 10 * len(cells) or not any_contains(cells[:100], mark):
            return cells
        numbers = plain_numbers(cells, mark)
        return cells if numbers is None else numbers

    def _blocks(self) -> Iterator[list[pa.Array]]:
        """The columns of each few megabytes of the file.

        Arrow's own stream is not used: it reads ahead on a thread, which can abort a process as it
        exits.
        """
        with self._open() as file:
            for _ in range(self._title_lines + self._header_lines):
                file.readline()
            while text := file.read(_BLOCK_BYTES) + file.readline():
                parts = [text]
                is_in_quotes = text.count('"') % 2  # A block must not end within a cell.
                while is_in_quotes and (line := file.readline()):
                    parts.append(line)
                    is_in_quotes ^= line.count('"') % 2
                cells = self._parsed("".join(parts).encode())
                if '"' in text:
                    self._refuse_swallowed_rows(cells)
                yield cells

    def _parsed(self, block: bytes) -> list[pa.Array]:
        """A block's columns, as text, less its blank rows."""

        def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
            return "error" if row.text.strip(f'{self._delimiter} \t"') else "skip"

        keys = list(map(str, range(len(self.names))))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(_owned_by_arrow(block)),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=2**30, column_names=keys),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=skip_if_blank,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
            )
        except pa.ArrowInvalid:
            raise self._uneven(lambda row: len(row) != len(keys)) from None
        cells = [trimmed(column.combine_chunks()) for column in table.columns]
        if not all(x.null_count for x in cells):
            return cells
        is_filled = pc.coalesce(*cells).is_valid()
        return [x.filter(is_filled) for x in cells]

    def _refuse_swallowed_rows(self, cells: list[pa.Array]) -> None:
        """Refuses a stray quote, which makes one cell of all the rows up to the next."""
        for index, column in enumerate(cells):
            if b"\n" not in bytes(column.buffers()[-1] or b""):  # Far quicker than cell by cell.
                continue
            for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
                if self._holds_rows(cell, index):
                    raise self._uneven(lambda row: False)

    def _holds_rows(self, cell: str, index: int) -> bool:
        """Whether the lines of a cell would be rows, were they not in quotes."""
        counts = [line.count(self._delimiter) for line in cell.split("\n") if line.strip()]
        if len(counts) < 2:
            return False
        first, *middle, last = counts
        in_a_row = len(self.names) - 1
        return first >= in_a_row - index and all(x >= in_a_row for x in middle) and last >= index

    def _uneven(self, is_odd: Callable[[list[str]], bool]) -> InputError:
        """The error for the first row that is odd, or that has swallowed others."""
        for line, row in self._rows():
            has_break = any("\n" in cell for cell in row)
            if any(map(self._holds_rows, row, itertools.count())) or (has_break and is_odd(row)):
                return InputError(
                    f"{self._name}, line {line}, opens a quote that takes in the rows after it. "
                    'Remove it, or write the cell as "a ""quoted"" word".'
                )
            if is_odd(row):
                more = "more" if len(row) > self._header_width else "fewer"
                return InputError(f"{self._name}, line {line}, has {more} cells than the header.")
        return InputError(f"Cannot read {self._name} as CSV: its quotes or cells are uneven.")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with its first line, which Arrow does not tell. It is slow, and for messages."""
        skipped = self._title_lines + self._header_lines
        with self._open() as file:
            reader, line = self._reader(itertools.islice(file, skipped, None)), skipped + 1
            try:
                for row in reader:
                    if "".join(row).strip():
                        yield line, row
                    line = skipped + reader.line_num + 1
            except csv.Error:  # A cell that is longer than this reader allows.
                return

    def _reader(self, lines: Iterator[str]) -> Any:
        return csv.reader(lines, delimiter=self._delimiter)


def _find_header(lines: list[str], landmark: str) -> tuple[int, str]:
    """The number of lines before the header, and the delimiter."""

    def merit(choice: tuple[int, str]) -> tuple[bool, int]:
        start, delimiter = choice
        reader = csv.reader(lines[start : start + _MOST_HEADER_LINES], delimiter=delimiter)
        try:
            return header_merit(next(reader, []), landmark)
        except csv.Error:  # With the wrong delimiter, a wide header is one overlong cell.
            return False, 0

    return max(itertools.product(range(MOST_TITLE_LINES), _DELIMITERS), key=merit)


def _owned_by_arrow(data: bytes) -> pa.Buffer:
    """A copy in Arrow's memory.

    A thread that frees Python's own bytes would need the interpreter, which may have gone.
    """
    buffer = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(buffer).write(data)
    return buffer
