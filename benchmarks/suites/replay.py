"""A round of prioritised replay: add 32, sample 256 with their weights, and reprioritise them."""

import statistics
from functools import partial

from benchmarks import tables
from benchmarks.harness import LAUNCHPAD_PYTHON, PYTHON, last_line, peer, probe
from benchmarks.suite import Contender, Figures, Results, Suite

TEN_TIMES = f"--items {10 * 2**20}"


def _flashbax(seed: int) -> Figures:
    return last_line([PYTHON, "benchmarks/peers/replay_flashbax.py", "--seed", str(seed)])


CONTENDERS = {
    "qfleet": Contender(partial(probe, PYTHON, "replay_round embedded"), "qfleet"),
    "cpprb": Contender(partial(peer, "baselines", "replay_cpprb"), "cpprb", "Stratified draws"),
    "flashbax": Contender(
        _flashbax, "flashbax", "Stratified draws; jitted, on inputs already in place"
    ),
    "reverb": Contender(
        partial(probe, LAUNCHPAD_PYTHON, "replay_round reverb"),
        "Reverb",
        "A server in the same process, through qfleet's client",
        seeds=1,
    ),
    "qfleet-large": Contender(
        partial(probe, PYTHON, f"replay_round embedded {TEN_TIMES}"),
        "qfleet",
        "Ten times the items",
    ),
}


def table(results: Results) -> str:
    ours = statistics.median(results["qfleet"]["microseconds"])
    rows = [
        (
            tables.with_version(CONTENDERS[key].label, figures["versions"]),
            tables.spread(figures["microseconds"]),
            f"{tables.rounded(statistics.median(figures['microseconds']) / ours)}x",
            CONTENDERS[key].work,
        )
        for key, figures in results.items()
    ]
    return tables.markdown(["Table", "Microseconds", "Of the first row's time", "Its work"], rows)


SUITE = Suite(CONTENDERS, 3, table)
