"""The memory that transitions of Pong take in each kind of table."""

from functools import partial

import numpy as np

from benchmarks import tables
from benchmarks.harness import LAUNCHPAD_PYTHON, PYTHON, probe
from benchmarks.suite import Contender, Results, Suite

CONTENDERS = {
    "plain": Contender(partial(probe, PYTHON, "pong_memory plain"), "Embedded"),
    "compressed": Contender(
        partial(probe, PYTHON, "pong_memory compressed"), "Embedded, compressed"
    ),
    "reverb": Contender(partial(probe, LAUNCHPAD_PYTHON, "pong_memory reverb"), "Reverb"),
}


def table(results: Results) -> str:
    rows = []
    for key, figures in results.items():
        items, sizes = np.array(figures["items"][0]), np.array(figures["bytes"][0])
        grown = ", ".join(f"{size / 1e6:.0f}" for size in sizes[1:] - sizes[0])
        per_item = (sizes[-1] - sizes[0]) / (items[-1] - items[0])
        rows.append((CONTENDERS[key].label, grown, f"{per_item / 1e3:.2f}"))
    return tables.markdown(["Table", "MB after each 20,000 more", "GB per million"], rows)


SUITE = Suite(CONTENDERS, 1, table)
