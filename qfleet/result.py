"""What the public functions give back: a `Result` of training, a `Report`, and a `Readout`."""

import array
import dataclasses
import functools
import html
import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet.config.settings import Config

if TYPE_CHECKING:
    import numpy as np

    from qfleet.policy.loading import Policy

# For each policy that came from a `Result`, the settings of its run, so that it can stand for it.
_configs: "weakref.WeakKeyDictionary[Policy, Config]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """A finished run: where it is, how it ended, its metrics and its policy.

    It can be given wherever the path of a run can. `metrics` and `policy` are read from the run's
    directory when they are first used.
    """

    run_dir: Path
    summary: dict[str, Any]  # As in summary.json.
    # The resolved settings. Unlike config.toml, it holds the classes and lambdas that were given.
    config: Config = dataclasses.field(compare=False)

    @functools.cached_property
    def metrics(self) -> "dict[str, np.ndarray]":
        """The rows of metrics.jsonl as columns by name, with NaN where a row has no value.

        `pandas.DataFrame(result.metrics)` takes it as it is.
        """
        import numpy as np

        from qfleet.runs.directory import RunDirectory
        from qfleet.runs.metrics import is_row, read_rows

        columns: dict[str, array.array[float]] = {}
        rows = filter(is_row, read_rows(RunDirectory(self.run_dir).metrics))
        for earlier_rows, row in enumerate(rows):
            row.pop("format_version", None)
            for name in row:
                if name not in columns:
                    columns[name] = array.array("d", [math.nan] * earlier_rows)
            for name, column in columns.items():
                value = row.get(name)
                column.append(value if isinstance(value, int | float) else math.nan)
        return {name: np.array(column) for name, column in columns.items()}

    @functools.cached_property
    def policy(self) -> "Policy":
        """The kept policy, as `qfleet.load` gives it. An own torso or agent is passed for you."""
        from qfleet.policy.loading import load

        policy = load(self.run_dir, **network_code(self.config))
        _configs[policy] = self.config
        return policy

    def __fspath__(self) -> str:
        return os.fspath(self.run_dir)

    def __repr__(self) -> str:
        entries = [f"{name!r}: {self.summary[name]}" for name in ("env_steps", "eval_return")]
        return f"Result(run_dir={str(self.run_dir)!r}, summary={{{', '.join(entries)}, ...}})"

    def _repr_html_(self) -> str:
        from qfleet.reporting.pages import render
        from qfleet.reporting.report.standing import answer_of, basis_of, score_table

        answer, table = answer_of(self.summary), score_table(self.summary)
        notes = [" ".join(basis_of(self.summary)), *self.summary.get("advice", ())]
        notes.append(f"Run directory: {self.run_dir}")
        return render("readout.html", title=answer.sentence, tables=[table], notes=notes)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what was read on first use. A policy holds compiled functions."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


class Readout(dict[str, Any]):
    """What a command prints, as data and as text.

    It is a dict of the command's JSON, and `print` shows the command's text. So does a notebook,
    unless there are `tables`, which it shows with their notes.
    """

    def __init__(self, entries: Mapping[str, Any], text: str, tables: Any = None) -> None:
        super().__init__(entries)
        self._text = text
        self._tables = tables

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str | None:
        if self._tables is None:
            return None
        from qfleet.reporting.pages import render

        tables, notes = self._tables
        return render("readout.html", title="", tables=tables, notes=notes)


@dataclasses.dataclass(frozen=True)
class Report:
    """A report that has been written. It stands for its `path`, and a notebook shows the page."""

    path: Path
    answer: str  # The sentence with which it opens.

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text("utf-8"))
        style = "width: 100%; height: 45rem; border: 0"
        return (
            f'<div><iframe title="Report" sandbox style="{style}" srcdoc="{page}"></iframe></div>'
        )


def config_behind(policy: "Policy") -> Config | None:
    """The settings of the `Result` that gave this policy, if one did."""
    return _configs.get(policy)


def network_code(config: Config) -> dict[str, Any]:
    """The `torso` and `agent` with which a run's policy is loaded, since no file may name them."""
    return {"torso": config.torso if config.has_own_torso else None, "agent": config.agent}
