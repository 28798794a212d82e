"""pgx's games for one player."""

from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from qfleet.envs.arrays import MASK
from qfleet.envs.in_jax.base import EnvState, JaxEnv, Outcome
from qfleet.errors import InputError


class PgxEnv(JaxEnv):
    def __init__(self, env: Any) -> None:
        if env.num_players != 1:
            raise InputError(
                f"pgx's {env.id} is for {env.num_players} players, and qfleet plays only its "
                "games for one: 2048 and the MinAtar games."
            )
        super().__init__()
        self._env = env
        state = jax.eval_shape(env.init, jax.random.PRNGKey(0))
        shown, [count] = state.observation, state.legal_action_mask.shape
        low, high = (-np.inf, np.inf) if shown.dtype.kind == "f" else (0, 1)
        board = spaces.Box(low, high, shown.shape, shown.dtype)
        self.observation_space = spaces.Dict(
            {"observation": board, MASK: spaces.MultiBinary(count)}
        )
        self.action_space = spaces.Discrete(count)

    def _reset(self, key: jax.Array) -> EnvState:
        return EnvState(_shown(state := self._env.init(key)), state)

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Outcome]:
        state = self._env.step(state, action, key)
        return state, Outcome(_shown(state), state.rewards, state.terminated, state.truncated)


def _shown(state: Any) -> dict[str, Any]:
    return {"observation": state.observation, MASK: state.legal_action_mask}
