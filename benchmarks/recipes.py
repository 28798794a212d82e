"""Where each contender's search for the fastest recipe starts, and how it moves from there."""

import random
from typing import Any

from qfleet.config.layers import new_config

Recipe = dict[str, Any]  # In the library's own names. The search may change each of them.

_OURS = """
    envs_per_actor hidden_sizes batch_size samples_per_insert learning_rate target_update_period
    epsilon_decay_steps n_step discount normalize_observations
"""
_NEAR_ONE = ("discount", "gamma", "gae_lambda")
# RL Baselines3 Zoo's hyperparams/ppo.yml, with the first values of CartPole's schedules.
_ZOO = {"envs": 16, "net_arch": [64, 64], "batch_size": 64, "n_epochs": 4, "learning_rate": 3e-4}
_ZOO |= {"ent_coef": 0.0, "normalize": False}
_ZOO_PPO: dict[str, Recipe] = {
    "cartpole": _ZOO
    | {"envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "learning_rate": 1e-3}
    | {"gamma": 0.98, "gae_lambda": 0.8},
    "acrobot": _ZOO | {"n_steps": 256, "gamma": 0.99, "gae_lambda": 0.94, "normalize": True},
    "lunar_lander": _ZOO | {"n_steps": 1024, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
}
# The zoo's recipes aim at few steps. This change aims at few seconds.
_QUICK = {"envs": 32, "n_steps": 64, "batch_size": 512, "n_epochs": 8, "learning_rate": 3e-3}
_QUICK |= {"normalize": True}


def starts(task: str, who: str) -> list[Recipe]:
    """A DQN starts from qfleet's preset, with normalisation and without."""
    if who.endswith("ppo"):
        return [_ZOO_PPO[task] | _QUICK, _ZOO_PPO[task]]
    preset = new_config(task.replace("_", "-"), {})
    if who == "qfleet":
        recipe = {name: getattr(preset, name) for name in _OURS.split()}
        return [recipe, recipe | {"normalize_observations": not preset.normalize_observations}]
    group, per_update = 16, preset.batch_size / (preset.samples_per_insert or 1)
    recipe = {
        "envs": preset.envs_per_actor,
        "net_arch": preset.hidden_sizes,
        "batch_size": preset.batch_size,
        "train_freq": group,  # SBX compiles a group of updates into one scan.
        "gradient_steps": round(group * preset.envs_per_actor / per_update),
        "learning_rate": preset.learning_rate,
        "target_update_interval": round(preset.target_update_period * per_update),
        "exploration_steps": preset.epsilon_decay_steps,
        "n_steps": preset.n_step,
        "gamma": preset.discount,
    }
    return [recipe | {"normalize": x} for x in (True, False)]


def varied(recipe: Recipe, generator: random.Random) -> Recipe:
    """With two of its settings doubled, halved or switched."""
    names = generator.sample([name for name in recipe if recipe[name] != 0 or "norm" in name], 2)
    return recipe | {x: _scaled(x, recipe[x], generator.choice([0.5, 2])) for x in names}


def _scaled(name: str, value: Any, factor: float) -> Any:
    match value:
        case bool():
            return not value
        case int():
            return max(1, round(value * factor))
        case float():
            return 1 - (1 - value) * factor if name in _NEAR_ONE else value * factor
    return [_scaled(name, x, factor) for x in value]
