"""Reads a whole column of cells as numbers, text or times.

`cell_values.py` says what a cell means. Here Arrow takes the plain numbers in bulk, and each
different cell that is left is read there once.
"""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qfleet.logs.cell_values import (
    NO_NUMBER,
    NotANumber,
    amount_in,
    composed,
    marks_shown,
    sole_mark,
)

Chunks = Sequence[pa.Array]  # A column. Its chunks may differ in type, as its files do.

ROWS_TO_JUDGE_BY = 1000  # A file's first rows, which show its dialect.
_CELLS_TO_JUDGE_BY = 20_000
_MARKED_CELLS_TO_JUDGE_BY = 1000
_MOST_LABELS_WITH_UNITS = 20  # Such as "30 min" and "2 h", which are then categories.
_NO_NUMBER = pa.array(sorted(NO_NUMBER))
_PLAIN = r"^[-+]?\d+({mark}\d+)?([eE][-+]?\d+)?$"
_MAY_BE_THOUSANDS = r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$"

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_DATE = (
    r"^([a-z]{3,9},? )?("  # A weekday may come first.
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|[0-3]?\d[-/][0-3]?\d[-/]\d\d|[0-3]\d\.[01]\d\.\d\d|(19|20)\d\d[01]\d[0-3]\dt\d+"
    rf"|\d\d?(st|nd|rd|th|\.)?[- /]?{_MONTH}[- /,]*\d\d(\d\d)?"
    rf"|{_MONTH}[- ]\d\d?(st|nd|rd|th)?,?[- ]\d\d(\d\d)?"
    r")($|[^\d/])"
    r"|^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\.0)?$"  # As a number.
    r"|^(19|20)\d\d([-/](0[1-9]|1[0-2])|[- ]?w[0-5]?\d|[- ]?q[1-4])$"  # A month, week or quarter.
    rf"|^({_MONTH}[- ](19|20)?|(0?[1-9]|1[0-2])/(19|20))\d\d$"
)
_PART_OF_A_YEAR = r"(?i)^(?P<year>\d{4})(?:[-/]|[- ]?[wq])(?P<part>\d\d?)$"
_FRACTION_OF_A_SECOND = r"(?P<seconds>:\d\d:\d\d)[.,](?P<digits>\d+)"
_DAYS = (
    *("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d"),
    *("%d %b %Y", "%d-%b-%Y", "%d%b%Y", "%b %d, %Y", "%b %d %Y", "%a, %d %b %Y", "%a, %b %d, %Y"),
    *("%b-%Y", "%b %Y", "%m/%Y"),
)
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class BadCell(Exception):
    """A cell cannot be read. `fault` ends a sentence that starts with the cell."""

    def __init__(self, row: int, fault: str) -> None:
        self.row, self.fault = row, fault


class TextColumn(NamedTuple):
    """A column as categories."""

    codes: np.ndarray  # Each row's index among the labels, or -1 if it is empty.
    labels: pa.Array  # Sorted, so that the order of rows changes nothing.


class Dialect(NamedTuple):
    """What a file shows of how it writes numbers."""

    delimiter: str  # Of a CSV file, or else "".
    mark: str  # The decimal mark, if its first rows show one and only one.
    trusts_points: bool = False  # Whether 1.195 is a fraction, with nothing else to show it.
    is_mark_given: bool = False  # By the user, so that no column can overrule it.

    @classmethod
    def of(cls, delimiter: str, texts: Iterable[str], given_mark: str) -> "Dialect":
        """The dialect that a file's first cells show, unless the user has given the mark."""
        if given_mark:
            return cls(delimiter, given_mark, is_mark_given=True)
        marked = list(dict.fromkeys(text for text in texts if "." in text or "," in text))
        sample = marked[:_CELLS_TO_JUDGE_BY]
        sure = marks_shown(sample, trusts_points=False)
        # Those who write 1.195 for 1195 use other delimiters, and decimal commas.
        if delimiter not in ("", ","):
            return cls(delimiter, sole_mark(sure))
        mark = sole_mark(marks_shown(sample, trusts_points=True))
        return cls(delimiter, mark, trusts_points=sure != {","})

    @property
    def likely_mark(self) -> str:
        return self.mark or ("." if self.trusts_points else "")


class NumberColumn(NamedTuple):
    """A column as numbers, with the way that they were written."""

    values: np.ndarray  # NaN stands for an empty cell.
    mark: str  # The decimal mark that they were read with, if the cells or the file show it.
    unit: str


def trimmed(cells: pa.Array) -> pa.Array:
    """Text cells without the space around them, and with null for an empty one."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def any_contains(cells: pa.Array, text: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, text)).as_py())


def plain_numbers(cells: pa.Array, mark: str) -> pa.Array | None:
    """The cells as floats, if each is empty or a bare number with no other mark than `mark`.

    This is the quick way, wholly in Arrow.
    """
    if not pa.types.is_string(cells.type):
        return None if pa.types.is_temporal(cells.type) else cells.cast(pa.float64(), safe=False)
    if mark != "." and any_contains(cells, "."):
        return None
    if mark == ",":
        cells = pc.replace_substring(cells, ",", ".")
    if (numbers := _cast_to_floats(cells)) is not None:
        return numbers
    return _cast_to_floats(pc.if_else(pc.is_in(pc.ascii_lower(cells), _NO_NUMBER), None, cells))


def as_numbers(chunks: Chunks, dialect: Dialect, unit: str = "") -> NumberColumn:
    """A column's numbers. All must be in one unit, which is `unit` if that is given."""
    plain = [plain_numbers(chunk, dialect.likely_mark) for chunk in chunks]
    if all(numbers is not None for numbers in plain):
        return NumberColumn(pa.chunked_array(plain, pa.float64()).to_numpy(), dialect.mark, unit)
    del plain  # It may be as large as the column.
    mark = _column_mark(chunks, dialect)
    values, start = np.empty(sum(map(len, chunks))), 0
    for chunk in chunks:
        try:
            values[start : start + len(chunk)], unit = _spelled_numbers(chunk, mark, unit)
        except BadCell as error:
            raise BadCell(start + error.row, error.fault) from None
        start += len(chunk)
    return NumberColumn(values, mark, unit)


def is_meant_as_numbers(chunks: Chunks) -> bool:
    """Whether a column holds numbers. A few words among them are faults, not categories."""
    if not any(pa.types.is_string(chunk.type) for chunk in chunks):
        return not any(pa.types.is_temporal(chunk.type) for chunk in chunks)
    texts, counts = _sample(chunks)
    is_plain = _as_numpy(pc.match_substring_regex(texts, _PLAIN.format(mark="[.,]")))
    numbers, words, units = counts[is_plain].tolist(), 0, set()
    for text, count in zip(texts.filter(~is_plain).to_pylist(), counts[~is_plain], strict=True):
        amount = amount_in(text)
        if amount is None:
            words += count
        elif not np.isnan(amount.value(".")):
            numbers.append(count)
            units.add(amount.unit)
    if len(units - {""}) > 1 and len(numbers) <= _MOST_LABELS_WITH_UNITS:
        return False
    # "7 days" or "09:00" beside "never" is a category.
    is_bare = _as_numpy(pc.match_substring_regex(texts, r"^[^\pL:]*$")) | is_plain
    share_of_words = 0.5 if is_bare.sum() > 10 else 0.01
    return bool(numbers and words <= sum(numbers) * share_of_words)


def is_date(chunks: Chunks) -> bool:
    """Whether most cells are dates, with or without a time of day."""
    texts, counts = _sample(chunks)
    return bool(counts[_are_dates(texts)].sum() > counts.sum() / 2)


def as_text(chunks: Chunks) -> TextColumn:
    encoded = pc.dictionary_encode(_of_one_type(chunks)).combine_chunks()
    labels = encoded.dictionary.cast(pa.string())
    indices = encoded.indices
    if not pc.all(pc.string_is_ascii(labels), min_count=0).as_py():
        merged = pc.dictionary_encode(pa.array(map(composed, labels.to_pylist()), pa.string()))
        labels, indices = merged.dictionary, merged.indices.take(indices)
    order = pc.sort_indices(labels).to_numpy()
    ranks = np.full(len(order) + 1, -1, np.int32)
    ranks[order] = np.arange(len(order))
    return TextColumn(ranks[indices.fill_null(-1).to_numpy()], labels.take(order))


def exact_order(chunks: Chunks) -> np.ndarray | None:
    """Integers that sort as the cells do, if those are integers or times in ISO 8601."""
    if any(pa.types.is_floating(chunk.type) for chunk in chunks):
        return None
    cells = _of_one_type(chunks)
    if pa.types.is_temporal(cells.type):
        return cells.cast(pa.int32() if cells.type.bit_width == 32 else pa.int64()).to_numpy()
    kinds = [pa.int64()]
    if pa.types.is_string(cells.type):
        kinds += [pa.timestamp("ns"), pa.timestamp("ns", "UTC")]
    for kind in kinds:
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(kind).cast(pa.int64()).to_numpy()
    if pa.types.is_string(cells.type):
        parts = pc.extract_regex(cells, _PART_OF_A_YEAR)
        if not parts.null_count:
            year, part = (x.cast(pa.int64()).to_numpy() for x in parts.flatten())
            return 100 * year + part
    return None


def local_times(chunks: Chunks) -> np.ndarray:
    """The seconds of dates that are written as people write them.

    Refuses dates whose order depends on whether the day or the month comes first.
    """
    codes, labels = as_text(chunks)
    readings = _date_readings(labels)
    is_unread = np.isnan(readings[0])
    if is_unread.any():
        raise BadCell(int(is_unread[codes].argmax()), "is neither a number nor a time")
    for other in readings[1:]:
        differs = readings[0].argsort() != other.argsort()
        if differs.any():
            row = int((codes == readings[0].argsort()[differs.argmax()]).argmax())
            raise BadCell(row, "may have the day or the month first. Write it as 2024-12-31")
    return readings[0][codes]


def possible_times(chunks: Chunks) -> list[np.ndarray]:
    """For each way to read a column of dates, numbers that sort alike. Any other cell is NaN."""
    are_dates = [_are_dates(chunk) for chunk in chunks]
    dates = [chunk.filter(keeps) for chunk, keeps in zip(chunks, are_dates, strict=True)]
    if (exact := exact_order(dates)) is not None:
        readings = [exact]
    else:
        codes, labels = as_text(dates)
        readings = [reading[codes] for reading in _date_readings(labels)]
    times = np.full((len(readings), sum(map(len, chunks))), np.nan)
    times[:, np.concatenate(are_dates)] = readings
    return list(times)


def _are_dates(cells: pa.Array) -> np.ndarray:
    if pa.types.is_temporal(cells.type):
        return _as_numpy(cells.is_valid())
    return _as_numpy(pc.match_substring_regex(cells.cast(pa.string()), _DATE, ignore_case=True))


def _date_readings(labels: pa.Array) -> list[np.ndarray]:
    """The labels' seconds under each format that fits the most. NaN where it does not fit."""
    digits = pc.struct_field(pc.extract_regex(labels, _FRACTION_OF_A_SECOND), "digits")
    fractions = pc.binary_join_element_wise("0", digits.fill_null("0"), ".").cast(pa.float64())
    labels = pc.replace_substring_regex(labels, _FRACTION_OF_A_SECOND, r"\1")
    days = [day.replace("%Y", "%y") for day in _DAYS if "%d" in day and not day.startswith("%Y")]
    days += [*_DAYS, "%b-%y", "%b %y", ""]
    months = pc.utf8_slice_codeunits(labels, 0, 3)
    if len(pc.unique(pc.utf8_slice_codeunits(labels, -2))) >= len(pc.unique(months)):
        days += ["%b-%d", "%b %d"]  # Aug-24 may be a day, unless the months outnumber the numbers.
    readings = []
    for day in days:
        formats = [(day + hour).strip() for hour in _HOURS if day + hour]
        if all(pc.strptime(labels[:1], x, "s", error_is_null=True).null_count for x in formats):
            continue
        if day.startswith("%Y") and not re.match(r"\d{4}", labels[0].as_py()):
            continue  # strptime would take 01/06/25 for the year 1.
        times = pc.coalesce(*(pc.strptime(labels, x, "s", error_is_null=True) for x in formats))
        readings.append(
            times.cast(pa.int64()).to_numpy(zero_copy_only=False) + fractions.to_numpy()
        )
    fewest = min((np.isnan(x).sum() for x in readings), default=0)
    return [x for x in readings if np.isnan(x).sum() == fewest] or [np.full(len(labels), np.nan)]


def _cast_to_floats(cells: pa.Array) -> pa.Array | None:
    try:
        cells[:100].cast(pa.float64())  # Arrow goes through every cell before it fails.
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _column_mark(chunks: Chunks, dialect: Dialect) -> str:
    """The decimal mark on which the column and its file agree, or "" if they do not show one."""
    marks = {dialect.mark}
    for chunk in chunks:
        if dialect.is_mark_given or not pa.types.is_string(chunk.type):
            continue
        for mark in ".,":
            marked = pc.unique(chunk.filter(pc.match_substring(chunk, mark)))
            is_unsure = pc.match_substring_regex(marked, _MAY_BE_THOUSANDS)
            sure = marked.filter(pc.invert(is_unsure))[:_MARKED_CELLS_TO_JUDGE_BY]
            texts = sure.to_pylist() + marked.filter(is_unsure)[:1].to_pylist()
            marks |= marks_shown(texts, dialect.trusts_points)
    return sole_mark(marks)


def _spelled_numbers(cells: pa.Array, mark: str, unit: str) -> tuple[np.ndarray, str]:
    """The numbers of one chunk, and the unit that its column has shown so far."""
    if (plain := plain_numbers(cells, mark)) is not None:
        return plain.to_numpy(zero_copy_only=False), unit
    codes, labels = as_text([cells])
    is_plain = pc.match_substring_regex(labels, _PLAIN.format(mark=re.escape(mark)))
    bare = pc.replace_substring(pc.if_else(is_plain, labels, None), ",", ".")
    values = np.append(bare.cast(pa.float64()).to_numpy(zero_copy_only=False), np.nan)
    others = np.flatnonzero(~_as_numpy(is_plain))
    first_rows = np.full(len(labels) + 1, len(codes))
    np.minimum.at(first_rows, codes, np.arange(len(codes)))
    others = others[first_rows[others].argsort()]  # So that the first fault is the one named.
    for code, text in zip(others, labels.take(others).to_pylist(), strict=True):
        row = int(first_rows[code])
        amount = amount_in(text)
        if amount is None:
            raise BadCell(row, "is not a number")
        try:
            values[code] = amount.value(mark, unit)
        except NotANumber as error:
            raise BadCell(row, str(error)) from None
        unit = unit or amount.unit
    return values[codes], unit


def _sample(chunks: Chunks) -> tuple[pa.Array, np.ndarray]:
    """The different texts among filled cells from all over the column, and their counts."""
    stride = 1 + sum(len(chunk) - chunk.null_count for chunk in chunks) // _CELLS_TO_JUDGE_BY
    parts = [chunk.drop_null()[::stride].cast(pa.string()) for chunk in chunks]
    counted = pc.value_counts(pa.chunked_array(parts, pa.string()))
    return counted.field("values"), counted.field("counts").to_numpy()


def _of_one_type(chunks: Chunks) -> pa.ChunkedArray:
    if len({chunk.type for chunk in chunks}) == 1:
        return pa.chunked_array(chunks)
    return pa.chunked_array([chunk.cast(pa.string()) for chunk in chunks], pa.string())


def _as_numpy(booleans: pa.Array) -> np.ndarray:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)
