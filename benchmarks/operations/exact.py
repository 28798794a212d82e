"""A problem's optimum, and any policy's worth, with no sampling error."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from benchmarks.operations.problem import MaskedProblem, Problem

# Discounting this little gives the long-run mean, of a periodic or a split chain too.
_VANISHING = 1e-10


class Model:
    """The chances and mean rewards of every state that can be reached. State 0 is the start.

    A policy is given as `choices`: an action for each state.
    """

    def __init__(self, kind: type[Problem]) -> None:
        self.problem = problem = kind()
        states, numbers = [problem.start], {problem.start: 0}
        rows, columns, chances, rewards = [], [], [], []
        for state in states:  # Which grows, until no new state turns up.
            for action, is_allowed in enumerate(problem.allowed(state)):
                row, mean = len(rewards), 0.0 if is_allowed else -np.inf
                for chance, following, reward, *_ in (
                    problem.outcomes(state, action) if is_allowed else ()
                ):
                    mean += chance * reward
                    if following is None:
                        continue
                    if following not in numbers:
                        numbers[following] = len(states)
                        states.append(following)
                    rows.append(row)
                    columns.append(numbers[following])
                    chances.append(chance)
                rewards.append(mean)
        self.moves = sparse.csr_array((chances, (rows, columns)), (len(rewards), len(states)))
        self.rewards = np.reshape(rewards, (len(states), problem.actions))
        self.states = states
        self.masks = np.isfinite(self.rewards)
        self.observations = np.array([problem.observe(state) for state in states], np.float32)

    @functools.cached_property
    def best_choices(self) -> np.ndarray:
        """By backward induction if the problem ends, and else by relative value iteration."""
        values = np.zeros(len(self.rewards))
        while True:
            worths = self.rewards + (self.moves @ values).reshape(self.rewards.shape)
            change = worths.max(axis=1) - values
            if self.problem.is_endless:
                change -= change[0]
            if np.abs(change).max() < 1e-8:
                return worths.argmax(axis=1)
            values += change

    @functools.cached_property
    def optimum(self) -> float:
        """Where episodes are cut, no policy sees the cut coming, so this is the long run's best."""
        return self.worth(self.best_choices)

    def worth(self, choices: Any, paid: np.ndarray | None = None) -> float:
        """What a run reports: the expected return, or the reward per step if no episode ends.

        `paid` takes the place of the rewards.
        """
        paid = self.rewards if paid is None else paid
        rows = np.ravel_multi_index((np.arange(len(self.rewards)), choices), self.rewards.shape)
        rewards, moves = paid.ravel()[rows], self.moves[rows]
        if not np.isfinite(rewards).all():
            raise ValueError("The policy takes an action that is not allowed.")
        if self.problem.time_limit:
            returns = np.zeros(len(rewards))
            for _ in range(self.problem.time_limit):
                returns = rewards + moves @ returns
            return float(returns[0])
        reached = np.sort(sparse.csgraph.breadth_first_order(moves, 0, return_predecessors=False))
        rewards, moves = rewards[reached], moves[reached][:, reached]
        identity, start = sparse.eye_array(len(reached)), np.eye(1, len(reached))[0]
        if not self.problem.is_endless:
            return float(linalg.spsolve((identity - moves).T, start, "NATURAL") @ rewards)
        visits = linalg.spsolve((identity - (1 - _VANISHING) * moves).T, start)
        return float(visits @ rewards / visits.sum())

    def gap(self, choices: Any) -> float:
        """How far the policy's worth is from the optimum, in percent of the optimum."""
        return 100 * (self.optimum - self.worth(choices)) / abs(self.optimum)

    def choices_of(self, policy: Callable[..., Any]) -> np.ndarray:
        """Of a policy that takes a batch of observations, and of masks if the problem has them."""
        masks = [self.masks] if isinstance(self.problem, MaskedProblem) else []
        return np.asarray(policy(self.observations, *masks))

    def rule_choices(self, **parameters: float) -> np.ndarray:
        rule = functools.partial(self.problem.rule, **parameters)
        return np.array([rule(observation) for observation in self.observations.tolist()])

    def merit(self, choices: Any) -> float:
        """What a rule is tuned for."""
        return self.worth(choices)

    def tuned_rule(self) -> dict[str, float]:
        """The best parameters of the whole grid."""
        grid = self.problem.rule_grid
        points = (dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values()))
        return max(points, key=lambda point: self.merit(self.rule_choices(**point)))


@functools.cache
def model_of(kind: type[Problem]) -> Model:
    return Model(kind)
