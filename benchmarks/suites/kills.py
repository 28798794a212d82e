"""What a hundred kills cost a run, on Ray and on the node commands."""

from functools import partial

from benchmarks import harness, tables
from benchmarks.probes.kills import LOSSES
from benchmarks.suite import Contender, Results, Suite

CONTENDERS = {
    "ray": Contender(partial(harness.probe, harness.PYTHON, "kills ray"), "Ray"),
    "nodes": Contender(
        partial(harness.probe, harness.LAUNCHPAD_PYTHON, "kills nodes"), "Node commands"
    ),
}


def table(results: Results) -> str:
    rows = []
    for key, contender in CONTENDERS.items():
        figures = results[key]
        [killed] = figures["killed"]
        kinds = ", ".join(f"{kind} {count}" for kind, count in sorted(killed.items()))
        counts = (f"{figures[name][0]:,}" for name in LOSSES)
        rows.append((contender.label, kinds, tables.each(figures["score"]), *counts))
    header = ["Fleet", "Killed", "Score", "Steps taken again", "Steps missing from replay"]
    return tables.markdown([*header, "Blocks lost"], rows)


SUITE = Suite(CONTENDERS, 1, table)
