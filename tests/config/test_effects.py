"""Every setting, changed, changes something that can be seen.

Each case starts from a baseline whose values are all given, so no default can follow the change
and stand in for its effect. It is looked for in the cheapest place: a loss on a fixed batch, the
blocks of an actor, or else a whole run.
"""

import contextlib
import dataclasses
import functools
import re
import types
import zlib

import jax
import numpy as np
import pytest
import safetensors.numpy

import qfleet
from qfleet.agents.registry import SETTINGS
from qfleet.config.layers import new_config
from qfleet.config.presets import PLAIN
from qfleet.learners.coordinator import Coordinator
from qfleet.learners.learner import ReplayBatches
from qfleet.messages import Snapshot
from qfleet.replay.limiter import RateLimiter
from qfleet.replay.table import Sample
from qfleet.runs.task import Task
from tests.support import ROOT, TINY, checkpoints_of, last_state, rows_of, same_arrays, toy

QUANTILE_COUNTS = ("num_quantiles", "target_quantiles", "acting_quantiles", "cosines")
SHOWN = {
    "observations": np.eye(4),
    "actions": [0, 1, 0],
    "rewards": [1] * 3,
    "terminations": [0] * 3,
}
DQN = TINY | {
    "env": "CartPole-v1",
    "target_update_period": 5,
    "epsilon_decay_steps": 100,
    "learning_rate": 0.05,
    "checkpoint_every": 0,
}
BASES = {
    "dqn": {},
    "dueling": {"dueling": True},
    "time-limit": {"env_kwargs": {"max_episode_steps": 3}},
    "noisy": {"noisy": True},
    "c51": {"distributional": True, "v_min": 0, "v_max": 10, "num_atoms": 5},
    "images": {"env": "MinAtar/Breakout-v1"},
    "atari": {"env": "ALE/Breakout-v5", "envs_per_actor": 1, "screen_size": 36, "epsilon": 0.5},
    "r2d2": {"memory": "gru", "sequence_length": 8, "burn_in": 2, "memory_size": 4},
    "rescaled": {"value_rescale": True},
    "iqn": {"agent": "iqn", **dict.fromkeys(QUANTILE_COUNTS, 4)},
    "fqf": {"agent": "fqf", "num_quantiles": 4, "cosines": 4, "fraction_learning_rate": 0.01},
    "dqfd": {"agent": "dqfd", "demonstrations": [SHOWN], "pretraining_steps": 8},
    "bdq": {"agent": "bdq", "env": "MountainCarContinuous-v0"},
    "branches": {"agent": "bdq", "env": "tests.agents.tasks:Dials", "env_kwargs": {"length": 9}},
    "boot-dqn": {"agent": "boot-dqn", "ensemble_size": 2},
    "novelty": {"novelty_bonus": 1},
    **{agent: {"agent": agent} for agent in ("m-dqn", "sac-discrete", "q-lambda", "cql", "bcq")},
}

CHANGES_TO_THE_LOSS = {
    "dqn": {
        "agent": "m-dqn",
        "torso": toy("own_torso"),
        "normalize_observations": True,
        "normalize_rewards": True,
        "double": False,
        "huber_loss_parameter": 0.1,
        "hidden_sizes": (8, 8),
        "activation": "tanh",
        "layer_norm": True,
        "orthogonal_init": True,
        "dueling": True,
        "noisy": True,
        "distributional": True,
        "value_rescale": True,
        "hl_gauss": True,
    },
    "noisy": {"noise": "independent", "sigma_zero": 0.1},
    "c51": {"num_atoms": 7, "v_min": -5, "v_max": 20},
    "images": {"normalize_images": True, "torso": "impala"},
    "r2d2": {"memory": "lstm", "memory_size": 5},
    "rescaled": {"rescale_eps": 0.1},
    "iqn": {**dict.fromkeys(QUANTILE_COUNTS, 3), "kappa": 0.1, "cvar": 0.25},
    "dqfd": {"margin": 0.1, "margin_weight": 0.1, "n_step_weight": 0.1},
    "branches": {"branch_target": "per_branch"},
    "m-dqn": {"temperature": 1, "munchausen_alpha": 0.1, "munchausen_clip": -0.01},
    "q-lambda": {"trace_decay": 0.1},
    "boot-dqn": {"prior_scale": 0.5, "ensemble_size": 3},
    "cql": {"cql_weight": 1},
    "bcq": {"bcq_threshold": 1},
}
CHANGES_TO_THE_BLOCKS = {
    "dqn": {
        "env": "Acrobot-v1",
        "env_kwargs": {"sutton_barto_reward": True},
        "wrappers": ("tests.envs.quirky:doubled",),
        "envs_per_actor": 5,
        "vectorization": "sync",
        "exploration": "ladder",
        "epsilon": 0,
        "epsilon_start": 0.5,
        "epsilon_end": 0.9,
        "epsilon_decay_steps": 1000,
        "exploration_hold": 3,
        "ez_greedy": True,
        "frame_stack": 2,
        "reward_scale": 0.1,
        "reward_clip": 0.5,
        "seed": 1,
        "n_step": 1,
        "discount": 0.5,
        "discounts": (0.5, 0.9),
        "block_steps": 4,
    },
    "images": {"sticky_actions": 0.5},
    "atari": {
        "frame_skip": 3,
        "max_pool": False,
        "screen_size": 44,
        "noop_max": 0,
        "sticky_actions": 0,
        "full_action_space": True,
        "terminal_on_life_loss": True,
    },
    "time-limit": {"truncation_ends": True},
    "r2d2": {"sequence_length": 6, "burn_in": 0},
    "bdq": {"action_bins": 3},
}
CHANGES_TO_THE_TRAINING = {
    "dqn": {
        "steps": 700,
        "actors": 2,
        "learning_rate_schedule": "cosine",
        "compute_dtype": "bfloat16",
        "min_replay_size": 200,
        "max_replay_size": 150,
        "samples_per_insert": 3,
        "priority_exponent": 0,
        "importance_sampling_exponent": 0,
        "importance_sampling_anneal_steps": 300,
        "batch_size": 8,
        "learning_rate": 0.01,
        "adam_epsilon": 0.01,
        "max_gradient_norm": 0.01,
        "target_update_period": 6,
        "target_update_rate": 0.5,
        "updates_per_call": 2,
        "prefetch_size": 0,
        "l2_weight": 0.1,
    },
    "dueling": {"advantage_decay": 1},
    "fqf": {"fraction_learning_rate": 0.001, "fraction_entropy_weight": 10},
    "dqfd": {"demonstrations": None, "pretraining_steps": 16},
    "sac-discrete": {"temperature_learning_rate": 0.1, "target_entropy": 0.9},
    "novelty": {"novelty_bonus": 0.01},
}


def evaluations(result):
    return sum("eval_return" in row for row in rows_of(result.run_dir))


# Those of one group show in different places, and so can share a run.
CHANGES_TO_THE_RECORDS = [
    {
        "eval_every": (200, evaluations),
        "eval_episodes": (7, lambda result: result.summary["eval_episodes"]),
        "replay_compression": (True, lambda result: any(result.run_dir.rglob("*.lz4"))),
    },
    {
        "eval_max_steps": (3, lambda result: result.summary["eval_return"]),
        "checkpoint_every": (1e-9, lambda result: checkpoints_of(result.run_dir)[-1].name),
    },
    {
        "eval_epsilon": (1, lambda result: result.summary["eval_return"]),
        "checkpoint_replay": (False, lambda result: any(result.run_dir.rglob("replay-*"))),
    },
]
# These need more than a second run to compare with. The tests in each folder give them.
TESTED_APART = {
    "runs": [
        "run_dir",
        "init_from",
        "on_metrics",
        "stop_at_return",
        "progress",
        "max_simulator_steps",
        "rule",
        "start_from_rule",
        "measures",
        "limits",
    ],
    "launch": [
        "launch",
        "replay",
        "private_network",
        "address",
        "cpus_per_actor",
        "max_restarts",
        "step_timeout",
    ],
    "learners": ["learner_devices"],
    "accelerator": ["learner_device"],
    "actors": ["inference"],
    "envs": [
        "observation_keys",
        "action_mask",
        "mask_layout",
        "max_copies",
        "seat",
        "opponent",
        "cooperative",
        "own_rewards",
        "candidates",
        "time_unit",
    ],
    "logs": ["data", "columns", "one_decision"],
}


def cases(changes):
    return [(base, name) for base in changes for name in changes[base]]


def settings_of(base, **change):
    """A baseline's every value, with this one change."""
    return new_config(PLAIN, DQN | BASES[base]).flat() | change


def task_of(base, **change):
    return Task.of(new_config(None, settings_of(base, **change)))


def by_path(nest):
    leaves = jax.tree.leaves_with_path(nest)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


def noise_for(name, shape):
    """Numbers in [0, 1) that depend on nothing but a name and a shape."""
    return np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)


def fixed_batch(task, count=32):
    """Items of the task's layout, whose numbers are made up."""

    def made_up(name, shape, dtype):
        numbers = noise_for(name, shape)
        if np.dtype(dtype).kind in "iub":
            return (numbers > 0.3).astype(dtype)
        return numbers if "discount" in name else (3 * numbers - 1).astype(dtype)

    layout, columns = task.layout, {}
    for pointer, depth in layout.pointers.items():
        columns[pointer] = {
            name: made_up(pointer + name, (count, depth, *shape), dtype)
            for name, (dtype, shape) in layout.observation.items()
        }
    for name, spelled in layout.fields.items():
        dtype = np.dtype(spelled)
        columns[name] = made_up(name, (count, *dtype.shape), dtype.base)
    table = types.SimpleNamespace(sample=lambda _: Sample(None, None, columns))
    batch = ReplayBatches(table, layout, task.config.frame_stack).sample(count).data
    return batch._replace(is_demo=np.arange(count) % 2 == 0)


@dataclasses.dataclass
class Losses:
    """An algorithm's losses on a fixed batch, from its first parameters."""

    params: dict
    under: object  # Gives the losses under any parameters.

    @classmethod
    def of(cls, task):
        algorithm, batch = task.algorithm, fixed_batch(task)

        @jax.jit
        def start(key):
            return algorithm.observe(algorithm.init(key), jax.tree.map(lambda x: x[None], batch))

        @jax.jit
        def loss(params, target, batch):
            return algorithm.loss(params, target, batch, jax.random.key(2), np.int32(0)).loss

        params, target = start(jax.random.key(0)), start(jax.random.key(1))
        return cls(params, lambda params: np.asarray(loss(params, target, batch)))

    def reads(self, path):
        def moved(at, leaf):
            is_it = jax.tree_util.keystr(at) == path
            return np.asarray(leaf) + noise_for(path, leaf.shape) if is_it else leaf

        other = jax.tree.map_with_path(moved, self.params)
        return not np.array_equal(self.under(other), self.under(self.params))


def blocks_of(task, count):
    """The arrays of an actor's first blocks, under parameters that depend only on their shapes."""
    config, blocks = task.config, []
    params = jax.tree.map_with_path(
        lambda path, x: noise_for(jax.tree_util.keystr(path), x.shape) - 0.4,
        task.algorithm.param_shapes(),
    )
    coordinator = Coordinator(
        budget=config.steps,
        actors=1,
        limiter=RateLimiter(None, 1, 1, 1),
        snapshot=Snapshot(0, params),
    )
    table = types.SimpleNamespace(insert=lambda block: blocks.append(jax.tree.map(np.array, block)))
    with contextlib.closing(task.actor(0, table, coordinator, remote=False)) as actor:
        for _ in range(count):
            assert actor.step(timeout=0)
    return by_path(blocks)


def parameters(result):
    state = safetensors.numpy.load_file(checkpoints_of(result.run_dir)[-1])
    return {name: x for name, x in state.items() if name.startswith("params/")}


@pytest.fixture(scope="module")
def usual_losses():
    return functools.cache(lambda base: Losses.of(task_of(base)))


@pytest.fixture(scope="module")
def usual_blocks():
    return functools.cache(lambda base, count: blocks_of(task_of(base), count))


@pytest.fixture(scope="module")
def usual_run(tmp_path_factory):
    def train(base):
        return qfleet.train(**settings_of(base, run_dir=tmp_path_factory.mktemp(base)))

    return functools.cache(train)


def test_no_setting_is_left_out():
    every_case = [CHANGES_TO_THE_LOSS, CHANGES_TO_THE_BLOCKS, CHANGES_TO_THE_TRAINING, TESTED_APART]
    names = {name for changes in every_case for _, name in cases(changes)}
    assert names.union(*CHANGES_TO_THE_RECORDS) == SETTINGS.keys()


@pytest.mark.parametrize("folder", TESTED_APART)
def test_what_is_said_to_be_tested_apart_is_given_there(folder):
    source = "".join(path.read_text() for path in (ROOT / "tests" / folder).rglob("*.py"))
    for name in TESTED_APART[folder]:
        as_keyword_key_or_flag = rf'\b{name}=|"{name}":|--{name.replace("_", "-")}\b'
        assert re.search(as_keyword_key_or_flag, source), name


@pytest.mark.full
@pytest.mark.parametrize(("base", "name"), cases(CHANGES_TO_THE_LOSS))
def test_the_loss_changes(usual_losses, base, name):
    usual = usual_losses(base)
    changed = Losses.of(task_of(base, **{name: CHANGES_TO_THE_LOSS[base][name]}))
    losses = changed.under(changed.params)
    assert np.isfinite(losses).all()
    assert not np.array_equal(losses, usual.under(usual.params))
    # New weights shift the random numbers of the rest even if nothing reads them.
    before = by_path(usual.params)
    for path, array in by_path(changed.params).items():
        if array.ndim > 1 and array.shape != np.shape(before.get(path)):
            assert changed.reads(path), path


@pytest.mark.full
@pytest.mark.parametrize(("base", "name"), cases(CHANGES_TO_THE_BLOCKS))
def test_the_blocks_change(usual_blocks, base, name):
    count = 20 if base == "atari" else 6  # A life must be lost.
    task = task_of(base, **{name: CHANGES_TO_THE_BLOCKS[base][name]})
    assert not same_arrays(blocks_of(task, count), usual_blocks(base, count))


@pytest.mark.full
@pytest.mark.parametrize("base", CHANGES_TO_THE_BLOCKS)
def test_with_no_change_the_blocks_repeat(usual_blocks, base):
    count = 20 if base == "atari" else 6
    assert same_arrays(blocks_of(task_of(base), count), usual_blocks(base, count))


@pytest.mark.full
@pytest.mark.parametrize(("base", "name"), cases(CHANGES_TO_THE_TRAINING))
def test_the_parameters_change(usual_run, run_dir, base, name):
    change = {name: CHANGES_TO_THE_TRAINING[base][name]}
    changed = parameters(qfleet.train(**settings_of(base, run_dir=run_dir, **change)))
    usual = parameters(usual_run(base))
    assert changed.keys() == usual.keys()
    assert not same_arrays(changed, usual)


@pytest.mark.parametrize("group", CHANGES_TO_THE_RECORDS, ids=", ".join)
def test_the_records_change_and_the_parameters_do_not(usual_run, run_dir, group):
    change = {name: value for name, (value, _) in group.items()}
    changed, usual = qfleet.train(**settings_of("dqn", run_dir=run_dir, **change)), usual_run("dqn")
    for name, (_, observe) in group.items():
        assert observe(changed) != observe(usual), name
    assert same_arrays(last_state(run_dir), last_state(usual.run_dir))
