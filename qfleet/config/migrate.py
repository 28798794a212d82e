"""Brings the settings that earlier releases stored up to date, as they are read.

This is the only place that knows of old behaviour. A stored run lacks the settings that came after
it, and ran as if they had the values in `ABSENT`. So that table never changes, whatever becomes of
the defaults. A new setting whose default changes what a run does adds the value that does not.
"""

import types
from collections.abc import Mapping
from typing import Any

from qfleet.agents.registry import is_users, takes
from qfleet.config.presets import PRESETS
from qfleet.config.settings import GENERAL

ABSENT: Mapping[str, Any] = types.MappingProxyType(
    {
        "env_kwargs": {},
        "agent": "dqn",
        "learning_rate_schedule": "constant",
        "torso": None,
        "init_from": None,
        "stop_at_return": None,
        "eval_every": 10000,
        "eval_episodes": 10,
        "eval_epsilon": 0.0,
        "eval_max_steps": None,
        "checkpoint_every": 60.0,
        "checkpoint_replay": True,
        "progress": True,
        "on_metrics": None,
        "wrappers": (),
        "observation_keys": (),
        "action_mask": "action_mask",
        "mask_layout": None,
        "seat": None,
        "opponent": "random",
        "cooperative": False,
        "max_copies": None,
        "data": None,
        "columns": {},
        "one_decision": False,
        "launch": "local",
        "private_network": False,
        "address": None,
        "cpus_per_actor": 1.0,
        "max_restarts": 10,
        "step_timeout": 60.0,
        "actors": 1,
        "envs_per_actor": 16,
        "vectorization": "auto",
        "inference": "auto",
        "exploration": "schedule",
        "epsilon": None,
        "epsilon_start": 1.0,
        "epsilon_end": 0.05,
        "epsilon_decay_steps": 40000,
        "exploration_hold": 1,
        "ez_greedy": False,
        "novelty_bonus": 0.0,
        "discounts": (),
        "action_bins": None,
        "frame_stack": 1,
        "normalize_observations": False,
        "normalize_images": False,
        "normalize_rewards": False,
        "reward_clip": None,
        "reward_scale": 1.0,
        "frame_skip": 4,
        "max_pool": True,
        "screen_size": 84,
        "noop_max": 30,
        "sticky_actions": None,
        "full_action_space": False,
        "terminal_on_life_loss": False,
        "seed": 0,
        "replay": "embedded",
        "min_replay_size": 1000,
        "max_replay_size": 100000,
        "replay_compression": False,
        "samples_per_insert": 16.0,
        "priority_exponent": 0.6,
        "importance_sampling_exponent": 0.4,
        "importance_sampling_anneal_steps": None,
        "n_step": 3,
        "discount": 0.99,
        "double": True,
        "huber_loss_parameter": 1.0,
        "value_rescale": False,
        "rescale_eps": 0.001,
        "batch_size": 128,
        "learning_rate": 0.001,
        "adam_epsilon": 1e-08,
        "l2_weight": 0.0,
        "max_gradient_norm": 10.0,
        "target_update_period": 100,
        "target_update_rate": 1.0,
        "block_steps": 8,
        "updates_per_call": None,
        "prefetch_size": 1,
        "learner_device": "auto",
        "learner_devices": 1,
        "compute_dtype": "float32",
        "hidden_sizes": (128, 128),
        "activation": "relu",
        "layer_norm": False,
        "orthogonal_init": False,
        "dueling": False,
        "noisy": False,
        "noise": "factorised",
        "sigma_zero": 0.5,
        "distributional": False,
        "num_atoms": 51,
        "v_min": None,
        "v_max": None,
        "memory": "none",
        "memory_size": 64,
        "sequence_length": 128,
        "burn_in": 8,
        "hl_gauss": False,
        "trace_decay": 0.8,
        "demonstrations": None,
        "pretraining_steps": 2000,
        "margin": 0.8,
        "margin_weight": 1.0,
        "n_step_weight": 1.0,
        "branch_target": "mean",
        "num_quantiles": 32,
        "kappa": 1.0,
        "cosines": 64,
        "target_quantiles": 32,
        "acting_quantiles": 32,
        "cvar": 1.0,
        "fraction_learning_rate": 1e-05,
        "fraction_entropy_weight": 0.01,
        "temperature": 0.03,
        "munchausen_alpha": 0.9,
        "munchausen_clip": -1.0,
        "target_entropy": 0.5,
        "temperature_learning_rate": 0.001,
        "ensemble_size": 10,
        "prior_scale": 3.0,
        "cql_weight": 0.05,
        "bcq_threshold": 0.1,
        "max_simulator_steps": None,
        "rule": None,
        "start_from_rule": False,
        "truncation_ends": False,
        "advantage_decay": 0.0,
        "candidates": None,
        "time_unit": None,
        "own_rewards": False,
        "measures": (),
        "limits": (),
    }
)


def filled_in(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings as this release would have written them.

    Settings that are already whole come back unchanged.
    """
    settings = respelled(stored)
    if "one_decision" not in stored:  # That marks the releases in which these were so.
        settings.setdefault("cooperative", True)  # Any team was trained for its mean reward.
        if settings.get("eval_max_steps") == 10_000:  # It was the default, and nobody's choice.
            settings["eval_max_steps"] = None
    agent = settings.get("agent", ABSENT["agent"])
    for name, value in ABSENT.items():
        if name in GENERAL or (takes(agent, name) and not is_users(agent)):
            settings.setdefault(name, dict(value) if isinstance(value, dict) else value)
        elif not takes(agent, name) and settings.get(name, value) == value:
            settings.pop(name, None)  # The first releases stored every agent's settings.
    return settings


def may_be_unchosen(name: str, value: Any) -> bool:
    """Whether a config that marks nothing may have this value from a default or from a preset."""
    sources = [ABSENT]
    for preset in PRESETS.values():
        sources += [preset.settings, preset.distributional, preset.several_actors]
        sources += preset.agents.values()
    return any(name in source and source[name] == value for source in sources)


def respelled(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings of a run or a policy, with today's words for the same values."""
    settings = dict(stored)
    if settings.get("normalize_observations") is True:  # No later release stores `true`.
        settings["normalize_observations"] = "variance"
    return settings
