"""A PettingZoo parallel environment as one Gymnasium environment."""

import statistics
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from qfleet.envs.arrays import MASK
from qfleet.errors import InputError


class Team(gymnasium.Env[Any, Any]):
    """Observations, masks and actions have an entry for each agent. The reward is their mean.

    An agent that is done keeps its last observation, and its actions are dropped.
    """

    def __init__(self, env: Any) -> None:
        self.adapted = env
        self.agents = tuple(env.possible_agents)
        self.member_observation_space = self._shared("observation_space")
        self.member_action_space = self._shared("action_space")
        self.observation_space = spaces.Tuple([self.member_observation_space] * len(self.agents))
        self.action_space = batch_space(self.member_action_space, len(self.agents))
        self.metadata = dict(getattr(env, "metadata", {}))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.adapted.reset(seed=seed)
        if absent := [agent for agent in self.agents if agent not in observations]:
            raise InputError(f"{absent[0]} is absent at reset, but every agent must start there.")
        self._observations: dict[Any, Any] = {}
        self._masks: dict[Any, Any] = {}
        return self._shown(observations, infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = dict(zip(self.agents, action, strict=True))
        acting = list(self.adapted.agents)
        observations, rewards, terminations, truncations, infos = self.adapted.step(
            {agent: actions[agent] for agent in acting}
        )
        observation, info = self._shown(observations, infos)
        terminated = all(terminations[agent] for agent in acting)
        ended = all(terminations[agent] or truncations[agent] for agent in acting)
        reward = statistics.fmean(rewards.get(agent, 0) for agent in acting)
        return observation, reward, terminated, ended and not terminated, info

    def render(self) -> Any:
        return self.adapted.render()

    def close(self) -> None:
        self.adapted.close()

    def _shared(self, kind: str) -> Any:
        first, *others = (getattr(self.adapted, kind)(agent) for agent in self.agents)
        for agent, space in zip(self.agents[1:], others, strict=True):
            if space != first:
                raise InputError(
                    f"The {kind} of {agent} is {space}, but that of {self.agents[0]} is {first}. "
                    "Agents share one network, so pad them to one space, as SuperSuit does."
                )
        return first

    def _shown(self, observations: Any, infos: Any) -> tuple[Any, dict[str, Any]]:
        self._observations |= observations
        self._masks |= {a: infos[a][MASK] for a in self.agents if MASK in infos.get(a, ())}
        info = {MASK: [self._masks.get(agent) for agent in self.agents]} if self._masks else {}
        return tuple(self._observations[agent] for agent in self.agents), info
