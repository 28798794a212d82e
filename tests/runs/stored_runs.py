"""The small runs in tests/data/format-1, which later releases must open.

A release writes its own, in a checkout of it with the extras that they need:
    PYTHONPATH=. python PATH/TO/stored_runs.py FOLDER [NAME...]
"""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

import numpy as np

import qfleet
from qfleet.cli import main
from tests.agents import games
from tests.envs.quirky import ManyKeys
from tests.logs import tabular
from tests.support import flags, qfleet_command
from tests.toy_envs import Mixed, own_torso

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
_QUIRKY = "tests.envs.quirky"
_UNTUNED_SCORING = {"eval_every": None, "eval_episodes": None, "eval_max_steps": 10_000}
_STONES = {"env": "tests.agents.games:Stones", "eval_every": 128, "eval_episodes": 4}
_TWO_DIALS = {"env": "tests.agents.tasks:Dials", "env_kwargs": {"sizes": (2, 3)}}
RUNS = {
    "dqn": {"layer_norm": True, "value_rescale": True, "reward_scale": 0.5, "l2_weight": 0.01},
    "qr-rainbow": {"agent": "qr-rainbow", "num_quantiles": 4},
    "m-iqn": {"agent": "m-iqn", "cvar": 0.5, **_IMPLICIT},
    "fqf": {"agent": "fqf", **_IMPLICIT},
    "soft-q": {"agent": "soft-q"},
    "sac-discrete": {"agent": "sac-discrete"},
    "q-lambda": {"agent": "q-lambda"},
    "dqfd": {"agent": "dqfd", "demonstrations": [_SHOWN], "pretraining_steps": 8},
    "bdq": _TWO_DIALS | {"agent": "bdq"},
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
    "fitted-support": {
        "agent": "c51",
        "num_atoms": 5,
        "env": f"{_QUIRKY}:InUnits",
        "env_kwargs": {"offset": 1e9, "reward": 30.0},
        **_UNTUNED_SCORING,
    },
    "hl-gauss": {
        "hl_gauss": True,
        "num_atoms": 5,
        "env": f"{_QUIRKY}:ManyKeys",
        "env_kwargs": {"keys": 40},
    },
    "masks": {
        "env": f"{_QUIRKY}:Guarded",
        "env_kwargs": {"place": "observation/legal_actions"},
        "action_mask": "legal_actions",
    },
    "masks-by-dimension": {"env": f"{_QUIRKY}:PaddedMask", "mask_layout": "dimensions"},
    "self-play": _STONES,
    "seat": _STONES | {"seat": "bob", "opponent": "tests.agents.games:takes_one"},
    "bins": {
        "env": "Pendulum-v1",
        "env_kwargs": {"render_mode": None},
        "action_bins": 3,
        "wrappers": (f"{_QUIRKY}:doubled",),
        "torso": "tests.toy_envs:own_torso",
    },
    "pqn": {"agent": "pqn", "env": f"{_QUIRKY}:NestedActions"},
    "stopped": {"steps": 4096, "eval_every": 128, "eval_episodes": 2, "stop_at_return": 1},
}
_OF_REPLAY = ("min_replay_size", "max_replay_size")

_ON_A_LOG = {"steps": 20, "hidden_sizes": (4,), "activation": "tanh", "progress": False}
_OF_MACHINES = {"cql": {}, "qr-cql": {"num_quantiles": 4}, "bcq": {}, "bc": {}}
LOG_FILES = {"csv-file": "offers.csv", "from-recording": "recording.safetensors"}
RUNS_ON_A_LOG = [*_OF_MACHINES, *LOG_FILES, "decisions", "log-and-env"]
_OFFER_COLUMNS = {"episode": "customer", "step": "week", "action": "rebate", "reward": "profit"}

# All but the learning rate is given, so that it alone is searched.
SEARCH = _SMALL | {"discount": 0.8, "n_step": 1, "target_update_period": 10, "epsilon": 0.5}

_MACHINES = [{"wear": "worn", "age": 2.5}, {"wear": "new", "age": None}]
_CUES = np.eye(3, dtype=np.float32)
_GUARDED = {"obs": _CUES, "legal_actions": np.roll(_CUES, 1, axis=1) == 0}
_PILES = [games.shown(pile) for pile in (1, 2, 7)]
_OBSERVATIONS = {
    "bdq": np.array([1, 2]),
    "team": {"left": 1, "right": 2},
    "compressed": Mixed().show(1),
    **dict.fromkeys(["compiled", "compiled-lstm"], np.array([0.1, -0.5, 0.05, 0.7], np.float32)),
    "reverb-frames": np.arange(400).reshape(10, 10, 4) % 7 == 0,
    **dict.fromkeys(_OF_MACHINES, _MACHINES),
    "fitted-support": np.eye(3) + 1e9,
    "hl-gauss": ManyKeys(40).blank | {"x7": np.float32([1]), "d3": 5},
    **dict.fromkeys(["masks", "from-recording"], _GUARDED),
    "masks-by-dimension": _CUES[1],
    **dict.fromkeys(["self-play", "seat"], _PILES),
    **dict.fromkeys(["bins", "pqn"], _CUES),
    "csv-file": [
        {"segment": "café", "visits": 2, "meter": 1e9 + 3.5, "member": True, "on_offer": "0.5;2"},
        {"segment": None, "visits": 0, "meter": None, "member": False, "on_offer": "2;10"},
    ],
    "decisions": [{"hour": 3.5, "site": "news"}, {"hour": 20.25, "site": "shop"}],
    "log-and-env": np.array([[1, 2], [0, 1]]),
}
_MASKS = {
    "team": dict.fromkeys(["left", "right"], np.ones(3)),
    "masks-by-dimension": np.array([0, 1, 1, 1, 0]),
    "decisions": [[1, 0, 1], [0, 1, 1]],
}
_OWN_CODE = {"own-head": {"agent": RUNS["own-head"]["agent"]}, "bins": {"torso": own_torso}}
# Their actions are no plain indices.
WITH_ACTIONS = ("masks-by-dimension", "bins", "pqn", "csv-file", "decisions", "log-and-env")


def values_of(name, run_dir):
    """What the run's best and last policies make of some observations, as one list."""
    values = []
    for last in (False, True):
        policy = qfleet.load(run_dir, last=last, **_OWN_CODE.get(name, {}))
        shown = _OBSERVATIONS.get(name, np.arange(5))
        if "memory_size" in RUNS.get(name, ()):
            policy(shown.copy())
        answer = policy.q_values(shown, _MASKS.get(name))
        values += np.ravel(list(answer.values()) if name == "team" else answer).tolist()
    return values


def actions_of(name, run_dir):
    """What the run's policy does on the same observations, as JSON."""
    policy = qfleet.load(run_dir, **_OWN_CODE.get(name, {}))
    actions = policy(_OBSERVATIONS[name], _MASKS.get(name))
    return json.dumps(actions, default=lambda array: array.tolist(), sort_keys=True)


def held_out_of(name, run_dir):
    """How many episodes of its own log an estimate may use, and the logger's return."""
    log = run_dir.parent / LOG_FILES[name]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["eval", str(run_dir), "--data", str(log), "--json"]) == 0
    worth = json.loads(output.getvalue())
    return {key: worth[key] for key in ("episodes", "logged_return", "agreement")}


def _train_on_nodes(run_dir, **settings):
    secret = run_dir.parent / "secret"

    def node(*words):
        return qfleet_command(run_dir.parent, "node", *words, secret_file=secret)

    peer = ("--learner", "localhost")
    nodes = [node("learner", *flags(run_dir=run_dir, **settings))]
    nodes += [node(role, *peer) for role in ("evaluator", "actor", "actor")]
    for shard in range(settings["shards"]):
        nodes += [node("replay", *peer, *flags(run_dir=run_dir, shard=shard, port=7701 + shard))]
    for each in nodes:
        with each:
            assert each.finish() == 0
    secret.unlink()
    for log in run_dir.parent.glob("output-*.txt"):
        log.unlink()


def _machines():
    """It has text, and numbers with gaps."""
    import pandas as pd

    frame = pd.DataFrame(tabular.play(50, lengths=(4,)))
    frame["age"] = (frame["step"] / 2).where(frame.index % 7 > 0)
    return frame


def _offers():
    """Each kind of column, with prices as actions, and lists of those that were allowed."""
    random, rows = np.random.default_rng(0), []
    for customer in range(60):
        for week in range(3):
            allowed = random.choice(["0.5", "2", "10"], 2, replace=False)
            row = {
                "customer": f"C{customer}",
                "week": f"2025-01-{6 + 7 * week:02}",
                "segment": random.choice(["café", "family", "student", ""]),
                "visits": random.integers(3),
                "meter": round(1e9 + random.normal(0, 5), 1) if random.random() < 0.9 else "",
                "member": random.random() < 0.5,
                "desk": random.choice(["north", "south"]),
                "on_offer": ";".join(allowed),
                "rebate": allowed[0],
                "action_probability": 0.5,
                "profit": round(random.normal(1, 1), 2),
                "terminated": int(week == 2),
            }
            rows.append(row)
    return rows


def _decisions():
    """Episodes of one step, with masks as flags, and a column to ignore."""
    import pandas as pd

    random, count = np.random.default_rng(0), 60
    action = random.integers(3, size=count)
    forbidden = (action + random.integers(1, 3, count)) % 3
    columns = {
        "hour": random.uniform(0, 24, count).round(2),
        "site": random.choice(["news", "shop"], count),
        "desk": random.choice(["north", "south"], count),
        "action": action,
        "reward": random.integers(2, size=count),
        "terminated": True,
    }
    return pd.DataFrame(columns | {f"action_mask_{n}": forbidden != n for n in range(3)})


def _dials():
    """Actions of two dimensions, in an environment's own numbers."""
    import pandas as pd

    wanted, taken = np.random.default_rng(0).integers((2, 3), size=(2, 60, 2))
    columns = {f"wanted_{n}": wanted[:, n] for n in range(2)}
    columns |= {f"action_{n}": taken[:, n] for n in range(2)}
    return pd.DataFrame(columns | {"reward": (wanted == taken).mean(axis=1), "terminated": True})


def _train_on_a_log(run_dir):
    """A run keeps a copy of a data frame. A file lies beside the run."""
    name, folder = run_dir.name, run_dir.parent
    if name == "csv-file":
        tabular.write(folder / LOG_FILES[name], _offers())
        settings = {"data": LOG_FILES[name], "columns": _OFFER_COLUMNS | {"ignore": "desk"}}
    elif name == "from-recording":
        recording = flags(episodes=50, eval_epsilon=0.5, eval_max_steps=10, record=LOG_FILES[name])
        assert main(["eval", "masks", *recording]) == 0
        settings = {"data": LOG_FILES[name]}
    elif name == "decisions":
        settings = {"data": _decisions(), "columns": {"ignore": ["desk"]}}
    elif name == "log-and-env":
        settings = _TWO_DIALS | {"data": _dials(), "eval_episodes": 4}
    else:
        settings = _OF_MACHINES[name] | {"data": _machines(), "agent": name}
    qfleet.train(run_dir=run_dir, **_ON_A_LOG | settings)
    config = run_dir / "config.toml"  # It names a file by its whole path, which holds only here.
    config.write_text(config.read_text().replace(f"{folder}/", ""))


def _train(run_dir):
    settings = _SMALL | RUNS[run_dir.name]
    if run_dir.name == "pqn":
        settings = {name: x for name, x in settings.items() if name not in _OF_REPLAY}
    train = _train_on_nodes if "shards" in settings else qfleet.train
    train(run_dir=run_dir, **settings)


def _store(name):
    run_dir = Path(name).absolute()
    if name == "search":
        assert main(["tune", *flags(**SEARCH, trials=1, run_dir=name)]) == 0
        return
    if name in RUNS_ON_A_LOG:
        _train_on_a_log(run_dir)
    else:
        _train(run_dir)
    Path(f"{name}.json").write_text(json.dumps(values_of(name, run_dir)) + "\n")
    if name in WITH_ACTIONS:
        Path(f"{name}-actions.json").write_text(actions_of(name, run_dir) + "\n")
    if name in LOG_FILES:
        Path(f"{name}-held-out.json").write_text(json.dumps(held_out_of(name, run_dir)) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for name in sys.argv[2:] or [*RUNS, *RUNS_ON_A_LOG, "search"]:
        _store(name)
