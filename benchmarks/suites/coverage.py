"""How often the interval in a run's summary holds the saved policy's true worth."""

import itertools
from functools import partial

import numpy as np

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite

KINDS = {
    "noisy": "Noisy",
    "self-seeding": "Seeds itself with a constant",
    "counted": "Seeds each episode by its number",
    "deterministic": "Deterministic",
    "stopping": "Worth 0, with `stop_at_return=0.1`",
    "endless": "No end",
}


def measure(kind: str, seed: int) -> Figures:
    return harness.probe(harness.PYTHON, f"coverage {kind}", seed)


def _row(label: str, kinds: list[Figures]) -> list[str]:
    def every(name: str) -> list:
        return [x for figures in kinds for x in itertools.chain(*figures[name])]

    true, scores = np.array(every("true")), np.array(every("eval_return"))
    pairs = zip(every("eval_interval"), scores, strict=True)
    low, high = np.array([interval or [score, score] for interval, score in pairs]).T
    holds = (low <= true) & (true <= high)
    stopped = sum(map(bool, every("stopped_by")))
    share = f"{holds.sum()} of {len(holds)} ({holds.mean():.0%})"
    return [
        label,
        share,
        f"{np.mean(scores - true):+.2f}",
        f"{np.mean(high - low):.2f}",
        str(stopped),
    ]


def table(results: Results) -> str:
    rows = [_row(label, [results[kind]]) for kind, label in KINDS.items()]
    rows.append(_row("**All**", [results[kind] for kind in KINDS]))
    header = ["Simulator", "Holds the truth", "Mean error", "Mean width", "Stopped early"]
    return tables.markdown(header, rows)


SUITE = Suite({kind: Contender(partial(measure, kind), x) for kind, x in KINDS.items()}, 5, table)
