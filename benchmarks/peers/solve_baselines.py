"""Trains DQN or PPO, of SBX or Stable-Baselines3, until a greedy evaluation reaches a goal."""

import argparse
import importlib
import json
import time
from importlib import metadata
from typing import Any

from w1_common import pin_to_cores

EPISODES = 16
PACKAGES = {
    "sbx": ("sbx-rl", "jax", "gymnasium"),
    "sb3": ("stable-baselines3", "torch", "gymnasium"),
}
_DQN = {"buffer_size": 100_000, "learning_starts": 1000, "exploration_final_eps": 0.02}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=PACKAGES)
    parser.add_argument("algorithm", choices=("dqn", "ppo"))
    parser.add_argument("env")
    parser.add_argument("--recipe", type=json.loads, required=True, help="as JSON")
    parser.add_argument("--goal", type=float, required=True)
    parser.add_argument("--eval-every", type=int, required=True, help="environment steps")
    parser.add_argument("--limit", type=float, required=True, help="seconds until it gives up")
    parser.add_argument("--cores", type=int, default=1, help="a second slows both libraries")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def mean_return(model: Any, envs: list[Any], seed: int) -> float:
    """Of the first episode of each environment."""
    import numpy as np

    normalizer = model.get_vec_normalize_env()
    playing = {env: env.reset(seed=seed + i)[0] for i, env in enumerate(envs)}
    observations, total = np.array(list(playing.values())), 0.0
    while playing:
        shown = normalizer.normalize_obs(observations) if normalizer else observations
        actions, _ = model.predict(shown, deterministic=True)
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

    import gymnasium
    import torch
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

    torch.set_num_threads(options.cores)
    torch.set_flush_denormal(True)
    is_sbx = options.library == "sbx"
    library = importlib.import_module("sbx" if is_sbx else "stable_baselines3")

    def make() -> gymnasium.Env:
        return gymnasium.make(options.env, disable_env_checker=True)

    recipe, budget = options.recipe, 10**9
    training: VecEnv = DummyVecEnv([make] * recipe.pop("envs"))
    if recipe.pop("normalize"):
        is_ppo = options.algorithm == "ppo"  # As is usual, DQN keeps its rewards as they are.
        training = VecNormalize(training, norm_reward=is_ppo, gamma=recipe["gamma"])
    if options.algorithm == "dqn":
        recipe |= _DQN | {"exploration_fraction": recipe.pop("exploration_steps") / budget}
    policy = {"net_arch": recipe.pop("net_arch")}
    policy |= {} if is_sbx else {"optimizer_kwargs": {"fused": True, "eps": 1e-5}}
    model = getattr(library, options.algorithm.upper())(
        "MlpPolicy", training, policy_kwargs=policy, seed=options.seed, device="cpu", **recipe
    )
    model.set_logger(Logger(folder=None, output_formats=[]))
    envs = [make() for _ in range(EPISODES)]
    period, updates, solved_at = 0, 0, None

    def goes_on(*_: object) -> bool:
        nonlocal period, updates, solved_at
        # PPO's rollout may span several periods, and the same policy is not played again.
        if model.num_timesteps // options.eval_every > period and model._n_updates > updates:
            period, updates = model.num_timesteps // options.eval_every, model._n_updates
            if mean_return(model, envs, 10**6 * options.seed + 100 * period) >= options.goal:
                solved_at = time.time()
        return solved_at is None and time.time() - started < options.limit

    model.learn(budget, callback=goes_on, log_interval=None)
    versions = {package: metadata.version(package) for package in PACKAGES[options.library]}
    result = {"solved_at": solved_at, "steps": model.num_timesteps, "versions": versions}
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
