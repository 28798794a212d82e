"""Episodes from a CSV file with a row for each step."""

import collections
import csv
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.envs.arrays import MASK, nest_of
from qfleet.envs.spec import Spec
from qfleet.errors import InputError

_NOT_OBSERVED = ("episode", "step", "reward", "terminated", "truncated", "action_probability")
_TRUTH = {"true": "1", "false": "0"}
_MOST_TITLE_LINES = 20


class _Table:
    """Names are in lower case. A column with no name, such as pandas' index, is left out."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                lines = list(file)
            start, self._delimiter = _find_header(lines, path)
            reader = csv.reader(lines[start:], delimiter=self._delimiter, skipinitialspace=True)
            header, *self._rows = [
                (start + reader.line_num, x) for x in reader if "".join(x).strip()
            ]
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8. Save it as CSV UTF-8.") from None
        except (OSError, csv.Error) as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        self.path, self._names = path, [name.strip().lower() for name in header[1]]
        self.names = list(filter(None, self._names))
        for name in (x for x, count in collections.Counter(self.names).items() if count > 1):
            raise InputError(f"{path} has two columns named {name!r}. Rename one.")
        for line, row in self._rows:
            if "".join(row[len(self._names) :]).strip():
                raise InputError(f"{path}, line {line}, has more cells than the header.")
        self.lines = np.array([line for line, _ in self._rows])

    def text(self, name: str) -> list[str]:
        index = self._names.index(name)
        return ["".join(row[index : index + 1]).strip() for _, row in self._rows]

    def numbers(self, name: str) -> np.ndarray:
        cells = self.text(name)
        has_commas = self._delimiter != "," and any("," in cell for cell in cells)
        values = np.empty(len(cells))
        for index, cell in enumerate(cells):
            # A point beside decimal commas, or a comma in a file of commas, may mark thousands.
            is_unclear = ("." in cell and has_commas) or (
                self._delimiter == "," and re.search(r"[1-9]\d*,\d{3}$", cell)
            )
            try:
                values[index] = float(_TRUTH.get(cell.lower(), cell).replace(",", "."))
            except ValueError:
                values[index] = math.nan
            if is_unclear or not math.isfinite(values[index]):
                fault = "may hold a mark for thousands" if is_unclear else "is not a number"
                raise InputError(
                    f"{self.path}, line {self.lines[index]}: {name} is {cell!r}, which {fault}."
                )
        return values

    def array(self, names: list[str], shape: tuple[int, ...], what: str) -> np.ndarray:
        if len(names) != math.prod(shape):
            raise InputError(
                f"{self.path} needs {math.prod(shape)} columns for {what}, and has {len(names)}"
                f"{': ' * bool(names)}{', '.join(names[:20])}."
            )
        return np.stack(list(map(self.numbers, names)), axis=1).reshape(-1, *shape)

    def numbered(self, *stems: str) -> list[str]:
        """The columns `stem` or `stem_0`, `stem_1` and so on, in the order of their numbers."""
        pattern = re.compile(rf"(?:{'|'.join(map(re.escape, stems))})(?:[ _./\[]?(\d+)\]?)?")
        found = filter(None, map(pattern.fullmatch, self.names))
        return [match[0] for match in sorted(found, key=lambda match: int(match[1] or 0))]


def episodes_in_table(path: Path, spec: Spec) -> Iterator[dict[str, Any]]:
    """In Minari's form. Unless an episode terminated, its last row gives only an observation."""
    table = _Table(path)
    if not len(table.lines):
        return
    if not {"episode", "terminated", "truncated"} & set(table.names):
        raise InputError(
            f"{path} needs a column episode, terminated or truncated, to tell episodes apart."
        )
    actions = table.array(table.numbered("action"), spec.actions.shape, "the action")
    leaves, rewards = _observed(table, spec), table.numbers("reward")
    masks = None
    if spec.mask_source:
        names = table.numbered(MASK, spec.mask_key.lower())
        masks = table.array(names, (len(names) or spec.actions.count,), f"{MASK}_0 and so on")
    if spec.mask_source == "observation":
        leaves[(spec.mask_key,)] = masks
    terminated, truncated = (
        table.numbers(name) if name in table.names else np.zeros(len(rewards))
        for name in ("terminated", "truncated")
    )
    for rows in _rows_by_episode(table, (terminated != 0) | (truncated != 0)):
        shown = np.append(rows, rows[-1]) if terminated[rows[-1]] else rows
        if len(steps := shown[:-1]):
            yield {
                "observations": nest_of({path: x[shown] for path, x in leaves.items()}),
                "infos": {} if masks is None else {MASK: masks[shown]},
                **{"actions": actions[steps], "rewards": rewards[steps]},
                "terminations": terminated[steps],
            }


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    for index, delimiter in itertools.product(range(_MOST_TITLE_LINES), ",;\t"):
        cells = next(
            csv.reader(lines[index : index + 1], delimiter=delimiter, skipinitialspace=True), []
        )
        if "reward" in (cell.strip().lower() for cell in cells) and cells[1:]:
            return index, delimiter
    raise InputError(f"{path} has no header with the columns action and reward.")


def _observed(table: _Table, spec: Spec) -> dict[Any, Any]:
    """A Dict's fields are found by name. Otherwise the columns left over are taken in order."""
    if any(isinstance(key, str) for leaf in spec.leaves for key in leaf.path):
        names = {
            x: table.numbered(x.name.lower(), x.name.lower().partition("/")[2]) for x in spec.leaves
        }
        return {x.path: table.array(names[x], x.shape, x.name) for x in spec.leaves}
    known = {*_NOT_OBSERVED, *table.numbered("action"), *table.numbered(MASK)}
    sizes = [leaf.size for leaf in spec.leaves]
    whole = table.array(
        [x for x in table.names if x not in known], (sum(sizes),), "the observation"
    )
    ordered = sorted(spec.leaves, key=lambda leaf: leaf.path)
    parts = np.split(whole, np.cumsum([leaf.size for leaf in ordered[:-1]]).astype(int), axis=1)
    return {x.path: part.reshape(-1, *x.shape) for x, part in zip(ordered, parts, strict=True)}


def _rows_by_episode(table: _Table, ends: np.ndarray) -> Iterator[np.ndarray]:
    episodes = collections.defaultdict(list)
    for row, name in enumerate(
        table.text("episode") if "episode" in table.names else [""] * len(ends)
    ):
        episodes[name].append(row)
    steps = (
        table.numbers("step") if {"episode", "step"} <= set(table.names) else np.arange(len(ends))
    )
    for name, members in episodes.items():
        rows = np.array(members)[np.argsort(steps[members])]
        for repeated in rows[1:][np.diff(steps[rows]) == 0]:
            raise InputError(
                f"{table.path}, line {table.lines[repeated]}, repeats a step of episode {name!r}."
            )
        yield from np.split(rows, ends[rows[:-1]].nonzero()[0] + 1)
