"""The small runs in tests/data/format-1, which later releases must open.

A release writes its own, in a checkout of it with the launchpad, compiled and data extras:
    PYTHONPATH=. python PATH/TO/stored_runs.py FOLDER [NAME...]
"""

import json
import sys
from pathlib import Path

import numpy as np

import qfleet
from tests.offline import tabular
from tests.support import flags, qfleet_command
from tests.toy_envs import Mixed

TABLE_SIZE = 64
_SMALL = {
    "env": "tests.toy_envs:Fork",
    "steps": 256,
    "envs_per_actor": 4,
    "block_steps": 16,
    "min_replay_size": 32,
    "max_replay_size": TABLE_SIZE,
    "batch_size": 16,
    "samples_per_insert": 4,
    "hidden_sizes": (4,),
    "activation": "tanh",  # So that no unit is dead, and every weight shows in the values.
    "eval_every": 0,
    "eval_episodes": 1,
    "eval_max_steps": 5,
    "progress": False,
}
_IMPLICIT = {"num_quantiles": 4, "cosines": 4}
_NEST = {"env": "tests.toy_envs:Mixed", "frame_stack": 2, "normalize_observations": True}
_GAME = {"env": "MinAtar/Breakout-v1", "frame_stack": 2, "hidden_sizes": (2,)}
_SHOWN = {"observations": [0, 1, 2, 3, 3], "actions": [0] * 4, "rewards": [0, 1, 2, 3]}
_SHOWN |= {"terminations": [0, 0, 0, 1]}
_COMPILED = {"env": "CartPole-v1", "launch": "compiled", "block_steps": 4}
_MEMORY = {"memory_size": 2, "sequence_length": 4, "burn_in": 1, "batch_size": 2}
RUNS = {
    "dqn": {"layer_norm": True, "value_rescale": True, "reward_scale": 0.5, "l2_weight": 0.01},
    "qr-rainbow": {"agent": "qr-rainbow", "num_quantiles": 4},
    "m-iqn": {"agent": "m-iqn", "cvar": 0.5, **_IMPLICIT},
    "fqf": {"agent": "fqf", **_IMPLICIT},
    "soft-q": {"agent": "soft-q"},
    "sac-discrete": {"agent": "sac-discrete"},
    "q-lambda": {"agent": "q-lambda"},
    "dqfd": {"agent": "dqfd", "demonstrations": [_SHOWN], "pretraining_steps": 8},
    "bdq": {"agent": "bdq", "env": "tests.agents.tasks:Dials", "env_kwargs": {"sizes": (2, 3)}},
    "own-head": {"agent": "tests.agents.test_own_head:Average"},
    "team": {"env": "tests.agents.tasks:Pair"},
    "discounts": {"discounts": (0.5, 0.9)},
    "compressed": _NEST | {"replay_compression": True},
    "compiled": _COMPILED,
    "reverb-frames": _GAME | {"replay": "reverb"},
    "reverb-steps": {"agent": "q-lambda", "replay": "reverb"},
    "reverb-shards": {"actors": 2, "shards": 2},
    "r2d2": _MEMORY | {"agent": "r2d2"},
    "compiled-lstm": _MEMORY | _COMPILED | {"memory": "lstm"},
    "reverb-gru": _MEMORY | {"memory": "gru", "replay": "reverb"},
    "boot-dqn": {"agent": "boot-dqn", "ensemble_size": 2},
    "novelty": {"novelty_bonus": 0.5},
}
_ON_A_LOG = {"steps": 20, "hidden_sizes": (4,), "activation": "tanh", "progress": False}
RUNS_ON_A_LOG = {"cql": {}, "qr-cql": {"num_quantiles": 4}, "bcq": {}, "bc": {}}
_MACHINES = [{"wear": "worn", "age": 2.5}, {"wear": "new", "age": None}]
_OBSERVATIONS = {
    "bdq": np.array([1, 2]),
    "team": {"left": 1, "right": 2},
    "compressed": Mixed().show(1),
    **dict.fromkeys(["compiled", "compiled-lstm"], np.array([0.1, -0.5, 0.05, 0.7], np.float32)),
    "reverb-frames": np.arange(400).reshape(10, 10, 4) % 7 == 0,
    **dict.fromkeys(RUNS_ON_A_LOG, _MACHINES),
}


def values_of(name, run_dir):
    """What the run's best and last policies make of some observations, as one list."""
    own = {"agent": RUNS[name]["agent"]} if name == "own-head" else {}
    values = []
    for last in (False, True):
        policy = qfleet.load(run_dir, last=last, **own)
        shown = _OBSERVATIONS.get(name, np.arange(5))
        if "memory_size" in RUNS.get(name, ()):
            policy(shown.copy())
        answer = policy.q_values(shown)
        values += np.ravel(list(answer.values()) if name == "team" else answer).tolist()
    return values


def _train_on_nodes(run_dir, **settings):
    def node(*words):
        return qfleet_command(run_dir.parent, "node", *words)

    peer = ("--learner", "localhost")
    nodes = [node("learner", *flags(run_dir=run_dir, **settings))]
    nodes += [node(role, *peer) for role in ("evaluator", "actor", "actor")]
    for shard in range(settings["shards"]):
        nodes += [node("replay", *peer, *flags(run_dir=run_dir, shard=shard, port=7701 + shard))]
    for each in nodes:
        with each:
            assert each.finish() == 0
    for log in run_dir.parent.glob("output-*.txt"):
        log.unlink()


def _train_on_a_log(run_dir, agent):
    """From a frame, which the run keeps. It has text, and numbers with gaps."""
    import pandas as pd

    frame = pd.DataFrame(tabular.play(50, lengths=(4,)))
    frame["age"] = (frame["step"] / 2).where(frame.index % 7 > 0)
    qfleet.train(run_dir=run_dir, data=frame, agent=agent, **_ON_A_LOG | RUNS_ON_A_LOG[agent])


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    for name in sys.argv[2:] or RUNS | RUNS_ON_A_LOG:
        if name in RUNS_ON_A_LOG:
            _train_on_a_log(folder / name, name)
        else:
            train = _train_on_nodes if "shards" in RUNS[name] else qfleet.train
            train(run_dir=folder / name, **_SMALL | RUNS[name])
        (folder / f"{name}.json").write_text(json.dumps(values_of(name, folder / name)) + "\n")
