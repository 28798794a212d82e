"""Worker processes, on an environment that burns 1 ms of CPU a step."""

from functools import partial

from benchmarks import harness, tables
from benchmarks.harness import PYTHON, last_line, peer, speed_of_qfleet
from benchmarks.suite import Contender, Figures, Suite

TRAINING = "--env benchmarks.peers.burning:Burning --steps 12000 --eval-every 0 --eval-episodes 1"
TRAINING += harness.PLAIN
LEARNS, STEPS = "Default `dqn`, learning", "Stepping alone"


def stepping(kind: str, seed: int) -> Figures:
    return last_line([PYTHON, "benchmarks/peers/burning.py", kind, "--seed", str(seed)])


def training(vectorization: str, seed: int) -> Figures:
    return speed_of_qfleet(PYTHON, f"{TRAINING} --vectorization {vectorization}", seed)


CONTENDERS = {
    "workers": Contender(partial(training, "workers"), "qfleet, `workers`", LEARNS),
    "sync": Contender(partial(training, "sync"), "qfleet, `sync`", LEARNS),
    "stepping": Contender(partial(stepping, "qfleet"), "qfleet, `workers`", STEPS),
    "one-process": Contender(partial(stepping, "sync"), "Gymnasium's `SyncVectorEnv`", STEPS),
    "async": Contender(partial(stepping, "async"), "Gymnasium's `AsyncVectorEnv`", STEPS),
    "sb3": Contender(partial(peer, "baselines", "burning sb3"), "`SubprocVecEnv` of SB3", STEPS),
}
SUITE = Suite(CONTENDERS, 3, partial(tables.speeds, CONTENDERS, ours="workers"))
