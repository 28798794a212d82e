"""A PettingZoo parallel environment as one Gymnasium environment."""

import statistics
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from qfleet.envs.arrays import MASK
from qfleet.envs.mask_sources import LISTS, mask_keys
from qfleet.envs.spec import PRESENT
from qfleet.errors import InputError

_MOST_CANCELLED = 5  # Steps whose rewards sum to 0, before any whose rewards do not.


def refuse_team(agent: Any) -> InputError:
    return InputError(
        f"The agents' rewards are opposed: what {agent} gains, the others lose. They would be "
        "trained as one team, for the mean of their rewards, and none would try to win. Train one "
        f"against an opponent, as in seat={agent}, or set cooperative=true if the mean is the aim."
    )


class Team(gymnasium.Env[Any, Any]):
    """Observations, masks and actions have an entry for each agent. The reward is their mean.

    An agent that is done keeps its last observation, and its actions are dropped. It still counts
    in the mean, or one that earns less than the others would do best to leave.
    """

    def __init__(self, env: Any, action_mask: str | None = MASK, cooperative: bool = False) -> None:
        self.adapted, self.is_cooperative = env, cooperative
        self.rewards: list[Any] = []  # Of each agent, at the last step.
        self._mask_keys = mask_keys(action_mask)
        if action_mask == "auto":
            self._mask_keys += LISTS  # So that they are seen, and refused.
        self._may_be_zero_sum, self._cancelled = not cooperative, 0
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
        self._masks: dict[str, dict[Any, Any]] = {
            key: {} for key in self._mask_keys if any(key in infos.get(x, ()) for x in self.agents)
        }
        self._masks.setdefault(MASK, {})  # So that one which comes late is seen, and refused.
        return self._shown(observations, infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = dict(zip(self.agents, action, strict=True))
        acting = list(self.adapted.agents)
        observations, rewards, terminations, truncations, infos = self.adapted.step(
            {agent: actions[agent] for agent in acting}
        )
        observation, info = self._shown(observations, infos)
        are_done = all(terminations[agent] or truncations[agent] for agent in acting)
        ended = are_done and set(self.adapted.agents) <= set(acting)  # Or another has come back.
        terminated = ended and all(terminations[agent] for agent in acting)
        staying = set(acting if ended else self.adapted.agents)
        info[PRESENT] = [x in staying and not terminations.get(x) for x in self.agents]
        self.rewards = [rewards.get(agent, 0) for agent in self.agents]
        reward = statistics.fmean(self.rewards)
        if self._may_be_zero_sum and any(self.rewards):
            self._count_cancelled(reward)
        return observation, reward, terminated, ended and not terminated, info

    def render(self) -> Any:
        return self.adapted.render()

    def close(self) -> None:
        self.adapted.close()

    def _count_cancelled(self, mean: float) -> None:
        """For rewards that are too rare for a trial to find."""
        self._may_be_zero_sum = abs(mean) <= 1e-6 * max(self.rewards)
        self._cancelled += self._may_be_zero_sum
        if self._cancelled >= _MOST_CANCELLED:
            raise refuse_team(self.agents[0])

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
        info: dict[str, Any] = {}
        for key, masks in self._masks.items():
            masks |= {x: infos[x][key] for x in self.agents if key in infos.get(x, ())}
            if masks:
                info[key] = [masks.get(agent) for agent in self.agents]
        return tuple(self._observations[agent] for agent in self.agents), info
