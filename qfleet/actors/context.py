"""What an agent is shown beside the environment's observation."""

import numpy as np

from qfleet.actors.visits import Visits
from qfleet.envs.batched import Step
from qfleet.envs.spec import GAMMA, LAST_ACTION, LAST_REWARD, VISITED, Observation


class Context:
    """Adds `gammas`, if any, and the last action and reward, if given the shape of an action.

    At an episode's start the last action is -1. With `hides_rewards`, every other episode shows
    0 for each reward, so that a policy learns to act also for a caller who passes none.
    """

    def __init__(
        self,
        action_shape: tuple[int, ...] | None,
        gammas: np.ndarray | None = None,
        hides_rewards: bool = False,
        counts_visits: bool = False,
    ) -> None:
        self._action_shape = action_shape
        self._constant = {} if gammas is None else {GAMMA: gammas.astype(np.float32)}
        self._hides_rewards = hides_rewards
        self._counts_visits = counts_visits

    def first(self, observation: Observation) -> Observation:
        count = len(next(iter(observation.values())))
        self._is_hidden = (np.arange(count) % 2 == 1) & self._hides_rewards
        if self._counts_visits:
            self._visits = Visits.begin(observation)
            observation = observation | {VISITED: self._visits.distinct}
        if self._action_shape is not None:
            action = np.full((count, *self._action_shape), -1, np.int32)
            observation = observation | {LAST_ACTION: action, LAST_REWARD: np.zeros(count, "f4")}
        return observation | self._constant

    def after(self, actions: np.ndarray, step: Step) -> Step:
        added = dict(self._constant)
        if self._action_shape is not None:
            added[LAST_ACTION] = actions.astype(np.int32)
            added[LAST_REWARD] = np.where(self._is_hidden, 0, step.reward).astype(np.float32)
        if self._counts_visits:
            added[VISITED] = self._visits.distinct  # A final observation adds nothing.
        if not added:
            return step
        if final := step.final_observation:
            final = final | {name: x[step.ended] for name, x in added.items()}
        if self._action_shape is not None:
            added[LAST_ACTION][step.first], added[LAST_REWARD][step.first] = -1, 0
            self._is_hidden ^= step.first & self._hides_rewards
        if self._counts_visits:
            self._visits = self._visits.after(step.observation, step.first)
            added[VISITED] = self._visits.distinct
        return step._replace(observation=step.observation | added, final_observation=final)
