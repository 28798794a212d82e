"""Reads a CSV file as people save them: after any title, and with any usual delimiter."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from qfleet.data.cells import plain_numbers, trimmed
from qfleet.errors import InputError

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES, _LINES_TO_JUDGE_BY = 20, 1000
_BLOCK_BYTES = 2**22


class CsvFile:
    """`landmark` is the name of a column, by which the header is told from a title."""

    def __init__(self, path: Path, landmark: str) -> None:
        self.path = path
        with self._open() as file:
            lines = list(itertools.islice(file, _LINES_TO_JUDGE_BY))
        self._title_lines, self._delimiter = _find_header(lines, landmark, path)
        reader = csv.reader(lines[self._title_lines :], delimiter=self._delimiter)
        header, self._header_lines = next(reader), reader.line_num
        rows = [row for row in reader if "".join(row).strip()]
        # Every row may end in a delimiter that the header lacks, or the other way round.
        [(width, _)] = collections.Counter(map(len, rows or [header])).most_common(1)
        names = [_name(cell) for cell in header]
        self.names = names if any(names[width:]) else (names + [""] * width)[:width]
        self._named = len(header)
        self.mark = _decimal_mark([x.strip() for row in rows for x in row], self._delimiter)

    def columns(self, as_text: Container[str]) -> list[list[pa.Array]]:
        """Each in chunks. Long numbers are read at once to save memory, unless `as_text`."""
        columns: list[list[pa.Array]] = [[] for _ in self.names]
        for cells in self._blocks():
            if any(x.null_count < len(x) for x in cells[self._named :]):
                raise self._uneven(lambda row: any(map(str.strip, row[self._named :])))
            for name, chunks, chunk in zip(self.names, columns, cells, strict=True):
                is_long = self.mark and chunk.nbytes > 10 * len(chunk)
                numbers = (
                    is_long and name.lower() not in as_text and plain_numbers(chunk, self.mark)
                )
                chunks.append(numbers or chunk)
        return columns

    def place(self, row: int) -> str:
        line, _ = next(itertools.islice(self._rows(), row, None))
        return f"{self.path}, line {line}"

    def _blocks(self) -> Iterator[list[pa.Array]]:
        """Arrow's own stream reads ahead on a thread, which can abort a process as it exits."""
        with self._open() as file:
            for _ in range(self._title_lines + self._header_lines):
                file.readline()
            while text := file.read(_BLOCK_BYTES) + file.readline():
                parts, is_in_quotes = [text], text.count('"') % 2
                while is_in_quotes and (line := file.readline()):
                    parts.append(line)
                    is_in_quotes ^= line.count('"') % 2
                yield self._parsed("".join(parts).encode())

    def _parsed(self, block: bytes) -> list[pa.Array]:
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
        except pa.ArrowInvalid as error:
            raise self._uneven(lambda row: len(row) != len(keys), error) from None
        cells = [trimmed(column.combine_chunks()) for column in table.columns]
        if not all(x.null_count for x in cells):
            return cells
        is_filled = pc.coalesce(*cells).is_valid()
        return [x.filter(is_filled) for x in cells]

    def _uneven(self, is_odd: Callable[[list[str]], bool], cause: object = "") -> InputError:
        for line, row in (x for x in self._rows() if is_odd(x[1])):
            more = "more" if len(row) > self._named else "fewer"
            return InputError(f"{self.path}, line {line}, has {more} cells than the header.")
        return InputError(f"Cannot read {self.path}: {cause}.")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """With their lines, which Arrow does not tell. It is slow, and only for messages."""
        with self._open() as file:
            lines = itertools.islice(file, self._title_lines, None)
            reader = csv.reader(lines, delimiter=self._delimiter)
            for row in itertools.islice(reader, 1, None):
                if "".join(row).strip():
                    yield self._title_lines + reader.line_num, row

    def _open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(pa.input_stream(self.path), "utf-8-sig", newline="")


def _owned_by_arrow(data: bytes) -> pa.Buffer:
    """A thread that frees Python's own bytes would need the interpreter, which may have gone."""
    buffer = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(buffer).write(data)
    return buffer


def _name(cell: str) -> str:
    return cell.strip().strip('"').strip()


def _find_header(lines: list[str], landmark: str, path: Path) -> tuple[int, str]:
    """The widest of the first lines that have the landmark, or else of any."""

    def merit(choice: tuple[int, str]) -> tuple[bool, int]:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1]))
        names = [name.lower() for name in map(_name, cells) if name]
        return landmark.lower() in names and len(names) > 1, len(names)

    if not "".join(lines).strip():
        raise InputError(f"{path} is empty.")
    starts = range(min(len(lines), _MOST_TITLE_LINES))
    return max(itertools.product(starts, _DELIMITERS), key=merit)


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """From a number that cannot be one with thousands. "" if semicolons leave it unclear."""
    for mark in "." if delimiter == "," else ",.":
        sure = re.compile(rf"[-+]?(0[{mark}]\d+|\d+[{mark}](\d\d?|\d{{4,}}))([eE][-+]?\d+)?")
        if any(map(sure.fullmatch, cells)):
            return mark
    return "" if delimiter == ";" else "."
