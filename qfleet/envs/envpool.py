"""EnvPool's environments, by id."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from qfleet.config import references
from qfleet.errors import InputError, unknown_name

_SEEDS = 2**30  # EnvPool adds each copy's number to a 32-bit seed.


def require_one_player(pool: Any) -> None:
    if (players := pool.config["max_num_players"]) > 1:
        raise InputError(
            f"This EnvPool has {players} players in each copy, and qfleet takes only its tasks for "
            "one. Use the game of pgx or PettingZoo instead, as in env=pgx:connect_four."
        )


class Pool(VectorEnv):
    """EnvPool takes a seed only when it is made, so a reset with a seed makes it afresh."""

    def __init__(self, name: str, threads: int, count: int, /, **keywords: Any) -> None:
        """0 `threads` are as many as there are cores."""
        envpool = references.import_module("envpool")
        if name not in envpool.list_all_envs():
            hint = "envpool.list_all_envs() has them all."
            raise unknown_name("EnvPool environment", name, envpool.list_all_envs(), hint)
        for keyword in keywords.keys() & {"num_envs", "batch_size", "seed"}:
            raise InputError(f"EnvPool's {keyword} follows from the run's settings. Leave it out.")
        options = {"num_envs": count, "num_threads": threads} | keywords
        self._make = lambda seed: envpool.make_gymnasium(name, seed=seed % _SEEDS, **options)
        self._pool, self.num_envs = self._make(0), count
        require_one_player(self._pool)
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


class PoolOfOne(gymnasium.Env[Any, Any]):
    def __init__(self, name: str, /, **keywords: Any) -> None:
        self._pool = Pool(name, 1, 1, **keywords)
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
