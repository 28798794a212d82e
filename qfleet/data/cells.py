"""Reads a column of cells as numbers, text or times. Each function takes an Arrow array."""

import contextlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NO_NUMBER = pa.array(["na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-", "?"])
_TRUTH = {"true": "1", "false": "0"}
_NUMBER = r"^[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity)$"
# With a currency, a percent sign or marks for thousands too: meant as a number, but not read.
_LIKE_A_NUMBER = r"^[-+(]?[$€£]? ?[-+]?\d+([ ,.'\x{a0}\x{202f}]\d{3})*([.,]\d+)?\pZ?[%$€£)]?$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_DAYS = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d", "%Y-%m-%d")
_DAYS += ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y")  # type: ignore[assignment]
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class BadCell(Exception):
    def __init__(self, row: int, fault: str) -> None:
        self.row, self.fault = row, fault


class Text(NamedTuple):
    codes: np.ndarray  # Each row's index among the labels, or -1 if it is empty.
    labels: pa.Array  # Sorted, so that the order of rows changes nothing.


def trimmed(cells: pa.Array) -> pa.Array:
    """With null for an empty cell."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def plain_numbers(cells: pa.Array, mark: str) -> pa.Array | None:
    """The quick way, if each cell is a number with the file's decimal `mark`."""
    if mark != "." and pa.types.is_string(cells.type):
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return cells.slice(0, 100).cast(pa.float64(), False) and cells.cast(pa.float64(), False)
    return None


def as_numbers(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    """With NaN for an empty cell. `mark` is the file's decimal mark, or "" if that is unclear."""
    if (plain := plain_numbers(cells, mark)) is not None and (mark or not _has(cells, ",")):
        return plain.to_numpy()
    spelled = _spelled_plainly(cells)
    is_number = pc.match_substring_regex(spelled, _NUMBER)
    is_like = pc.match_substring_regex(spelled, _LIKE_A_NUMBER)
    if (row := pc.index(is_number, False).as_py()) >= 0:
        is_grouped = is_like[row].as_py() and spelled[row].as_py()[-1].isdigit()
        is_grouped = is_grouped and spelled[row].as_py().lstrip("+-")[0].isdigit()
        raise BadCell(row, "may hold a mark for thousands" if is_grouped else "is not a number")
    for other in ".,".replace(mark, "") if mark else ".":
        has_other = pc.match_substring(spelled, other)
        is_grouped = pc.and_(has_other, pc.match_substring_regex(spelled, _THOUSANDS))
        is_only_mark = not _has(spelled, ".,".replace(other, ""))
        is_decimal = is_only_mark and pc.sum(has_other).as_py() != pc.sum(is_grouped).as_py()
        if (row := pc.index(is_grouped, True).as_py()) >= 0 and not is_decimal:
            raise BadCell(row, "may hold a mark for thousands")
    return pc.replace_substring(spelled, ",", ".").cast(pa.float64()).to_numpy()


def is_meant_as_numbers(cells: pa.ChunkedArray, mark: str) -> bool:
    """Also with a few words among them, which are then faults and not categories."""
    if plain_numbers(cells, mark) is not None:
        return True
    if not pa.types.is_string(cells.type):
        return False
    counted = pc.value_counts(cells)
    spelled, counts = _spelled_plainly(counted.field("values")), counted.field("counts").to_numpy()
    is_like = pc.match_substring_regex(spelled, f"{_NUMBER}|{_LIKE_A_NUMBER}")
    numbers, words = (counts[_flags(x)] for x in (is_like, pc.invert(is_like)))
    is_stray = words.sum() <= numbers.sum() * (0.5 if len(numbers) > 10 else 0.01)
    return bool(len(numbers) and is_stray)


def as_text(cells: pa.ChunkedArray) -> Text:
    encoded = pc.dictionary_encode(cells).combine_chunks()
    labels = encoded.dictionary.cast(pa.string())
    order = pc.sort_indices(labels).to_numpy()
    ranks = np.full(len(order) + 1, -1, np.int32)
    ranks[order] = np.arange(len(order))
    return Text(ranks[encoded.indices.fill_null(-1).to_numpy()], labels.take(order))


def as_order(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    """Numbers that sort as the cells do, which are numbers or times. None may be empty."""
    if pa.types.is_temporal(cells.type):
        return cells.cast(pa.int32() if cells.type.bit_width == 32 else pa.int64()).to_numpy()
    kinds = [pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")]
    for kind in kinds if pa.types.is_string(cells.type) else kinds[:1]:
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(kind).cast(pa.int64()).to_numpy()
    if is_meant_as_numbers(cells, mark):
        return as_numbers(cells, mark)
    codes, labels = as_text(cells)
    return _local_times(labels, codes)[codes]


def _local_times(labels: pa.Array, codes: np.ndarray) -> np.ndarray:
    """Refuses dates whose order depends on whether the day or the month comes first."""
    readings, most_read = [], np.zeros(len(labels), bool)
    for day in (*_DAYS, *(x.replace("%Y", "%y") for x in _DAYS if x[:2] != "%Y"), ""):
        formats = [(day + hour).strip() for hour in _HOURS if day + hour]
        if all(pc.strptime(labels[:1], x, "s", error_is_null=True).null_count for x in formats):
            continue
        times = pc.coalesce(*(pc.strptime(labels, x, "s", error_is_null=True) for x in formats))
        most_read = max(most_read, _flags(times.is_valid()), key=np.sum)
        if not times.null_count:
            readings.append(times.cast(pa.int64()).to_numpy())
    if not readings:
        raise BadCell(int(most_read[codes].argmin()), "is neither a number nor a time")
    for other in readings[1:]:
        if (differs := readings[0].argsort() != other.argsort()).any():
            row = int((codes == readings[0].argsort()[differs.argmax()]).argmax())
            raise BadCell(row, "may have the day or the month first. Write it as 2024-12-31")
    return readings[0]


def _spelled_plainly(cells: pa.Array) -> pa.Array:
    cells = pc.replace_substring(pc.utf8_lower(cells.cast(pa.string())), "\N{MINUS SIGN}", "-")
    for word, digit in _TRUTH.items():
        cells = pc.if_else(pc.equal(cells, word), digit, cells)
    return pc.if_else(pc.is_in(cells, _NO_NUMBER), None, cells)


def _has(cells: pa.Array, mark: str) -> bool:
    return pa.types.is_string(cells.type) and bool(pc.any(pc.match_substring(cells, mark)).as_py())


def _flags(booleans: pa.Array) -> np.ndarray:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)
