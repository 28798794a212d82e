"""Trains sb3-contrib's RecurrentPPO, and prints the time and score of each greedy evaluation."""

import argparse
import json
import time
from importlib import metadata
from typing import Any

from w1_common import pin_to_cores

# What RL Baselines3 Zoo publishes for CartPoleNoVel (hyperparams/ppo_lstm.yml).
ZOO = {"envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "learning_rate": 1e-3}
ZOO |= {"gamma": 0.98, "gae_lambda": 0.8, "decay_steps": 100_000}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("--goal", type=float, required=True)
    parser.add_argument("--eval-every", type=int, required=True, help="environment steps")
    parser.add_argument("--episodes", type=int, required=True, help="in each evaluation")
    parser.add_argument("--limit", type=float, required=True, help="seconds until it gives up")
    parser.add_argument("--changes", type=json.loads, default={}, help="to the recipe, as JSON")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def mean_return(model: Any, envs: Any) -> float:
    """Of the first episode of each environment."""
    import numpy as np

    observations, state = envs.reset(), None
    playing, totals = np.ones(envs.num_envs, bool), np.zeros(envs.num_envs)
    while playing.any():
        shown = model.get_vec_normalize_env().normalize_obs(observations)
        actions, state = model.predict(shown, state, deterministic=True)
        observations, rewards, ended, _ = envs.step(actions)
        totals += rewards * playing
        playing &= ~ended
    return float(totals.mean())


def main() -> None:
    started, options = time.time(), parse_options()
    pin_to_cores(options.cores)

    import gymnasium
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(options.cores)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)

    def make(count: int) -> DummyVecEnv:
        return DummyVecEnv([lambda: gymnasium.make(options.env, disable_env_checker=True)] * count)

    recipe = ZOO | options.changes
    envs, rate, budget = (
        make(recipe.pop("envs")),
        recipe.pop("learning_rate"),
        recipe.pop("decay_steps"),
    )
    policy = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64}
    policy |= {
        "net_arch": {"pi": [64], "vf": [64]},
        "optimizer_kwargs": {"fused": True, "eps": 1e-5},
    }
    is_box = isinstance(envs.observation_space, gymnasium.spaces.Box)
    model = RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(envs, norm_obs=is_box, gamma=recipe["gamma"]),
        learning_rate=lambda left: rate * max(0, left),
        clip_range=lambda left: 0.2 * max(0, left),
        policy_kwargs=policy,
        seed=options.seed,
        device="cpu",
        **recipe,
    )
    model.set_logger(Logger(folder=None, output_formats=[]))
    trial, curve = make(options.episodes), []
    trial.seed(10**6 * (options.seed + 1))

    def goes_on(*_: object) -> bool:
        if model.num_timesteps >= (len(curve) + 1) * options.eval_every:
            score = mean_return(model, trial)
            curve.append((time.time(), model.num_timesteps, score))
        is_solved = curve and curve[-1][2] >= options.goal
        return not is_solved and time.time() - started < options.limit

    model.learn(budget, callback=goes_on, log_interval=None)
    versions = {name: metadata.version(name) for name in ("sb3-contrib", "torch", "popgym")}
    print(json.dumps({"curve": curve, "versions": versions}), flush=True)


if __name__ == "__main__":
    main()
