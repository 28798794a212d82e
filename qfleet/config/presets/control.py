"""Recipes tuned for Gymnasium's control tasks, and for POPGym's."""

from typing import Any

from qfleet.config.presets.preset import Preset

_CLASSIC = {
    "block_steps": 4,
    "n_step": 5,
    "target_update_period": 50,
    "normalize_observations": True,
    "eval_episodes": 16,
}
# Dueling, noisy and C51 layers cost several times as much per update, so they get fewer units.
_SMALL = {"hidden_sizes": (64, 64)}
_LIGHT = _SMALL | {"num_atoms": 31}
_FEW_QUANTILES = _SMALL | {"num_quantiles": 8, "kappa": 10.0}
# Without the layer norm, FQF's values run away on some seeds.
_EMBEDDED = _FEW_QUANTILES | {"cosines": 16, "layer_norm": True}
_DRAWN = {"target_quantiles": 8, "acting_quantiles": 8}
# Many small, quick updates, for heads that are dear or that bootstrap after one step.
_BRISK = {"batch_size": 64, "samples_per_insert": 8.0, "learning_rate": 2e-3}
_BRISK |= {"target_update_period": 25}
_CARTPOLE_AGENTS: dict[str, Any] = {
    "c51": _BRISK | {"steps": 100_000},
    "r2d2": {"reward_scale": 1.0, "memory_size": 32, "sequence_length": 32, "learning_rate": 2e-3}
    | {"huber_loss_parameter": 1.0, "target_update_period": 25},
    "pqn": _SMALL | {"reward_scale": 0.1, "trace_decay": 0.95, "learning_rate": 2e-3},
    "qr-dqn": _BRISK | _FEW_QUANTILES,
    "qr-rainbow": _BRISK | _FEW_QUANTILES | {"epsilon": None},  # Noise alone is too little.
    "iqn": _BRISK | _EMBEDDED | _DRAWN,
    "fqf": _BRISK | _EMBEDDED,
    "m-iqn": _BRISK | _EMBEDDED | _DRAWN | {"layer_norm": False},
    "soft-q": _BRISK | _SMALL | {"steps": 150_000, "temperature": 0.3, "layer_norm": True},
    "boot-dqn": _BRISK | {"hidden_sizes": (64, 32), "epsilon": None, "steps": 100_000},
    "sac-discrete": _BRISK | _SMALL | {"steps": 100_000},
}

PRESETS = {
    "cartpole": Preset(
        _CLASSIC
        | {
            "env": "CartPole-v1",
            "steps": 80_000,
            "envs_per_actor": 32,
            "eval_episodes": 32,
            "eval_every": 5000,
            "epsilon_end": 0.02,
            "epsilon_decay_steps": 10_000,
        },
        _LIGHT
        | {
            "v_min": 0.0,
            "v_max": 100.0,
            "num_atoms": 21,
            "learning_rate": 2e-3,
            "samples_per_insert": 12.0,
            "target_update_period": 25,
        },
        # The ladder explores less than the schedule, so it needs more random play and more time.
        # Blocks and samples may cross between processes, so it is best to send few.
        _BRISK | {"min_replay_size": 3000, "steps": 100_000, "block_steps": 16},
        _CARTPOLE_AGENTS,
    ),
    "acrobot": Preset(
        _CLASSIC
        | {
            "env": "Acrobot-v1",
            "eval_episodes": 48,
            "block_steps": 8,
            "hidden_sizes": (128, 64),
            "dueling": True,
            "normalize_observations": False,  # With it, short exploration misses the goal.
            "reward_scale": 0.1,
            "max_replay_size": 50_000,
            "n_step": 3,
            "discount": 0.98,
            "target_update_period": 100,
            "steps": 200_000,
            "epsilon_decay_steps": 5000,
        },
        _LIGHT | {"v_min": -50.0, "v_max": 0.0},
        agents={"dqn": {"priority_exponent": 0.0}},
    ),
    "mountain-car": Preset(
        _CLASSIC
        | {
            "env": "MountainCar-v0",
            "steps": 200_000,
            "hidden_sizes": (64, 64),
            "learning_rate": 2e-3,
            "n_step": 3,
            # Only a sustained push finds the goal, so even noisy agents follow the schedule.
            "exploration_hold": 20,
            "epsilon": None,
        },
        _LIGHT | {"v_min": -100.0, "v_max": 0.0},
    ),
    "pendulum": Preset(
        _CLASSIC
        | {
            "env": "Pendulum-v1",
            "agent": "bdq",
            "action_bins": 11,
            "steps": 60_000,
            "n_step": 3,
            "discount": 0.97,
            "reward_scale": 0.1,
            "eval_episodes": 32,
        },
        _LIGHT | {"v_min": -500.0, "v_max": 0.0},
    ),
    "lunar-lander": Preset(
        _CLASSIC
        | {
            "env": "LunarLander-v3",
            "steps": 240_000,
            "eval_every": 20_000,
            "eval_episodes": 32,
            "block_steps": 8,
            "hidden_sizes": (64, 64),
            "layer_norm": True,
            "dueling": True,
            "samples_per_insert": 8.0,
            "learning_rate": 2e-3,
            "target_update_period": 25,
            "n_step": 8,
            "discount": 0.995,
            "epsilon_decay_steps": 10_000,
        },
        {"v_min": -250.0, "v_max": 250.0},
    ),
    "popgym": Preset(
        {"env": "popgym:popgym-RepeatFirstEasy-v0", "agent": "r2d2", "steps": 60_000}
        | {"eval_every": 4000, "eval_episodes": 32, "epsilon_decay_steps": 5000, "discount": 0.9}
        | {"hidden_sizes": (32,), "learning_rate": 8e-3, "samples_per_insert": 24.0},
        {},
        agents={"r2d2": {"memory_size": 32, "sequence_length": 64, "n_step": 3}},
    ),
}
