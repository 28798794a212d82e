"""What each agent's name stands for, and recipes tuned for well-known environments."""

from typing import Any, NamedTuple


class Agent(NamedTuple):
    about: str
    parts: dict[str, Any]  # These define the agent, so they beat a preset.


class Preset(NamedTuple):
    settings: dict[str, Any]
    distributional: dict[str, Any]  # Changes for agents that learn distributions.


AGENTS = {
    "dqn": Agent("Double Q-learning with n-step returns and prioritised replay", {}),
    "rainbow": Agent(
        "dqn with dueling streams, C51, noisy layers and an annealed importance exponent",
        {"dueling": True, "distributional": True, "noisy": True},
    ),
    "c51": Agent(
        "rainbow with every part but C51 switched off",
        {"distributional": True, "double": False, "n_step": 1, "priority_exponent": 0.0},
    ),
}

# Convolutions cost far more per sample, and frames far more memory, than vectors do.
IMAGE_DEFAULTS = {"batch_size": 32, "samples_per_insert": 4.0, "learning_rate": 2.5e-4}

PRESETS = {
    "cartpole": Preset(
        {"env": "CartPole-v1", "steps": 100_000, "eval_every": 5000, "eval_episodes": 20},
        {"v_min": 0.0, "v_max": 100.0},
    ),
    "acrobot": Preset({"env": "Acrobot-v1", "steps": 150_000}, {"v_min": -100.0, "v_max": 0.0}),
    "mountain-car": Preset(
        {"env": "MountainCar-v0", "steps": 300_000, "normalize_observations": True},
        {"v_min": -100.0, "v_max": 0.0},
    ),
    "lunar-lander": Preset(
        {"env": "LunarLander-v3", "steps": 400_000}, {"v_min": -200.0, "v_max": 200.0}
    ),
}
