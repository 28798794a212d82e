"""Workload W1: CartPole stepped in Python, and a small MLP."""

from functools import partial
from pathlib import Path

from benchmarks import tables
from benchmarks.harness import (
    LAUNCHPAD_PYTHON,
    PLAIN,
    PYTHON,
    RUNS,
    peer,
    probe,
    speed_of_qfleet,
    train,
    versions_in,
)
from benchmarks.peers import w1_common as w1
from benchmarks.suite import Contender, Figures, Results, Suite

# Sixteen steps per block make 64 updates per call: the group that the peers get too.
SETTINGS = f"""
    {PLAIN}
    --env {w1.ENV_ID} --vectorization sync --hidden-sizes {" ".join(map(str, w1.HIDDEN_SIZES))}
    --batch-size {w1.BATCH_SIZE} --n-step {w1.N_STEP} --samples-per-insert {w1.SAMPLES_PER_INSERT}
    --min-replay-size {w1.MIN_REPLAY_SIZE} --max-replay-size {w1.MAX_REPLAY_SIZE}
    --discount {w1.DISCOUNT} --learning-rate {w1.LEARNING_RATE} --epsilon {w1.EPSILON}
    --target-update-period {w1.TARGET_UPDATE_PERIOD} --max-gradient-norm none
    --eval-every 0 --eval-episodes 1
"""
LOCAL = f"{SETTINGS} --envs-per-actor {w1.NUM_ENVS} --block-steps 16 --steps 350000"
TWO_ACTORS = f"{SETTINGS} --actors 2 --envs-per-actor {w1.NUM_ENVS // 2} --block-steps 32"
LAUNCHPAD = f"{TWO_ACTORS} --launch launchpad --steps 150000"
RAY = f"{TWO_ACTORS} --launch ray --steps 200000"
_OURS, _UNIFORM = "Prioritised, double Q", "Uniform replay, no double Q"


def _qfleet(arguments: str, label: str, work: str = _OURS, python: Path = PYTHON) -> Contender:
    return Contender(partial(speed_of_qfleet, python, arguments), label, work)


def _suite(contenders: dict[str, Contender], rounds: int) -> Suite:
    return Suite(
        contenders, rounds, partial(tables.speeds, contenders, ours=next(iter(contenders)))
    )


ONE_PROCESS = _suite(
    {
        "qfleet": _qfleet(LOCAL, "qfleet"),
        "sbx": Contender(partial(peer, "baselines", "w1_sbx"), "SBX", _UNIFORM),
        "sb3": Contender(
            partial(peer, "baselines", "w1_sb3"),
            "Stable-Baselines3",
            f"{_UNIFORM}; clips gradients",
        ),
        "tianshou": Contender(partial(peer, "baselines", "w1_tianshou"), "Tianshou", _OURS),
        "bare": Contender(
            partial(probe, PYTHON, "bare_w1"),
            "A bare loop",
            "Steps the environments, beside the same updates on a batch already in place",
        ),
        "native": _qfleet(
            f"{LOCAL} --vectorization auto", "qfleet, native vector", "CartPole in NumPy"
        ),
        "compiled": _qfleet(f"{LOCAL} --launch compiled", "qfleet, compiled", "gymnax's CartPole"),
    },
    rounds=5,
)
ON_LAUNCHPAD = _suite(
    {
        "qfleet-launchpad": _qfleet(
            LAUNCHPAD, "qfleet, Launchpad", "Two actors of 16 environments", LAUNCHPAD_PYTHON
        ),
        "qfleet": _qfleet(LOCAL, "qfleet, one process", "On the same JAX", LAUNCHPAD_PYTHON),
        "acme": Contender(
            partial(peer, "acme", "w1_acme"), "Acme", "32 environments; 7.8-7.9 samples per insert"
        ),
    },
    rounds=3,
)


def _short_run(arguments: str, seed: int) -> Figures:
    summary = train(LAUNCHPAD_PYTHON, f"{arguments} --steps 4000 --seed {seed}", RUNS / "speed")
    return {"seconds": summary["command_seconds"], "versions": versions_in(LAUNCHPAD_PYTHON)}


def _short_table(results: Results) -> str:
    local, program = (results[key]["seconds"] for key in ("local", "launchpad"))
    ratios = [late / early for early, late in zip(local, program, strict=True)]
    row = [tables.spread(figures) for figures in (local, program, ratios)]
    return tables.markdown(["One process", "Launchpad", "Ratio"], [row])


SHORT = Suite(
    {
        "local": Contender(partial(_short_run, LOCAL), "One process"),
        "launchpad": Contender(partial(_short_run, LAUNCHPAD), "Launchpad"),
    },
    5,
    _short_table,
)
ON_RAY = _suite(
    {
        "qfleet-ray": _qfleet(RAY, "qfleet, Ray", "Two actors of 16 environments"),
        "rllib": Contender(
            partial(peer, "rllib", "w1_rllib"), "RLlib", "Two runners; 7.7-7.9 samples per insert"
        ),
        "qfleet": _qfleet(LOCAL, "qfleet, one process", ""),
    },
    rounds=3,
)
