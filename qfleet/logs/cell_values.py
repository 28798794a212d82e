"""What one cell of a table means: a label, a number, a flag, an action, or nothing.

Training and a loaded policy both read cells here, so that they cannot disagree. It needs no Arrow.
"""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import SpecError
from qfleet.envs.table_columns import Column
from qfleet.logs.table_layout import spell_columns, spell_entry

# Spellings of an empty cell in a column of numbers. Among text they are labels like any other.
NO_NUMBER = frozenset(
    {"na", "n/a", "n.a.", "nat", "<na>", "null", "none", "\\n", "?"}
    | {"nan", "+nan", "-nan", "nan(ind)", "-nan(ind)"}
    | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "#n/a", "#div/0!", "#value!", "#num!"}
)
EMAIL_ADDRESS = re.compile(r"[^\s@]@[\w-]+\.[^\W\d]")
LARGEST = float(np.finfo(np.float32).max)
_INFINITIES = ("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity")
_WORDS = {"true": 1.0, "false": 0.0} | {word: float(word) for word in _INFINITIES}
_FLAG_WORDS = {"yes": True, "y": True, "t": True, "no": False, "n": False, "f": False}
_FLAGS_IN_A_LIST = ("0", "1", "0.0", "1.0", "false", "true")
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

# A duration or a time of day, as Python, pandas and Excel write it, and then as ISO 8601 does.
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
    """A cell cannot be read as a number.

    The message ends a sentence that starts with the cell, as "is not a number" does.
    """


class Amount(NamedTuple):
    """A number that was written as text. NaN stands for an empty cell."""

    readings: dict[str, float]  # Its value under each decimal mark that it can be read with.
    unit: str = ""

    def value(self, mark: str, unit: str = "") -> float:
        """The number, given its column's decimal mark and unit, each "" where not known."""
        if unit and self.unit and self.unit != unit:
            raise NotANumber(f"is in {self.unit}, while the column is in {unit}")
        values = self.readings
        if self.is_ambiguous and not mark:
            raise NotANumber(
                f"may hold a mark for thousands: it is {values['.']:g} with "
                f"{spell_columns(decimal_mark='point')}, and {values[',']:g} with "
                f"{spell_entry('decimal_mark', 'comma')}"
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
    """The text with each accent joined to its letter, since macOS may write the two apart."""
    return unicodedata.normalize("NFC", text)


def is_empty(cell: Any) -> bool:
    """Whether a cell is None, blank text, or the missing value of NumPy or pandas."""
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


def quoted(cell: Any) -> str:
    """The cell as a message shows it: short, and never an e-mail address."""
    text = text_of(cell) or ""
    return "an e-mail address" if EMAIL_ADDRESS.search(text) else repr(text[:80])


def amount_in(text: str) -> Amount | None:
    """The number, amount, truth value or duration in a text, or None if it holds none."""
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
        if "." not in text and "," not in text:
            continue
        amount = amount_in(text)
        if amount is None:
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
    amount = amount_in(text)
    if amount is None:
        raise NotANumber("is not a number")
    if amount.is_ambiguous and not mark:
        mark = sole_mark(marks_shown([text], trusts_points=True))
    return amount.value(mark, unit)


def flag_of(text: str, if_empty: bool) -> bool | None:
    """The truth value in a text, or None if it is neither true nor false."""
    amount = amount_in(text)
    if amount is None:
        return _FLAG_WORDS.get(text.lower())
    value = amount.value(".")
    if math.isnan(value):
        return if_empty
    return bool(value) if value in (0, 1) and not amount.unit else None


def label_index(cell: Any, column: Column) -> float:
    """The index of a cell among its column's labels. NaN if it is empty, or none of them."""
    text = text_of(cell)
    if text is None:
        return math.nan
    # A file may spell 1.0 either way, and a truth value in any letter case.
    spellings = [str(cell).strip(), text]
    if isinstance(cell, bool | np.bool_):
        spellings += [text.lower(), text.upper()]
    for spelling in spellings:
        if spelling in column.label_indices:
            return column.label_indices[spelling]
    return math.nan


def action_index(spelling: Any, actions: Actions) -> Any:
    """The index of an action as a log spells it, or -1 if it is none of the actions."""
    if actions.dtype == "str" and not actions.shape:
        if str(spelling) in actions.labels:
            return actions.labels.index(str(spelling))
        labels, text = list(map(composed, actions.labels)), composed(str(spelling))
        return labels.index(text) if text in labels else -1
    try:
        own = np.array(spelling, str if actions.dtype == "str" else np.float64)
        if actions.labels and actions.table.dtype.kind == "f":
            # A price may have been through float32 in one log, and not in another.
            values = np.unique(actions.table)
            nearest = values[abs(own[..., None] - values).argmin(axis=-1)]
            own = np.where(np.isclose(own, nearest, rtol=1e-7, atol=0), nearest, own)
        return actions.encode(own.reshape(1, *actions.shape))[0]
    except (SpecError, ValueError):
        return np.full(actions.exists.shape[:-1], -1)


def listed_items(cell: Any, actions: Actions) -> list[str]:
    """The items of a cell that is a list, or text such as "a|b" or "[0, 2]"."""
    if not isinstance(cell, str):
        return list(map(str, cell if isinstance(cell, set) else np.ravel(cell).tolist()))
    inner = cell.strip().strip("[](){}")
    if inner in actions.labels:
        return [inner]
    separator = next((mark for mark in "|;," if mark in inner), None)
    in_quotes = re.findall(r"""['"]([^'"]+)['"]""", inner)
    return in_quotes or [item.strip() for item in inner.split(separator) if item.strip()]


def are_flags(items: list[str], actions: Actions) -> bool:
    """Whether a cell's items can be a flag for each action."""
    return len(items) == actions.count and all(item.lower() in _FLAGS_IN_A_LIST for item in items)


def action_mask_of(items: list[str], actions: Actions, as_flags: bool) -> np.ndarray:
    """Which actions a cell's items allow, read as flags or else as a list of actions."""
    if as_flags:
        return np.array([flag_of(item, if_empty=True) for item in items])
    return np.isin(np.arange(actions.count), [action_index(item, actions) for item in items])


def _under_either_mark(value: float) -> Amount:
    return Amount({".": value, ",": value})


def _amount(parts: dict[str, str]) -> Amount | None:
    """The amount in the groups of `_AMOUNT`, or None if they do not fit together."""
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
