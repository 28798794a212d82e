"""Sorts a table's rows into episodes, by the columns whose names have a meaning."""

import functools
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qfleet.data.log import Log
from qfleet.data.tables import Table
from qfleet.envs.adapting import numbered
from qfleet.envs.spec import Observation, Spec
from qfleet.errors import InputError, notify, unknown_name
from qfleet.settings.logs import IGNORE, ROLES


class Rows:
    """Arrays are sorted by episode and step. `order` gives the table's row for each place."""

    def __init__(self, source: Any, renamed: Mapping[str, Any]) -> None:
        names = {role: str(renamed.get(role, role)) for role in ROLES}
        as_text = {names[role].lower() for role in ("episode", "step", "action")}
        self.table = table = Table(source, names["reward"], as_text)
        self.roles = {role: found for role in ROLES if (found := table.find(names[role]))}
        is_whole = "action" in self.roles
        self.actions = (
            [self.roles["action"]] if is_whole else numbered(table.names, names["action"])
        )
        for role in ROLES:
            is_there = self.actions if role == "action" else role in self.roles
            if not is_there and (role in renamed or role in ("action", "reward")):
                raise InputError(
                    f"{table.name} has no header with a column {names[role]!r}. Its columns are "
                    f"{', '.join(table.names[:30])}. Name the one for {role} by "
                    f"--columns {role}=NAME."
                )
        if not len(table):
            raise InputError(f"{table.name} holds no episode: there is only a header.")
        if not self.roles.keys() & {"episode", "terminated", "truncated"}:
            raise InputError(
                f"{table.name} needs a column episode, terminated or truncated, to tell episodes "
                "apart. If it has another name, say so, as in --columns episode=customer."
            )
        taken = {*self.roles.values(), *self.actions}
        ignored = renamed.get(IGNORE, ())
        if not isinstance(ignored, list | tuple):
            ignored = [ignored] if table.find(str(ignored)) else str(ignored).split(",")
        taken |= {self.named(str(name).strip(), "columns") for name in ignored}
        self.others = [name for name in table.names if name not in taken]
        self._find_episodes()
        if (is_missing := np.isnan(self.rewards) & self.is_step).any():
            raise self.fault(self.roles["reward"], is_missing, "is not a number")
        self.rewards[~self.is_step] = 0

    def numbers(self, name: str) -> np.ndarray:
        return self.table.numbers(name)[self.order]

    def text(self, name: str) -> tuple[np.ndarray, Any]:
        codes, labels = self.table.text(name)
        return codes[self.order], labels

    def fault(self, name: str, is_bad: np.ndarray, fault: str) -> InputError:
        return self.table.fault(name, self.order[is_bad].min(), fault)

    def warn_of_misspellings(self, name: str, codes: np.ndarray, labels: Sequence[str]) -> None:
        """They may be one value that was typed in two ways, or truly two."""
        first: dict[str, str] = {}
        for code, label in enumerate(labels):
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            if (other := first.setdefault(plain, label)) != label:
                fault = self.fault(name, codes == code, f"counts as another value than {other!r}")
                notify(f"{fault} If they are one, spell them alike.")
                return

    def named(self, name: str, setting: str) -> str:
        if not (found := self.table.find(name)):
            raise unknown_name(f"column of {self.table.name} in {setting}:", name, self.table.names)
        return found

    def as_log(self, spec: Spec, observations: Observation, actions: np.ndarray) -> Log:
        has_last = ~self.is_step[self.starts[1:] - 1]
        episodes = self.starts, self.terminated, has_last, self._ids
        log = Log(spec, observations, actions, self.rewards, *episodes, self.probabilities)
        return log if log.steps.all() else log.only(log.steps.nonzero()[0])

    @functools.cached_property
    def probabilities(self) -> np.ndarray | None:
        """None unless every step has one."""
        if not (name := self.roles.get("action_probability")):
            return None
        values = np.where(self.is_step, self.numbers(name), 1)
        if (is_bad := (values <= 0) | (values > 1 + 1e-6)).any():
            raise self.fault(name, is_bad, "is no probability of an action that was taken")
        return None if np.isnan(values).any() else values.astype(np.float32)

    def _find_episodes(self) -> None:
        table, roles = self.table, self.roles
        if "episode" in roles:
            episodes, labels = table.text(roles["episode"])
            if (episodes < 0).any():
                raise table.fault(roles["episode"], int(episodes.argmin()), "names no episode")
            ids = np.fromiter((zlib.crc32(x.encode()) for x in labels.to_pylist()), np.uint32)
        else:
            ids = np.arange(len(table.part_starts) - 1, dtype=np.uint32)
            episodes = np.repeat(ids, np.diff(table.part_starts))
        self.order = self._sorted(episodes)
        episodes = episodes[self.order]
        terminated, truncated = (
            table.flags(roles[role])[self.order] if role in roles else np.zeros(len(table), bool)
            for role in ("terminated", "truncated")
        )
        is_last_of_name = np.append(episodes[1:] != episodes[:-1], True)
        self.rewards = self.numbers(roles["reward"])
        # A row with neither action nor reward shows where the step before it led.
        self.is_step = ~np.isnan(self.rewards)
        if not self.is_step.all():
            is_end = is_last_of_name | terminated | truncated
            is_end[1:] |= (terminated | truncated)[:-1] & ~is_last_of_name[:-1]
            self.is_step |= ~is_end | (self.text(self.actions[0])[0] >= 0)
            for flags in (terminated, truncated):
                moves = flags[:-1] & ~self.is_step[1:] & ~is_last_of_name[:-1]
                flags[:-1] &= ~moves
                flags[1:] |= moves
        ends = (is_last_of_name | terminated | truncated).nonzero()[0]
        self.starts, self.terminated = np.append(0, ends + 1), terminated[ends]
        self._ids = ids[episodes[ends]] if "episode" in roles else np.arange(len(ends), dtype="u4")

    def _sorted(self, episodes: np.ndarray) -> np.ndarray:
        table = self.table
        if not {"episode", "step"} <= self.roles.keys():
            return np.argsort(episodes, kind="stable")
        steps = table.order(self.roles["step"])
        span = float(steps.max()) - float(steps.min())
        if steps.dtype.kind == "f" or span * len(steps) > 2**62:
            steps = np.unique(steps, return_inverse=True)[1]
        steps = (steps - steps.min()).astype(np.int64)
        keys = episodes * (steps.max() + 1) + steps
        order = np.argsort(keys)
        if len(repeats := (np.diff(keys[order]) == 0).nonzero()[0]):
            first, second = sorted(order[repeats[0] :][:2])
            codes, labels = table.text(self.roles["episode"])
            raise InputError(
                f"{table.place(second)}, repeats a step of episode "
                f"{labels[codes[second]].as_py()!r}: it has the same {self.roles['step']} as "
                f"{table.place(first)}."
            )
        return order
