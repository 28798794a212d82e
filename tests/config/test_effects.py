"""Every setting, changed, changes something that can be seen."""

import functools

import numpy as np
import pytest
import safetensors.numpy

from qfleet.agents.registry import SETTINGS
from tests.support import checkpoints_of, last_state, rows_of, same_arrays, toy, train_tiny

pytestmark = pytest.mark.slow

DQN = {"target_update_period": 5, "epsilon_decay_steps": 400, "learning_rate": 0.05}
DQN |= {"checkpoint_every": 0}  # So that the checkpoint of step 0 is kept.
QUANTILE_COUNTS = ("num_quantiles", "target_quantiles", "acting_quantiles", "cosines")
SHOWN = {
    "observations": np.eye(4),
    "actions": [0, 1, 0],
    "rewards": [1] * 3,
    "terminations": [0] * 3,
}
ATARI = {"env": "ALE/Breakout-v5", "envs_per_actor": 1, "eval_episodes": 1, "eval_max_steps": 2}
ATARI |= {"steps": 300, "screen_size": 36, "epsilon": 0.5}
BASES = {
    "dqn": DQN,
    "noisy": DQN | {"noisy": True},
    "c51": DQN | {"distributional": True, "v_min": 0, "v_max": 10, "num_atoms": 5},
    "images": DQN | {"env": "MinAtar/Breakout-v1", "steps": 300},
    "atari": DQN | ATARI,
    "r2d2": DQN
    | {"agent": "r2d2", "memory": "gru", "sequence_length": 8, "burn_in": 2, "memory_size": 4},
    "rescaled": DQN | {"value_rescale": True},
    "iqn": DQN | {"agent": "iqn"} | dict.fromkeys(QUANTILE_COUNTS, 4),
    "fqf": DQN | {"agent": "fqf", "num_quantiles": 4, "cosines": 4, "fraction_learning_rate": 0.01},
    "dqfd": DQN | {"agent": "dqfd", "demonstrations": [SHOWN], "pretraining_steps": 8},
    "bdq": DQN | {"agent": "bdq", "env": "MountainCarContinuous-v0", "eval_max_steps": 5},
    "branches": DQN
    | {"agent": "bdq", "env": "tests.agents.tasks:Dials", "env_kwargs": {"length": 9}},
    **{
        agent: DQN | {"agent": agent} for agent in ("m-dqn", "sac-discrete", "q-lambda", "boot-dqn")
    },
}
CHANGES_TO_LEARNING = {
    "dqn": {
        "env": "Acrobot-v1",
        "env_kwargs": {"sutton_barto_reward": True},
        "agent": "rainbow",
        "steps": 700,
        "torso": toy("own_torso"),
        "actors": 2,
        "envs_per_actor": 5,
        "vectorization": "sync",
        "exploration": "ladder",
        "epsilon": 0,
        "epsilon_start": 0.5,
        "epsilon_end": 0.5,
        "epsilon_decay_steps": 100,
        "exploration_hold": 3,
        "ez_greedy": True,
        "frame_stack": 2,
        "normalize_observations": True,
        "normalize_rewards": False,
        "learning_rate_schedule": "cosine",
        "reward_scale": 0.1,
        "reward_clip": 0.5,
        "compute_dtype": "bfloat16",
        "seed": 1,
        "min_replay_size": 200,
        "max_replay_size": 150,
        "samples_per_insert": 3,
        "priority_exponent": 0,
        "importance_sampling_exponent": 0,
        "importance_sampling_anneal_steps": 300,
        "n_step": 1,
        "discount": 0.5,
        "double": False,
        "huber_loss_parameter": 0.1,
        "batch_size": 8,
        "learning_rate": 0.01,
        "adam_epsilon": 0.01,
        "max_gradient_norm": 0.01,
        "target_update_period": 6,
        "target_update_rate": 0.5,
        "block_steps": 4,
        "updates_per_call": 2,
        "prefetch_size": 0,
        "hidden_sizes": (8, 8),
        "activation": "tanh",
        "layer_norm": False,
        "orthogonal_init": True,
        "dueling": False,
        "noisy": True,
        "distributional": True,
        "value_rescale": True,
        "hl_gauss": True,
        "l2_weight": 0.1,
        "discounts": (0.5, 0.9),
    },
    "noisy": {"noise": "independent", "sigma_zero": 0.1},
    "c51": {"num_atoms": 7, "v_min": -5, "v_max": 20},
    "images": {"normalize_images": True, "sticky_actions": 0.5, "torso": "impala"},
    "atari": {"frame_skip": 3, "max_pool": False, "screen_size": 44, "noop_max": 0}
    | {"sticky_actions": 0, "full_action_space": True, "terminal_on_life_loss": True},
    "r2d2": {"memory": "lstm", "sequence_length": 6, "burn_in": 0, "memory_size": 5},
    "rescaled": {"rescale_eps": 0.1},
    "iqn": dict.fromkeys(QUANTILE_COUNTS, 3) | {"kappa": 0.1, "cvar": 0.25},
    "fqf": {"fraction_learning_rate": 0.001, "fraction_entropy_weight": 10},
    "dqfd": {"demonstrations": None, "pretraining_steps": 16, "margin": 0.1}
    | {"margin_weight": 0.1, "n_step_weight": 0.1},
    "bdq": {"action_bins": 3},
    "branches": {"branch_target": "per_branch"},
    "m-dqn": {"temperature": 1, "munchausen_alpha": 0.1, "munchausen_clip": -0.01},
    "sac-discrete": {"target_entropy": 0.9, "temperature_learning_rate": 0.1},
    "q-lambda": {"trace_decay": 0.1},
    "boot-dqn": {"prior_scale": 0.5},
}


def parameters(run_dir, index):
    state = safetensors.numpy.load_file(checkpoints_of(run_dir)[index])
    return {name: x for name, x in state.items() if name.startswith("params/")}


def evaluations(result):
    return sum("eval_return" in row for row in rows_of(result.run_dir))


CHANGES_TO_RECORDS = {
    "eval_every": (200, evaluations),
    "eval_episodes": (7, lambda result: result.summary["eval_return"]),
    "eval_max_steps": (3, lambda result: result.summary["eval_return"]),
    "eval_epsilon": (1, lambda result: result.summary["eval_return"]),
    "replay_compression": (True, lambda result: any(result.run_dir.rglob("*.lz4"))),
    "checkpoint_every": (1e-9, lambda result: checkpoints_of(result.run_dir)[-1].name),
    "checkpoint_replay": (False, lambda result: any(result.run_dir.glob("checkpoints/replay-*"))),
}
# These have tests of their own, which need more than a second run to compare with.
TESTED_APART = {"run_dir", "launch", "replay", "private_network", "init_from"}
TESTED_APART |= {"progress", "on_metrics", "address", "cpus_per_actor", "max_restarts"}
TESTED_APART |= {"step_timeout", "learner_devices", "learner_device", "inference"}
TESTED_APART |= {"stop_at_return", "wrappers", "observation_keys", "action_mask", "mask_layout"}
TESTED_APART |= {"max_copies", "novelty_bonus", "ensemble_size", "seat", "opponent"}
TESTED_APART |= {"data", "columns", "cql_weight", "bcq_threshold", "one_decision", "cooperative"}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return functools.cache(lambda base: train_tiny(tmp_path_factory.mktemp(base), **BASES[base]))


def test_no_setting_is_left_out():
    learning = {name for changes in CHANGES_TO_LEARNING.values() for name in changes}
    assert learning | CHANGES_TO_RECORDS.keys() | TESTED_APART == SETTINGS.keys()


@pytest.mark.full
@pytest.mark.parametrize(
    ("base", "name"), [(base, name) for base in BASES for name in CHANGES_TO_LEARNING[base]]
)
def test_the_parameters_change(baseline, run_dir, base, name):
    train_tiny(run_dir, **BASES[base] | {name: CHANGES_TO_LEARNING[base][name]})
    before, after = (parameters(folder, -1) for folder in (baseline(base).run_dir, run_dir))
    assert not same_arrays(after, before)
    # An array of a new name or shape differs even if nothing reads it, so it must be trained too.
    first = parameters(run_dir, 0)
    for key in (key for key in after if after[key].shape != np.shape(before.get(key))):
        assert (after[key] != first[key]).any(), key


@pytest.mark.parametrize("name", CHANGES_TO_RECORDS)
def test_the_records_change_and_the_parameters_do_not(baseline, run_dir, name):
    value, observe = CHANGES_TO_RECORDS[name]
    assert observe(train_tiny(run_dir, **DQN | {name: value})) != observe(baseline("dqn"))
    assert same_arrays(last_state(run_dir), last_state(baseline("dqn").run_dir))
