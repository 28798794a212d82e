"""EnvPool's environments: by their ids, or as a pool that the user has made."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.envs.adapters.interface import AdapterOptions, Env, Maker, library_threads
from qfleet.errors import InputError, unknown_name

_SEEDS = 2**30  # EnvPool adds each copy's number to a 32-bit seed.


def find(env_id: str, config: Config) -> Maker:
    name = env_id.partition(":")[2]
    vector = functools.partial(_Pool, name, library_threads(config))
    single = functools.partial(_PoolOfOne, name)
    return Maker(single, vector, is_trusted=True, vector_has_masks=True)


def adapt(env: VectorEnv, options: AdapterOptions) -> Env:
    if getattr(env.unwrapped, "is_async", False):
        raise InputError(
            "This EnvPool answers with only some of its copies at a time. Leave out its batch_size."
        )
    _require_one_player(env.unwrapped)
    return env


def _require_one_player(pool: Any) -> None:
    players = pool.config["max_num_players"]
    if players > 1:
        raise InputError(
            f"This EnvPool has {players} players in each copy, and qfleet takes only its tasks for "
            "one. Use the game of pgx or PettingZoo instead, as in env=pgx:connect_four."
        )


class _Pool(VectorEnv):
    """A pool that a reset with a seed makes afresh, since EnvPool takes one only when made."""

    def __init__(self, name: str, threads: int, count: int, /, **keywords: Any) -> None:
        """With `threads` at 0 there is one for each core."""
        envpool = references.import_module("envpool")
        if name not in envpool.list_all_envs():
            hint = "envpool.list_all_envs() has them all."
            raise unknown_name("EnvPool environment", name, envpool.list_all_envs(), hint)
        if ours := keywords.keys() & {"num_envs", "batch_size", "seed"}:
            raise InputError(
                f"EnvPool's {min(ours)} follows from the run's settings. Leave it out."
            )
        options = {"num_envs": count, "num_threads": threads} | keywords
        self._make = lambda seed: envpool.make_gymnasium(name, seed=seed % _SEEDS, **options)
        self._pool, self.num_envs = self._make(0), count
        _require_one_player(self._pool)
        self.single_observation_space = self._pool.observation_space
        self.single_action_space = self._pool.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            self._pool.close()
            self._pool = self._make(seed)
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **options: Any) -> None:
        self._pool.close()


class _PoolOfOne(gymnasium.Env[Any, Any]):
    """A pool of one copy, as a single environment."""

    def __init__(self, name: str, /, **keywords: Any) -> None:
        self._pool = _Pool(name, 1, 1, **keywords)
        self.render_mode = keywords.get("render_mode")
        self.observation_space = self._pool.single_observation_space
        self.action_space = self._pool.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return tuple(map(_first, self._pool.reset(seed=seed)))

    def step(self, action: Any) -> Any:
        return tuple(map(_first, self._pool.step(np.array([action]))))

    def render(self) -> Any:
        return _first(self._pool.render())

    def close(self) -> None:
        self._pool.close()


def _first(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _first(part) for key, part in batch.items()}
    return tuple(map(_first, batch)) if isinstance(batch, tuple) else batch[0]
