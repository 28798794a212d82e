"""Logs of random, mediocre and mixed play. Peers import this too, so qfleet is not."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from examples.inventory import Inventory, reorder

KINDS = ("random", "mediocre", "mixed")
NOISE = 0.2  # The chance that a rule's action is replaced by a random one.
Rule = Callable[[np.ndarray], int]


class Problem(NamedTuple):
    label: str
    make: Callable[[], Any]
    mediocre: Rule  # Flawed in itself, so that cloning it without the noise is not enough.
    good: Rule
    rows: int


def _balance(*weights: float) -> Rule:
    return lambda observation: int(observation @ weights > 0)


def _land(lead: float) -> Rule:
    """Steers towards the pad. `lead` is how much it heeds its speed of descent."""

    def rule(observation: np.ndarray) -> int:
        x, y, speed_x, speed_y, angle, spin, *legs = observation
        turn = 0.5 * (np.clip(0.5 * x + speed_x, -0.4, 0.4) - angle) - spin
        lift = 0.5 * (0.55 * abs(x) - y) - lead * speed_y
        if any(legs):
            turn, lift = 0, -0.5 * speed_y
        if lift > max(abs(turn), 0.05):
            return 2
        return 0 if abs(turn) <= 0.05 else 3 if turn < 0 else 1

    return rule


def reorder_late(observation: np.ndarray) -> int:
    return 5 if observation[:3].sum() < 1500 else 0


PROBLEMS = {
    "cartpole": Problem(
        "CartPole",
        lambda: gymnasium.make("CartPole-v1"),
        _balance(-0.1, -0.1, 1, 0.15),
        _balance(0.1, 0.5, 10, 2),
        30_000,
    ),
    "lunar-lander": Problem(
        "LunarLander", lambda: gymnasium.make("LunarLander-v3"), _land(0.2), _land(0.5), 100_000
    ),
    "inventory": Problem("Inventory", Inventory, reorder_late, reorder, 30_000),
}


def write_log(
    path: Path, env: Any, rules: list[Rule | None], rows: int, seed: int, noise: float = NOISE
) -> float:
    """Whole episodes, each by the next of the rules; None plays at random. Their mean return."""
    random, actions = np.random.default_rng(seed), env.action_space.n
    names = [f"x{index}" for index in range(env.observation_space.shape[0])]
    names += ["action", "reward", "terminated", "truncated", "action_probability"]
    lines: list[list[Any]] = []
    episode, total = 0, 0.0
    while len(lines) < rows:
        observation, _ = env.reset(seed=int(random.integers(2**31)))
        rule, step, ended = rules[episode % len(rules)], 0, False
        while not ended:
            chances = np.full(actions, (noise if rule else 1) / actions)
            if rule:
                chances[rule(observation)] += 1 - noise
            action = int(chances.cumsum().searchsorted(random.random() * chances.sum()))
            following, reward, terminated, truncated, _ = env.step(action)
            outcome = [action, reward, int(terminated), int(truncated), chances[action]]
            lines.append([episode, step, *observation, *outcome])
            observation, step, ended = following, step + 1, terminated or truncated
            total += reward
        episode += 1
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["episode", "step", *names], *lines])
    return float(total / episode)


def write_play(path: Path, name: str, kind: str, seed: int) -> float:
    problem = PROBLEMS[name]
    rules = {"random": [None], "mediocre": [problem.mediocre]}
    rules["mixed"] = [None, problem.mediocre, problem.good]
    return write_log(path, problem.make(), rules[kind], problem.rows, seed)
