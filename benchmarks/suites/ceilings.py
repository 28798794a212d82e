"""The most that one table and one variable server can take, at Atari's sizes."""

from functools import partial

from benchmarks import tables
from benchmarks.harness import LAUNCHPAD_PYTHON, PYTHON, probe
from benchmarks.suite import Contender, Results, Suite

CONTENDERS = {
    "ray": Contender(partial(probe, PYTHON, "ceilings ray"), "Ray, embedded table"),
    "launchpad": Contender(
        partial(probe, LAUNCHPAD_PYTHON, "ceilings launchpad"), "Launchpad, one Reverb server"
    ),
    "tls": Contender(partial(probe, LAUNCHPAD_PYTHON, "ceilings tls"), "The same over TLS"),
}
ROWS = {
    "inserts": "Transitions inserted",
    "samples": "Transitions sampled and given new priorities",
    "fetches": "Fetches of parameters, each of a new version",
}


def table(results: Results) -> str:
    rows = [(row, *(tables.spread(results[key][x]) for key in results)) for x, row in ROWS.items()]
    return tables.markdown(["Per second", *(CONTENDERS[key].label for key in results)], rows)


SUITE = Suite(CONTENDERS, 3, table)
