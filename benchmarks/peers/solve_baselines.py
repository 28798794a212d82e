"""Trains the DQN of SBX or Stable-Baselines3 until a greedy evaluation reaches a goal."""

import argparse
import importlib
import json
import os
import time
from importlib import metadata
from typing import Any

from w1_common import pin_to_cores

EPISODES = 16
PACKAGES = {
    "sbx": ("sbx-rl", "jax", "gymnasium"),
    "sb3": ("stable-baselines3", "torch", "gymnasium"),
}

# The settings that RL Baselines3 Zoo publishes for DQN (hyperparams/dqn.yml).
_ZOO = {"envs": 1, "net_arch": [256, 256], "gamma": 0.99}
_ZOO_SLOW = _ZOO | {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": 4,
    "exploration_steps": 12_000,
    "exploration_final_eps": 0.1,
}
# qfleet's presets, as far as these libraries have the settings.
_PRESET = {
    "envs": 16,
    "batch_size": 128,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "learning_rate": 1e-3,
    "target_update_interval": 400,
    "train_freq": 32,
    "gradient_steps": 64,  # SBX compiles a group into one scan, so large ones are fastest.
    "exploration_steps": 10_000,
    "exploration_final_eps": 0.05,
}
RECIPES = {
    "zoo": {
        "CartPole-v1": _ZOO
        | {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_steps": 8000,
            "exploration_final_eps": 0.04,
        },
        "Acrobot-v1": _ZOO_SLOW,
        "LunarLander-v3": _ZOO_SLOW,
    },
    "preset": {
        "CartPole-v1": _PRESET
        | {"net_arch": [128, 128], "gamma": 0.99, "n_steps": 5, "exploration_final_eps": 0.02}
        | {"train_freq": 16, "gradient_steps": 32, "learning_rate": 2e-3},
        "Acrobot-v1": _PRESET
        | {"net_arch": [128, 64], "gamma": 0.98, "n_steps": 3, "exploration_steps": 5000}
        | {"buffer_size": 50_000, "target_update_interval": 800},
        "LunarLander-v3": _PRESET
        | {"net_arch": [64, 64], "gamma": 0.995, "n_steps": 8, "learning_rate": 2e-3}
        | {"gradient_steps": 32},
    },
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=PACKAGES)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("env", choices=RECIPES["zoo"])
    parser.add_argument("--goal", type=float, required=True)
    parser.add_argument("--eval-every", type=int, required=True, help="environment steps")
    parser.add_argument("--limit", type=float, required=True, help="seconds until it gives up")
    parser.add_argument("--changes", type=json.loads, default={}, help="to the recipe, as JSON")
    parser.add_argument("--cores", type=int, default=1, help="a second slows both libraries")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def mean_return(model: Any, envs: list[Any], seed: int) -> float:
    """Of the first episode of each environment."""
    import numpy as np

    playing = {env: env.reset(seed=seed + i)[0] for i, env in enumerate(envs)}
    observations, total = np.array(list(playing.values())), 0.0
    while playing:
        actions, _ = model.predict(observations, deterministic=True)
        for i, env in enumerate(envs):
            if env in playing:
                observations[i], reward, terminated, truncated, _ = env.step(actions[i])
                total += float(reward)
                if terminated or truncated:
                    del playing[env]
    return total / len(envs)


def main() -> None:
    started, options = time.time(), parse_options()
    pin_to_cores(options.cores)
    # SBX gets a compilation cache, since qfleet has one.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = "runs/benchmarks/sbx-cache"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    import gymnasium
    import torch
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(options.cores)
    torch.set_flush_denormal(True)
    is_sbx = options.library == "sbx"
    library = importlib.import_module("sbx" if is_sbx else "stable_baselines3")

    def make() -> gymnasium.Env:
        return gymnasium.make(options.env, disable_env_checker=True)

    recipe, budget = RECIPES[options.recipe][options.env] | options.changes, 10**9
    policy = {"net_arch": recipe.pop("net_arch")}
    model = library.DQN(
        "MlpPolicy",
        DummyVecEnv([make] * recipe.pop("envs")),
        policy_kwargs=policy | ({} if is_sbx else {"optimizer_kwargs": {"fused": True}}),
        exploration_fraction=recipe.pop("exploration_steps") / budget,
        seed=options.seed,
        device="cpu",
        **recipe,
    )
    model.set_logger(Logger(folder=None, output_formats=[]))
    envs = [make() for _ in range(EPISODES)]
    evaluations, solved_at = 0, None

    def goes_on(*_: object) -> bool:
        nonlocal evaluations, solved_at
        if model.num_timesteps >= (evaluations + 1) * options.eval_every:
            evaluations += 1
            if mean_return(model, envs, 10**6 * options.seed + 100 * evaluations) >= options.goal:
                solved_at = time.time()
        return solved_at is None and time.time() - started < options.limit

    model.learn(budget, callback=goes_on, log_interval=None)
    versions = {package: metadata.version(package) for package in PACKAGES[options.library]}
    result = {"solved_at": solved_at, "steps": model.num_timesteps, "versions": versions}
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
