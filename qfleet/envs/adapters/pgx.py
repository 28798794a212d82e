"""pgx's games: alone or in self-play as pure functions, and one seat by PettingZoo's interface."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.envs.adapters.in_jax import EnvState, JaxEnv, JaxStep, key_on_cpu, splitting
from qfleet.envs.adapters.interface import AdapterOptions, Env, Maker
from qfleet.envs.arrays import MASK
from qfleet.envs.games import self_play_error
from qfleet.errors import unknown_name


def find(env_id: str, config: Config) -> Maker:
    return Maker(functools.partial(_make, env_id.partition(":")[2]), is_trusted=True)


def adapt(env: Any, options: AdapterOptions) -> Env:
    return PgxEnv(env)


def as_turns(env: Any) -> "PgxTurns":
    return PgxTurns(env)


def _make(name: str, /, **keywords: Any) -> Any:
    pgx = references.import_module("pgx")
    if name not in pgx.available_envs():
        raise unknown_name("pgx game", name, pgx.available_envs())
    keywords.pop("render_mode", None)
    game = pgx.make(name)
    return type(game)(**keywords) if keywords else game


class PgxEnv(JaxEnv):
    """A game of pgx for one player, or for two in self-play."""

    def __init__(self, env: Any) -> None:
        if env.num_players > 2:
            raise self_play_error(f"pgx's {env.id} has {env.num_players}", _players(env))
        super().__init__()
        self._env = env
        self.players = _players(env) if env.num_players == 2 else ()
        self.observation_space, self.action_space = _spaces(env)

    def _reset(self, key: jax.Array) -> EnvState:
        state = self._env.init(key)
        return EnvState(_shown(state), state)

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, JaxStep]:
        mover, state = state.current_player, self._env.step(state, action, key)
        outcome = JaxStep(_shown(state), state.rewards[mover], state.terminated, state.truncated)
        if not self.players:
            return state, outcome
        sign = jnp.where(state.current_player == mover, 1.0, -1.0)
        return state, outcome._replace(discount=sign * ~state.terminated)


class PgxTurns:
    """A game of pgx with as much of the AEC interface as `OneSeat` needs. pgx draws who begins."""

    def __init__(self, env: Any) -> None:
        self.possible_agents = _players(env)
        self._spaces, self._key = _spaces(env), key_on_cpu(0)
        self._observe = jax.jit(env._observe)
        self._init = jax.jit(splitting(env.init))
        self._step = jax.jit(splitting(lambda key, state, action: env.step(state, action, key)))
        self.infos: dict[str, Any] = {}

    def observation_space(self, player: str) -> Any:
        return self._spaces[0]

    def action_space(self, player: str) -> Any:
        return self._spaces[1]

    def reset(self, seed: int | None) -> None:
        self._arrive(*self._init(self._key if seed is None else key_on_cpu(seed)))

    def step(self, action: Any) -> None:
        self._arrive(*self._step(self._key, self._state, np.int32(action)))

    def observe(self, player: str) -> dict[str, Any]:
        board = self._observe(self._state, self.possible_agents.index(player))
        return {"observation": np.asarray(board), MASK: np.int8(self._state.legal_action_mask)}

    def render(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _arrive(self, key: jax.Array, state: Any) -> None:
        self._key, self._state, players = key, state, self.possible_agents
        self.agent_selection = players[int(state.current_player)]
        self.rewards = dict(zip(players, state.rewards.tolist(), strict=True))
        self.terminations = dict.fromkeys(players, bool(state.terminated))
        self.truncations = dict.fromkeys(players, bool(state.truncated))


def _players(env: Any) -> tuple[str, ...]:
    return tuple(f"player_{number}" for number in range(env.num_players))


def _spaces(env: Any) -> tuple[Any, Any]:
    state = jax.eval_shape(env.init, jax.random.PRNGKey(0))
    shown, [count] = state.observation, state.legal_action_mask.shape
    low, high = (-np.inf, np.inf) if shown.dtype.kind == "f" else (0, 1)
    board = spaces.Box(low, high, shown.shape, shown.dtype)
    observation_space = spaces.Dict({"observation": board, MASK: spaces.MultiBinary(count)})
    return observation_space, spaces.Discrete(count)


def _shown(state: Any) -> dict[str, Any]:
    return {"observation": state.observation, MASK: state.legal_action_mask}
