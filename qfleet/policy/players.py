"""Saved policies, rules and random play, each playing whole episodes from given seeds.

A rule needs observations as the environment gives them, and may take actions that no run can. So
this is the loop that a user would write, and not the acting loop, which works on checked arrays.
"""

import contextlib
import hashlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from qfleet.actors.greedy import Sample
from qfleet.actors.horizon import PlayLimits, limits_of, warm_up_steps
from qfleet.agents.task import Task
from qfleet.envs.arrays import MASK, flags, numbers
from qfleet.envs.dm import NO_TURN, DmAsGymnasium
from qfleet.envs.masks import rows_of
from qfleet.envs.rules import Rule
from qfleet.messages import Horizon, Measure
from qfleet.policy.loading import Policy
from qfleet.seeds import derive_seed, own_global_generators


class Player(Protocol):
    def begin(self, seed: int) -> None: ...

    def act(self, observation: Any, info: dict[str, Any], reward: float) -> Any: ...


class PolicyPlayer:
    def __init__(self, policy: Policy, task: Task) -> None:
        self._policy, self._spec = policy, task.spec
        self._epsilon, self._random_player = task.config.eval_epsilon, RandomPlayer(task)

    def begin(self, seed: int) -> None:
        self._policy.reset()
        self._random_player.begin(seed)
        self._random = np.random.default_rng(derive_seed(seed, "epsilon"))

    def act(self, observation: Any, info: dict[str, Any], reward: float) -> Any:
        mask = info[MASK] if self._spec.mask_source == "info" else None
        if agents := self._spec.agents:
            masks = mask and dict(zip(agents, mask, strict=True))
            action = self._policy(dict(zip(agents, observation, strict=True)), masks, reward=reward)
            action = list(action.values())
        else:
            action = self._policy(observation, mask, reward=reward)
        explores = self._random.random() < self._epsilon
        return self._random_player.act(observation, info, reward) if explores else action


class RandomPlayer:
    """Takes only allowed actions."""

    def __init__(self, task: Task) -> None:
        self._spec = task.spec

    def begin(self, seed: int) -> None:
        self._random = np.random.default_rng(derive_seed(seed, "random play"))

    def act(self, observation: Any, info: dict[str, Any], reward: float) -> Any:
        spec = self._spec
        shown = spec.stack([observation], [info]) if spec.mask_source else {}
        return spec.actions.for_each_env(spec.random_actions(shown, self._random))[0]


class RulePlayer:
    """In a team the rule is asked for each agent."""

    def __init__(self, name: str, rule: Callable[..., Any], task: Task) -> None:
        self._name, self._given, self._is_team = name, rule, bool(task.spec.agents)

    def begin(self, seed: int) -> None:
        self._rule = Rule(self._name, self._given)

    def act(self, observation: Any, info: dict[str, Any], reward: float) -> Any:
        if not self._is_team:
            return self._rule(observation, info)
        infos = [{MASK: mask} for mask in info[MASK]] if MASK in info else [{}] * len(observation)
        return list(map(self._rule, observation, infos))


class _Episode(NamedTuple):
    earned: float
    steps: int
    has_ended: bool
    fingerprint: bytes | None


def play(player: Player, task: Task, seeds: Sequence[int], horizon: Horizon) -> Sample:
    """One episode for each seed, which is given to `reset` as it is.

    Where only the constructor's seed counts, as in dm-env, each episode has a new copy.
    """
    limits, episodes = limits_of(task.config, horizon), []
    fingerprints: set[bytes | None] = set()
    with contextlib.ExitStack() as stack:
        env = None
        for seed in seeds:
            with own_global_generators(seed):
                if env is None or horizon.repeats or isinstance(env.unwrapped, DmAsGymnasium):
                    stack.close()
                    env = stack.enter_context(contextlib.closing(task.source.make(seed)))
                player.begin(seed)
                episode = _episode(player, env, seed, limits, len(fingerprints) < 2)
            episodes.append(episode)
            fingerprints.add(episode.fingerprint)
            if episode.has_ended:
                horizon = horizon.joined(Horizon(longest=episode.steps))
            else:  # The others are not waited for.
                horizon = horizon.joined(Horizon(waited=episode.steps))
                limits = limits._replace(wait=limits.cut_at)
    cut = sum(not episode.has_ended for episode in episodes)
    measure = Measure(
        is_per_step=limits.is_per_step,
        cut=cut,
        cut_at=limits.cut_at if cut else None,
        are_identical=len(fingerprints) == 1 and len(episodes) > 1,
    )
    steps = sum(episode.steps for episode in episodes)
    return Sample([episode.earned for episode in episodes], measure, horizon, steps)


def copies_repeat(player: Player, task: Task, seed: int, horizon: Horizon) -> bool:
    """Whether a copy plays one episode whatever the seed of `reset`, and another copy another."""
    limits = limits_of(task.config, horizon, is_final=False)

    def fingerprints(made_with: int, resets: list[int]) -> set[bytes | None]:
        found = set()
        with (
            own_global_generators(made_with),
            contextlib.closing(task.source.make(made_with)) as env,
        ):
            for reset in resets:
                with own_global_generators(reset):
                    player.begin(seed)
                    found.add(_episode(player, env, reset, limits, is_traced=True).fingerprint)
        return found

    own = fingerprints(seed, [seed, seed + 1])
    return len(own) == 1 and own != fingerprints(seed + 1, [seed])


def _episode(player: Player, env: Any, seed: int, limits: PlayLimits, is_traced: bool) -> _Episode:
    if isinstance(env, VectorEnv):
        env = _FirstOfVector(env)
    (observation, info), reward = env.reset(seed=seed), 0.0
    rewards: list[float] = []
    has_ended, digest = False, hashlib.sha256()
    while len(rewards) < limits.wait and not has_ended:
        info = info or {}
        action = None if NO_TURN in info else player.act(observation, info, reward)
        observation, reward, *endings, info = env.step(action)
        rewards.append(reward := numbers([reward], "reward")[0])
        has_ended = bool(flags(endings, "terminated or truncated").any())
        if is_traced:
            for leaf in jax.tree.leaves((observation, reward)):
                digest.update(np.asarray(leaf).tobytes())
    if limits.is_per_step and not has_ended:
        earned = statistics.fmean(rewards[warm_up_steps(limits.cut_at) :])
    else:
        earned = math.fsum(rewards if has_ended else rewards[: limits.cut_at])
    return _Episode(earned, len(rewards), has_ended, digest.digest() if is_traced else None)


class _FirstOfVector:
    """The other copies take the same actions, and are ignored."""

    def __init__(self, env: VectorEnv) -> None:
        self._env = env

    def reset(self, seed: int) -> Any:
        count = self._env.num_envs
        is_gymnasiums = hasattr(self._env.unwrapped, "env_fns")  # Alike, so every action is legal.
        return self._first(*self._env.reset(seed=[seed] * count if is_gymnasiums else seed))  # type: ignore[arg-type]

    def step(self, action: Any) -> Any:
        space, count = self._env.single_action_space, self._env.num_envs
        empty: Any = create_empty_array(space, count)
        actions = concatenate(space, [action] * count, empty)
        observations, *results, infos = self._env.step(actions)
        observation, info = self._first(observations, infos)
        return observation, *(x[0] for x in results), info

    def _first(self, observations: Any, infos: Any) -> Any:
        info = {MASK: rows_of(infos[MASK])[0]} if MASK in (infos or ()) else {}
        return next(iterate(self._env.observation_space, observations)), info
