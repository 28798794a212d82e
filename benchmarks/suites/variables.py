"""What it costs the learner to serve parameters, as hosts and actors are added."""

from functools import partial

from benchmarks import tables
from benchmarks.harness import LAUNCHPAD_PYTHON, probe
from benchmarks.suite import Contender, Results, Suite

CASES = {
    "3-180": ("3 180", "3", "180"),
    "3-360": ("3 360", "3", "360"),
    "12-360": ("12 360", "12", "360"),
    "uncached": ("12 360 --uncached", "12, with no cache", "360"),
}
COLUMNS = {
    "fetches": "Fetches a second",
    "sent": "Of those, from the learner",
    "cores": "Cores that the learner spends",
    "age": "Mean age, in seconds",
}


def table(results: Results) -> str:
    rows = [
        (hosts, clients, *(tables.spread(results[key][name]) for name in COLUMNS))
        for key, (_, hosts, clients) in CASES.items()
    ]
    return tables.markdown(["Hosts", "Clients", *COLUMNS.values()], rows)


CONTENDERS = {
    key: Contender(partial(probe, LAUNCHPAD_PYTHON, f"variables {arguments}"), key)
    for key, (arguments, _, _) in CASES.items()
}
SUITE = Suite(CONTENDERS, 1, table)
