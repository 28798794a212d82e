"""An operations problem: one description of its dynamics, which is simulated and also solved."""

import abc
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

State = tuple[int, ...]
Outcome = tuple[float, State | None, float]  # Its chance, the next state or the end, its reward.

_LISTED: dict[tuple[type, State, int], list[Outcome]] = {}  # So that a step costs little.


class Problem(gymnasium.Env[np.ndarray, int], abc.ABC):
    """A finite Markov decision process, and the simple rule that its field would use."""

    label: ClassVar[str]
    rule_grid: ClassVar[Mapping[str, Sequence[float]]]  # The search for the rule's parameters.
    start: ClassVar[State]
    highest: ClassVar[Sequence[float]]  # Of each number in an observation. The lowest is 0.
    actions: ClassVar[int]
    is_endless: ClassVar[bool] = False  # No state ends it.
    time_limit: ClassVar[int | None] = None  # Where an endless problem's episodes are cut.
    steps_taken: ClassVar[int] = 0  # By all copies of all problems in this process.

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.array(self.highest, np.float32))
        self.action_space = spaces.Discrete(self.actions)
        self.state, self.elapsed = self.start, 0

    @abc.abstractmethod
    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        """All that can follow, in an order that gives each policy the same luck on one seed."""

    @classmethod
    @abc.abstractmethod
    def rule(cls, observation: Any) -> int:
        """Its parameters are keywords, whose defaults are the best of `rule_grid`."""

    def observe(self, state: State) -> Sequence[float]:
        return state

    def allowed(self, state: State) -> list[bool]:
        return [True] * self.actions

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.state, self.elapsed = self.start, 0
        return np.array(self.observe(self.state), np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Any]:
        if not self.allowed(self.state)[action]:
            raise ValueError(f"Action {action} is not allowed in state {self.state}.")
        _, following, reward, *info = self._draw(int(action))
        self.state, self.elapsed = following or self.state, self.elapsed + 1
        Problem.steps_taken += 1
        observation = np.array(self.observe(self.state), np.float32)
        ends = following is None, self.elapsed == self.time_limit
        return observation, float(reward), *ends, dict(*info)

    def _draw(self, action: int) -> Outcome:
        key = type(self), self.state, action
        if key not in _LISTED:
            _LISTED[key] = list(self.outcomes(self.state, action))
        luck = self.np_random.random()
        for outcome in _LISTED[key]:
            luck -= outcome[0]
            if luck < 0:
                break
        return outcome


class MaskedProblem(Problem):
    """One that shows which actions are allowed, by the method that both libraries look for."""

    def action_masks(self) -> np.ndarray:
        return np.array(self.allowed(self.state))


@functools.cache
def poisson(mean: float, most: int) -> list[float]:
    """The chances of 0 to `most`, where the last has the whole tail."""
    chances = [math.exp(-mean) * mean**count / math.factorial(count) for count in range(most)]
    return [*chances, max(1 - sum(chances), 0)]


@functools.cache
def binomial(trials: int, chance: float) -> tuple[float, ...]:
    """The chances of 0 to `trials` successes."""
    return tuple(
        math.comb(trials, count) * chance**count * (1 - chance) ** (trials - count)
        for count in range(trials + 1)
    )


@functools.cache
def jointly(*draws: Sequence[float]) -> list[tuple[float, tuple[int, ...]]]:
    """Each combination of independent counts, after its chance."""
    combinations = np.ndindex(*map(len, draws))
    return [(math.prod(map(operator.getitem, draws, counts)), counts) for counts in combinations]
