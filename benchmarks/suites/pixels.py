"""Speed on Pong and MinAtar. qfleet does the peers' work here: uniform replay, no double Q."""

from functools import partial

from benchmarks import tables
from benchmarks.harness import PYTHON, peer, probe, speed_of_qfleet
from benchmarks.peers.pixels_common import MINATAR as SMALL
from benchmarks.peers.pixels_common import PONG as LARGE
from benchmarks.peers.pixels_common import Workload
from benchmarks.suite import Contender, Results, Suite

_PLAIN = "--double false --n-step 1 --priority-exponent 0"
_FULL = "--double true --n-step 3 --priority-exponent 0.6"
_UNTESTED = "--eval-every 0 --eval-episodes 1 --eval-max-steps 1 --checkpoint-replay false"


def _qfleet(arguments: str, label: str, work: str = "") -> Contender:
    return Contender(partial(speed_of_qfleet, PYTHON, f"{arguments} {_UNTESTED}"), label, work)


def _arguments(work: Workload, steps: int) -> str:
    return f"""
        --env {work.env} --envs-per-actor {work.envs} --hidden-sizes {work.hidden_size}
        --batch-size {work.batch_size}
        --samples-per-insert {work.batch_size / work.steps_per_update}
        --min-replay-size {work.min_replay_size} --max-replay-size {work.max_replay_size}
        --learning-rate {work.learning_rate} --epsilon {work.epsilon} --max-gradient-norm 10
        --target-update-period {work.target_update_period} --steps {steps}
    """


def _suite(contenders: dict[str, Contender]) -> Suite:
    return Suite(contenders, 3, partial(tables.speeds, contenders, ours=next(iter(contenders))))


_PONG = f"atari-dqn {_arguments(LARGE, 4000)}"
PONG = _suite(
    {
        "qfleet": _qfleet(f"{_PONG} {_PLAIN}", "qfleet", "Compressed replay"),
        "sb3": Contender(partial(peer, "baselines", "pixels_sb3 pong"), "Stable-Baselines3"),
        "qfleet-full": _qfleet(f"{_PONG} {_FULL}", "qfleet", "Also priorities, double Q and n = 3"),
    }
)
_MINATAR = (
    f"{_arguments(SMALL, 40_000)} --agent dqn --dueling false --layer-norm false --block-steps 8"
)
MINATAR = _suite(
    {
        "qfleet": _qfleet(f"{_MINATAR} {_PLAIN}", "qfleet"),
        "sbx": Contender(
            partial(peer, "baselines", "pixels_sbx"), "SBX", "Does not clip gradients"
        ),
        "sb3": Contender(partial(peer, "baselines", "pixels_sb3 minatar"), "Stable-Baselines3"),
        "qfleet-full": _qfleet(
            f"{_MINATAR} {_FULL}", "qfleet", "Also priorities, double Q and n = 3"
        ),
    }
)


def _pairs(header: list[str], first: str, second: str, results: Results) -> str:
    """For a probe that times two things in turn."""
    rows = []
    for key, figures in results.items():
        ratios = [x / y for x, y in zip(figures[first], figures[second], strict=True)]
        rows.append((f"`{key}`", *map(tables.spread, (figures[first], figures[second], ratios))))
    return tables.markdown(["Preset", *header, "Ratio"], rows)


ACTOR = Suite(
    {"atari-apex": Contender(partial(probe, PYTHON, "atari_actor"), "atari-apex")},
    3,
    partial(_pairs, ["An actor's steps/s", "A bare loop's"], "actor", "bare"),
)
COMPRESSION = Suite(
    {
        preset: Contender(partial(probe, PYTHON, f"compression {preset}"), preset)
        for preset in ("atari-dqn", "atari-100k", "pong")
    },
    1,
    partial(_pairs, ["Steps/s, compressed", "Plain"], "compressed", "plain"),
)
