"""Random play before a new run, to find what would make it learn or report the wrong thing."""

import collections
import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qfleet.envs.arrays import MASK
from qfleet.envs.batched import SyncEnvs
from qfleet.envs.running_statistics import refuse_drifting_wrappers
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.team import refuse_team
from qfleet.errors import InputError
from qfleet.seeds import own_global_generators

_SEEDS, _LONGEST_EPISODE = 20, 1000
_USUAL_STEPS, _MOST_STEPS = 1000, 20_000  # No more seeds are begun for a team, and for a suspect.
_STANDARD_ERRORS = 2
_SUSPECT, _OPPOSED = -0.3, -0.75  # Correlations of an agent's gains with those of the others.
_MOVES = 2000
_CHANCE = 1e-6


def refusal_after_trials(make: Callable[[], Any], spec: Spec) -> str | None:
    """Why the environment cannot be trained on, if anything. One copy is open at a time."""
    try:
        with own_global_generators(0):
            if spec.agents or spec.players:
                with contextlib.closing(make()) as env:
                    trial = _refuse_opposed_rewards if spec.agents else _refuse_hidden_sides
                    trial(env, spec)
            else:
                refuse_drifting_wrappers(make, spec)
    except InputError as error:
        return str(error)
    except Exception:  # The run will meet that fault too, and explain it.
        return None
    return None


def _refuse_opposed_rewards(env: Any, spec: Spec) -> None:
    """If what one agent of a team gains by its actions, the others lose.

    Each seed is played twice, with other actions, so that luck cancels out.
    """
    if env.unwrapped.is_cooperative:
        return
    rewards, gains = [], []
    for seed in range(_SEEDS):
        first, second = (_rewards_of_agents(env, spec, seed, attempt) for attempt in range(2))
        rewards += first + second
        gains += [x - y for x, y in zip(first, second, strict=False)]
        if len(rewards) >= _USUAL_STEPS and not _may_be_opposed(np.array(rewards), np.array(gains)):
            return
        if len(rewards) >= _MOST_STEPS:
            break
    paid, gained = np.array(rewards), np.array(gains)
    correlations = _correlations(gained)
    agent = correlations.argmin()
    products = gained[:, agent] * (gained.sum(axis=1) - gained[:, agent])
    is_beyond_chance = -products.sum() > _STANDARD_ERRORS * np.linalg.norm(products)
    # Teammates may also vie for a reward that either can earn, but then nobody pays for it.
    one_pays = ((paid.max(axis=1) > 0) & (paid.min(axis=1) < 0)).any()
    has_fixed_sum = np.allclose(gained.sum(axis=1), 0, atol=1e-6 * abs(gained).max())
    if correlations[agent] < _OPPOSED and is_beyond_chance and (one_pays or has_fixed_sum):
        raise refuse_team(spec.agents[agent])


def _may_be_opposed(rewards: np.ndarray, gains: np.ndarray) -> bool:
    """The rewards count too: a contest shows no gain while both plays have the same winner."""
    unusual = rewards - np.median(rewards, axis=0)
    return bool(min(_correlations(gains).min(), _correlations(unusual).min()) < _SUSPECT)


def _refuse_hidden_sides(env: Any, spec: Spec) -> None:
    """If both players see the same, and yet what a move does depends on who makes it."""
    game, envs, random = env.unwrapped.adapted, SyncEnvs([env], spec), np.random.default_rng(0)
    # For each position, action and aspect of an outcome: what came of it for each player.
    outcomes: dict[Any, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
    observation = envs.reset(0)
    for _ in range(_MOVES):
        views = [game.observe(player) for player in spec.players]
        if any(not np.array_equal(*field.stack(views)) for field in spec.fields):
            return
        mover, action = game.agent_selection, spec.random_actions(observation, random)
        move, step = (_features(observation), action.tobytes()), envs.step(action)
        outcomes[move, "reward"][mover].append(np.sign(step.reward[0]))
        outcomes[move, "next"][mover].append(_features(step.final_observation or step.observation))
        observation = step.observation
    if any(len(each) == 2 and _differ(*each.values()) for each in outcomes.values()):
        raise InputError(
            "Both players of this game get the same observation, which does not show whose turn "
            "it is, and yet the same move does one thing for one and another for the other. "
            "Self-play has one network for both, so show the game from the mover's side. Or train "
            f"one of them against an opponent, as in seat={spec.players[0]}."
        )


def _rewards_of_agents(env: Any, spec: Spec, seed: int, attempt: int) -> list[np.ndarray]:
    """At each step of an episode."""
    envs, random = SyncEnvs([env], spec, resets=False), np.random.default_rng([seed, attempt])
    rewards = []
    with own_global_generators(seed):
        observation = envs.reset(seed)
        for _ in range(_LONGEST_EPISODE):
            step = envs.step(spec.random_actions(observation, random))
            rewards.append(np.array(env.unwrapped.rewards, np.float64).ravel())
            observation = step.observation
            if step.ended[0]:
                break
    return rewards


def _correlations(gains: np.ndarray) -> np.ndarray:
    """Of each agent's column with the sum of the others. 0 where either never differs from 0."""
    others = gains.sum(axis=1, keepdims=True) - gains
    spread = np.linalg.norm(gains, axis=0) * np.linalg.norm(others, axis=0)
    return (gains * others).sum(axis=0) / np.where(spread > 0, spread, 1)


def _features(observation: Observation) -> int:
    return hash(tuple(array.tobytes() for name, array in observation.items() if name != MASK))


def _differ(first: list[Any], second: list[Any]) -> bool:
    """Whether two samples have no value in common, and are too large for that to be chance."""
    if not set(first).isdisjoint(second):
        return False
    ways_to_part = 2 ** len({*first, *second})
    return ways_to_part / math.comb(len(first) + len(second), len(first)) < _CHANCE
