"""Recipes for Atari and MinAtar. docs/games.md lists where each departs from its paper."""

from typing import Any

from qfleet.config.presets.preset import Preset

ATARI: dict[str, Any] = {
    "frame_stack": 4,
    "reward_clip": 1.0,
    "hidden_sizes": (512,),
    "replay_compression": True,
    "eval_every": 250_000,
    "eval_max_steps": 27_000,  # A whole game: 108,000 frames.
    "eval_epsilon": 0.001,  # Or a policy that never serves would stand still for all of them.
}
_PAPERS = ATARI | {
    "env": "ALE/Pong-v5",
    "steps": 50_000_000,
    "torso": "nature",
    "batch_size": 32,
    "samples_per_insert": 8.0,
    "max_replay_size": 1_000_000,
    "block_steps": 4,
    "checkpoint_every": 600.0,
}
_RAINBOW = _PAPERS | {"agent": "rainbow", "priority_exponent": 0.5}
_CLIPPED_SUPPORT = {"v_min": -10.0, "v_max": 10.0}

MINATAR: dict[str, Any] = {
    "envs_per_actor": 32,
    "block_steps": 16,
    "hidden_sizes": (64,),
    "batch_size": 128,
    "samples_per_insert": 4.0,
    "learning_rate": 2e-3,
    "adam_epsilon": 1e-4,
    "discount": 0.97,
    "min_replay_size": 5000,
    "max_replay_size": 300_000,
    "target_update_period": 100,
    "epsilon_end": 0.01,
    "epsilon_decay_steps": 50_000,
    "eval_every": 200_000,
    "eval_episodes": 32,
}

PRESETS = {
    "atari-dqn": Preset(
        _PAPERS
        | {
            "double": False,
            "n_step": 1,
            "priority_exponent": 0.0,
            "learning_rate": 1e-4,
            "adam_epsilon": 1.5e-4,
            "max_gradient_norm": None,
            "min_replay_size": 50_000,
            "target_update_period": 2500,
            "epsilon_end": 0.1,
            "epsilon_decay_steps": 1_000_000,
            "eval_epsilon": 0.05,
        },
        _CLIPPED_SUPPORT,
    ),
    "atari-rainbow": Preset(
        _RAINBOW
        | {
            "learning_rate": 6.25e-5,
            "adam_epsilon": 1.56e-4,
            "min_replay_size": 20_000,
            "target_update_period": 2000,
            "sigma_zero": 0.1,
        },
        _CLIPPED_SUPPORT,
    ),
    "atari-100k": Preset(
        _RAINBOW
        | {
            "steps": 100_000,
            "sticky_actions": 0.0,
            "terminal_on_life_loss": True,
            "torso": "data-efficient",
            "hidden_sizes": (256,),
            "envs_per_actor": 1,
            "learning_rate": 1e-4,
            "adam_epsilon": 1.5e-4,
            "samples_per_insert": 32.0,
            "min_replay_size": 1600,
            "max_replay_size": 100_000,
            "target_update_period": 2000,
            "n_step": 20,
            "sigma_zero": 0.1,
            "eval_every": 0,
        },
        _CLIPPED_SUPPORT,
    ),
    "atari-apex": Preset(
        _PAPERS
        | {
            "launch": "ray",
            "actors": 8,
            "envs_per_actor": 128,  # In all: it is shared among the actors.
            "block_steps": 16,
            "exploration": "ladder",
            "dueling": True,
            "batch_size": 512,
            "samples_per_insert": None,
            "learning_rate": 6.25e-5,
            "adam_epsilon": 1.5e-4,
            "max_gradient_norm": 40.0,
            "min_replay_size": 50_000,
            "max_replay_size": 2_000_000,
            "target_update_period": 2500,
        },
        _CLIPPED_SUPPORT,
    ),
    "atari-btr": Preset(
        _PAPERS
        | {
            "agent": "m-iqn",
            "torso": "impala-btr",
            "dueling": True,
            "noisy": True,
            "double": False,
            "envs_per_actor": 64,
            "block_steps": 1,
            "batch_size": 256,
            "samples_per_insert": 4.0,
            "learning_rate": 1e-4,
            "adam_epsilon": 1.95e-5,
            "min_replay_size": 200_000,
            "max_replay_size": 2**20,
            "target_update_period": 500,
            "discount": 0.997,
            "priority_exponent": 0.2,
            "epsilon": None,
            "epsilon_end": 0.01,
            "epsilon_decay_steps": 2_000_000,
        },
        _CLIPPED_SUPPORT,
        agents={"m-iqn": {"num_quantiles": 8, "target_quantiles": 8, "acting_quantiles": 8}},
    ),
    "pong": Preset(
        ATARI
        | {
            "env": "ALE/Pong-v5",
            "sticky_actions": 0.0,
            "steps": 400_000,
            "screen_size": 50,
            "torso": "data-efficient",
            "normalize_images": True,
            "hidden_sizes": (256,),
            "layer_norm": True,
            "double": False,
            "batch_size": 64,
            "samples_per_insert": 4.0,
            "learning_rate": 1e-3,
            "adam_epsilon": 1e-5,
            "n_step": 8,
            "discount": 0.98,
            "min_replay_size": 3000,
            "target_update_period": 50,
            "epsilon_end": 0.01,
            "epsilon_decay_steps": 15_000,
            "eval_every": 100_000,
            "eval_episodes": 8,
        },
        {"v_min": -3.0, "v_max": 3.0},
        # The ladder explores more, which long returns would hold, and its actors' parameters lag.
        {"layer_norm": False, "dueling": True, "double": True, "n_step": 5, "learning_rate": 5e-4}
        | {"samples_per_insert": 8.0, "min_replay_size": 5000, "target_update_period": 200},
    ),
    "minatar": Preset(
        MINATAR
        | {
            "env": "MinAtar/Breakout-v0",
            "agent": "rainbow",
            "steps": 1_500_000,
            "torso": "glimpse",
            "hidden_sizes": (128, 64),
            "envs_per_actor": 64,
            "batch_size": 64,
            "samples_per_insert": 2.0,
            "learning_rate_schedule": "cosine",
            "discount": 0.98,
            "epsilon_end": 0.002,
            "epsilon_decay_steps": 100_000,
        },
        {"v_min": 0.0, "v_max": 10.0, "num_atoms": 21},
        agents={"rainbow": {"noisy": False}},  # Its noise is dear on a CPU.
    ),
}
