"""A small loop that joins an agent to an environment."""

import math
from typing import Any

from qfleet.envs.dm import as_dm_env
from qfleet.errors import InputError


class EnvironmentLoop:
    """Runs any agent with Acme's `Actor` interface in a dm-env or Gymnasium environment."""

    def __init__(self, environment: Any, agent: Any) -> None:
        self._environment = as_dm_env(environment)
        self._agent = agent

    def run_episode(self) -> dict[str, float]:
        """Plays and learns for one episode. Returns `episode_return` and `episode_length`."""
        timestep = self._environment.reset()
        self._agent.observe_first(timestep)
        episode_return, length = 0.0, 0
        while not timestep.last():
            action = self._agent.select_action(timestep.observation)
            timestep = self._environment.step(action)
            self._agent.observe(action, timestep)
            self._agent.update()
            episode_return += float(timestep.reward)
            length += 1
        return {"episode_return": episode_return, "episode_length": length}

    def run(
        self, num_episodes: int | None = None, num_steps: int | None = None
    ) -> list[dict[str, float]]:
        """Runs whole episodes until either count is reached. Returns the result of each."""
        if num_episodes is None and num_steps is None:
            raise InputError("Give num_episodes or num_steps.")
        episodes, steps = (math.inf if n is None else n for n in (num_episodes, num_steps))
        results: list[dict[str, float]] = []
        while len(results) < episodes and steps > 0:
            results.append(self.run_episode())
            steps -= results[-1]["episode_length"]
        return results
