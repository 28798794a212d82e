"""Evaluates a self-play policy: it takes one side of each game, and an opponent the other."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from qfleet.actors.exploration import exploration_noise
from qfleet.actors.forward import Choice
from qfleet.actors.loop import ActingLoop, Move
from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.opponents import illegal_move, opponent_rule
from qfleet.envs.rules import Rule
from qfleet.envs.spec import Observation, Spec

# Two greedy policies would repeat one game, so each opens with up to this many random moves.
LONGEST_OPENING = 3


class Match(NamedTuple):
    """The opponent is a user's `rule`, a `rival` policy, or else random play."""

    spec: Spec
    rule: Callable[..., Any] | None = None
    rival: Callable[[Observation], Choice] | None = None

    @classmethod
    def of(cls, config: Config, spec: Spec) -> "Match | None":
        """Against the run's `opponent`. None if there is no self-play."""
        return cls(spec, opponent_rule(config)) if spec.players else None

    def moves(
        self, loop: ActingLoop, config: Config, random: np.random.Generator, first_game: int
    ) -> Iterator[Move]:
        """Of one game in each environment, with the policy's rewards. It begins the even games."""
        shape, observation = loop.scores_shape, loop.first_observation
        count, per_game = shape[0], (-1, *[1] * (len(shape) - 2))
        is_policys, is_playing = (first_game + np.arange(count)) % 2 == 0, np.ones(count, bool)
        opening = random.integers(LONGEST_OPENING + 1, size=count) * bool(self.rival)
        rules = [Rule("opponent", self.rule) for _ in range(count)] if self.rule else []
        for time in itertools.count():
            epsilon = np.where(time < opening, 1, np.where(is_policys, config.eval_epsilon, 1))
            noise = exploration_noise(epsilon.reshape(per_game), shape, random)
            rows = np.flatnonzero(is_playing & ~is_policys & (time >= opening))
            if len(rows) and (rules or self.rival):
                chosen = self._choose(observation, rows, rules)
                noise[rows] = 1e100 * (chosen[..., None] == np.arange(shape[-1]))
            step = (move := loop.step(noise)).step
            yield move._replace(
                step=step._replace(reward=np.where(is_policys, 1, -1) * step.reward)
            )
            observation, is_playing = step.observation, is_playing & ~step.ended
            is_policys ^= step.discount < 0

    def _choose(self, observation: Observation, rows: np.ndarray, rules: list[Rule]) -> np.ndarray:
        if self.rival:
            return (
                self.rival({n: x[:, None] for n, x in observation.items()}).scores[rows].argmax(-1)
            )
        return np.array(
            [self._ask(rules[i], jax.tree.map(lambda x, i=i: x[i], observation)) for i in rows]
        )

    def _ask(self, rule: Rule, flat: Observation) -> np.ndarray:
        """The rule sees the observation in the environment's own form."""
        spec, allowed = self.spec, flat.get(MASK, self.spec.actions.exists)
        nest, masks = spec.nest(flat), {spec.mask_key: allowed.astype(np.int8)}
        nest = nest | masks if spec.mask_source == "observation" else nest
        action = rule(nest, masks if spec.mask_source == "info" else {})
        try:
            [index] = spec.encode(np.asarray(spec.actions.unnested([action])))
        except SpecError:
            raise illegal_move(action) from None
        if not np.take_along_axis(allowed, np.asarray(index)[..., None], axis=-1).all():
            raise illegal_move(action)
        return index
