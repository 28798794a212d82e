"""What one cell of a table means: a label, a number, or nothing.

Training and a loaded policy both read cells here, so that they cannot disagree. It needs no Arrow.
"""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

# In a column of numbers these are empty. In a column of text they are labels like any other.
NO_NUMBER = frozenset(
    {"na", "n/a", "n.a.", "nat", "<na>", "null", "none", "\\n", "?"}
    | {"nan", "+nan", "-nan", "nan(ind)", "-nan(ind)"}
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "#n/a", "#div/0!", "#value!", "#num!"}
)
EMAIL_ADDRESS = re.compile(r"[^\s@]@[\w-]+\.[^\W\d]")
LARGEST = float(np.finfo(np.float32).max)
_WORDS = {"true": 1.0, "false": 0.0}
_WORDS |= {sign + x: float(sign + x) for sign in ("", "+", "-") for x in ("inf", "infinity")}
_FLAG_WORDS = dict.fromkeys(["yes", "y", "t"], True) | dict.fromkeys(["no", "n", "f"], False)
_TYPOGRAPHY = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | {chr(ord(x) + 0xFEE0): x for x in "0123456789.,+-%"}  # Their full-width forms.
)

_CURRENCY = (
    r"(?:us|ca|au|nz|hk|[acrs])?\$|[€£¥₹₩₽₺₪฿¢]|kr\.?|zł|kč|usd|eur|gbp|jpy|cny|rmb|inr|chf|cad|aud"
    r"|nzd|hkd|sgd|sek|nok|dkk|pln|czk|huf|ron|rub|try|brl|mxn|zar|krw|aed|sar|ils|idr|thb"
)
_MEASURE = r"[mk]?g|lbs?|[mck]?m|km/h|mph|m?l|m?s|sec|min|h|days?|[km]?wh?|[kmg]b|°[cf]"
_AMOUNT = re.compile(
    rf"(?P<lead>[-+( ]{{0,3}})(?:(?P<before>{_CURRENCY})(?P<middle>[-+( ]*))?"
    r"(?P<digits>[.,]?\d(?:[\d.,' _]*\d)?[.,]?)(?P<exponent>e[-+]?\d{1,4})?"
    rf"(?: ?(?P<after>{_CURRENCY}|%|°[cf]?)| (?P<measure>{_MEASURE}))?(?P<tail> ?\))?"
)
_ACCOUNTANTS_ZERO = re.compile(rf"(?:{_CURRENCY}) *-|- *(?:{_CURRENCY})")
_SIGNS = {"": 1, "+": 1, "-": -1, "()": -1}
_SYMBOLS = {"usd": "$", "us$": "$", "eur": "€", "gbp": "£", "day": "days", "lb": "lbs", "sec": "s"}
# For each decimal mark: digits in groups of three, or of two and three as in India.
_GROUPED = {
    ".": re.compile(r"[1-9]\d{0,2}(?:([,' _])\d{3}(?:\1\d{3})*|(?:,\d\d)+,\d{3})(?:\.\d*)?"),
    ",": re.compile(r"[1-9]\d{0,2}([.' _])\d{3}(?:\1\d{3})*(?:,\d*)?"),
}
_UNGROUPED = {".": re.compile(r"\d*\.?\d*"), ",": re.compile(r"\d*,?\d*")}

# As Python, pandas and Excel write a duration or a time of day, and then as ISO 8601 does.
_DURATIONS = (
    re.compile(
        r"(?:(?P<d>-?\d+) days?,? \+?|(?P<sign>-))?(?P<h>\d+):(?P<m>[0-5]\d):(?P<s>[0-5]\d(\.\d+)?)"
    ),
    re.compile(r"(?P<h>[01]?\d|2[0-3]):(?P<m>[0-5]\d)"),
    re.compile(
        r"(?P<sign>-)?p(?:(?P<d>\d+)d)?t(?=\d)"
        r"(?:(?P<h>\d+)h)?(?:(?P<m>\d+)m)?(?:(?P<s>\d+(\.\d+)?)s)?"
    ),
)
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_LONGEST_NUMBER = 400  # Characters.


class NotANumber(ValueError):
    """Its text ends a sentence that starts with the cell: "which is not a number"."""


class Amount(NamedTuple):
    """A number that was written as text. NaN stands for an empty cell."""

    readings: dict[str, float]  # Its value under each decimal mark that it can be read with.
    unit: str = ""

    def value(self, mark: str, unit: str = "") -> float:
        """`mark` is the column's decimal mark and `unit` its unit, or "" where not known."""
        if unit and self.unit and self.unit != unit:
            raise NotANumber(f"is in {self.unit}, while the column is in {unit}")
        values = self.readings
        if self.is_ambiguous and not mark:
            raise NotANumber(
                f"may hold a mark for thousands: it is {values['.']:g} with --columns "
                f"decimal_mark=point, and {values[',']:g} with decimal_mark=comma"
            )
        return values[mark] if mark in values else next(iter(values.values()))

    @property
    def is_ambiguous(self) -> bool:
        return len(self.readings) == 2 and abs(self.readings["."] - self.readings[","]) > 0


def name_key(name: object) -> str:
    """What two spellings of a column's name have in common."""
    return composed(" ".join(str(name).split())).lower()


def words_of(name: str) -> str:
    """A column's name in lower case, with spaces between its words: "order date" for OrderDate."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_./-]+", " ", name).lower().strip()


def composed(text: str) -> str:
    """With each accent joined to its letter. macOS may write the two apart, and they look alike."""
    return unicodedata.normalize("NFC", text)


def is_empty(cell: Any) -> bool:
    """None, blank text, or the missing value of NumPy or pandas."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or str(cell).lower() in ("nan", "<na>", "nat")


def text_of(cell: Any) -> str | None:
    """The cell as a CSV file would hold it. None if it is empty."""
    if is_empty(cell):
        return None
    if isinstance(cell, bytes):
        return cell.hex()
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim):
        return "|".join(text_of(item) or "" for item in cell) or None
    if isinstance(cell, float | np.floating):
        return str(cell).removesuffix(".0")
    return composed(str(cell).strip())


def shown(cell: Any) -> str:
    """The cell for a message."""
    text = text_of(cell) or ""
    return "an e-mail address" if EMAIL_ADDRESS.search(text) else repr(text[:80])


def amount_in(text: str) -> Amount | None:
    """None if the text is no number, amount, truth value or duration."""
    text = " ".join(text.lower().translate(_TYPOGRAPHY).split())
    if not text or text in NO_NUMBER:
        return _under_either_mark(math.nan)
    if text in _WORDS:
        return _under_either_mark(_WORDS[text])
    if len(text) > _LONGEST_NUMBER:
        return None
    if match := _AMOUNT.fullmatch(text):
        return _amount(match.groupdict(""))
    if _ACCOUNTANTS_ZERO.fullmatch(text):
        return _under_either_mark(0.0)
    for pattern in _DURATIONS:
        if match := pattern.fullmatch(text):
            parts = match.groupdict()
            seconds = sum(float(parts.get(key) or 0) * size for key, size in _SECONDS.items())
            return _under_either_mark(-seconds if parts.get("sign") else seconds)
    return None


def marks_shown(texts: Iterable[str], trusts_points: bool) -> set[str]:
    """The decimal marks of the numbers that can be read in only one way.

    With `trusts_points`, 1.195 shows a decimal point too.
    """
    marks: set[str] = set()
    for text in texts:
        if ("." not in text and "," not in text) or not (amount := amount_in(text)):
            continue
        if len(amount.readings) == 1:
            marks.update(amount.readings)
        elif trusts_points and amount.is_ambiguous and "," not in text:
            marks.add(".")
    return marks


def sole_mark(marks: Iterable[str]) -> str:
    """The one decimal mark among them, or "" if there are both or neither."""
    known = set(marks) - {""}
    return known.pop() if len(known) == 1 else ""


def number_of(cell: Any, mark: str = "", unit: str = "") -> float:
    """The number in a cell of any type. `mark` and `unit` are its column's, if they are known."""
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if isinstance(cell, np.timedelta64):
        return float(cell / np.timedelta64(1, "s"))
    if not isinstance(cell, str | datetime.time):
        try:
            return float(cell)
        except OverflowError:
            return math.inf
        except (TypeError, ValueError):
            cell = text_of(cell) or ""
    text = str(cell)
    if not (amount := amount_in(text)):
        raise NotANumber("is not a number")
    if amount.is_ambiguous and not mark:
        mark = sole_mark(marks_shown([text], trusts_points=True))
    return amount.value(mark, unit)


def flag_of(text: str, if_empty: bool) -> bool | None:
    """None if the text is neither true nor false."""
    if not (amount := amount_in(text)):
        return _FLAG_WORDS.get(text.lower())
    if math.isnan(value := amount.value(".")):
        return if_empty
    return bool(value) if value in (0, 1) and not amount.unit else None


def _under_either_mark(value: float) -> Amount:
    return Amount({".": value, ",": value})


def _amount(parts: dict[str, str]) -> Amount | None:
    sign = _SIGNS.get((parts["lead"] + parts["middle"] + parts["tail"]).replace(" ", ""))
    units = [parts[key] for key in ("before", "after", "measure") if parts[key]]
    if sign is None or len(units) > 1:
        return None
    unit = _SYMBOLS.get(units[0], units[0]) if units else ""
    digits, exponent = parts["digits"], int(parts["exponent"][1:] or 0)
    if unit == "%":
        exponent -= 2
    readings = {}
    for mark in ".,":
        is_grouped = not parts["exponent"] and _GROUPED[mark].fullmatch(digits)
        if is_grouped or _UNGROUPED[mark].fullmatch(digits):
            whole, _, fraction = digits.partition(mark)
            whole = "".join(filter(str.isdecimal, whole))
            readings[mark] = sign * float(f"{whole}.{fraction}e{exponent}")
    return Amount(readings, unit) if readings else None
