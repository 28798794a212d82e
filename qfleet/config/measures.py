"""The texts of `measures` and `limits`, parsed: which numbers of `info` they name, and bound."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from qfleet.errors import InputError, display_value

MOST_QUANTITIES = 32
_QUANTITY = re.compile(r"\s*([^/<>=≤≥]*[^/<>=≤≥\s])\s*(?:/\s*([^/<>=≤≥]*[^/<>=≤≥\s])\s*)?")
_LIMIT = re.compile(r"(.*?)([<>]=?|[≤≥])\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)\s*(%?)\s*")


class Quantity(NamedTuple):
    """A measure: a number of `info` that is summed over an episode, or the ratio of two such."""

    key: str
    per: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Quantity":
        found = _QUANTITY.fullmatch(text)
        if not found:
            raise InputError(
                f"The measure {display_value(text)} must be a name in info, or the ratio of two, "
                'such as "lost/demand". A bound belongs in limits.'
            )
        return cls(*found.groups())

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,) if self.per is None else (self.key, self.per)

    @property
    def name(self) -> str:
        return "/".join(self.keys)


class Limit(NamedTuple):
    """A bound on the mean of a measure."""

    quantity: Quantity
    sign: int  # 1 for an upper bound, and -1 for a lower one.
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Limit":
        found = _LIMIT.fullmatch(text)
        if not (found and _QUANTITY.fullmatch(found[1])):
            raise InputError(
                f"The limit {display_value(text)} must be a measure, then <= or >=, and then a "
                'number, such as "lost/demand<=0.02". In a shell it needs those quotes.'
            )
        quantity, relation, number, percent = found.groups()
        bound = float(number) / (100 if percent else 1)
        return cls(Quantity.parse(quantity), 1 if relation[0] in "<≤" else -1, bound)

    @property
    def name(self) -> str:
        return f"{self.quantity.name}{'<=' if self.sign > 0 else '>='}{self.bound:.12g}"

    def excess(self, value: float) -> float:
        """How far a value is on the wrong side. It is negative on the right one."""
        return self.sign * (value - self.bound)


class Watched(NamedTuple):
    """All that a run measures. What a limit bounds comes first."""

    quantities: tuple[Quantity, ...] = ()
    limits: tuple[Limit, ...] = ()

    @classmethod
    def parse(cls, measures: Iterable[str], limits: Iterable[str]) -> "Watched":
        bounds = tuple(dict.fromkeys(map(Limit.parse, limits)))
        quantities = dict.fromkeys([*(x.quantity for x in bounds), *map(Quantity.parse, measures)])
        if max(len(quantities), len(bounds)) > MOST_QUANTITIES:
            raise InputError(
                f"A run may have up to {MOST_QUANTITIES} measures, and as many limits."
            )
        return cls(tuple(quantities), bounds)

    @property
    def keys(self) -> tuple[str, ...]:
        """The names that are read from each step's info."""
        return tuple(dict.fromkeys(key for each in self.quantities for key in each.keys))
