"""How often the interval of `eval --data` holds the true return, beside d3rlpy's FQE."""

from functools import partial

import numpy as np

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite

PROBLEMS = {"inventory": "Inventory", "admission": "Admission to a queue"}
LOGS, LOGS_FOR_THE_PEER = 26, 5


def ours(problem: str, seed: int) -> Figures:
    return harness.probe(harness.PYTHON, f"intervals {problem}", seed)


def peer(problem: str, seed: int) -> Figures:
    """On the log that `ours` has just written."""
    return harness.peer("d3rlpy", f"fqe_d3rlpy {harness.RUNS}/intervals/{problem}-{seed}.csv", seed)


def column(figures: Figures, theirs: Figures) -> dict[str, str]:
    true, logged = np.array(figures["true"]), np.array(figures["logged_return"])
    low, high = np.array([x or [np.nan] * 2 for x in figures["interval"]]).T
    errors = abs(np.array(figures["estimate"], float) - true)
    is_above = low > np.array(figures["logged_interval"])[:, 1]
    few = len(theirs["estimate"])

    def share(x: np.ndarray) -> str:
        return f"{np.nanmedian(x / abs(true[: len(x)])):.1%}"

    return {
        "The interval holds the true return": f"{((low <= true) & (true <= high)).sum()} of {LOGS}",
        "It lies above the logger's own": f"{is_above.sum()} of {LOGS}",
        "The data cannot tell": f"{np.isnan(low).sum()} of {LOGS}",
        "The policy's true lead over the logger": share(true - logged),
        "The interval's whole width": share(high - low),
        "The estimate's error": share(errors),
        f"The same, on the first {few} logs": share(errors[:few]),
        "The error of d3rlpy's FQE on those": share(abs(theirs["estimate"] - true[:few])),
    }


def table(results: Results) -> str:
    columns = [column(results[name], results[f"{name}/d3rlpy"]) for name in PROBLEMS]
    rows = [[name, *(each[name] for each in columns)] for name in columns[0]]
    return tables.markdown(["", *PROBLEMS.values()], rows)


SUITE = Suite(
    {name: Contender(partial(ours, name), label) for name, label in PROBLEMS.items()}
    | {
        f"{name}/d3rlpy": Contender(partial(peer, name), label, seeds=LOGS_FOR_THE_PEER)
        for name, label in PROBLEMS.items()
    },
    LOGS,
    table,
)
