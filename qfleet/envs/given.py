"""A vector environment that the user has made, and that qfleet only borrows."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from qfleet.errors import InputError


def with_any_vector(settings: Mapping[str, Any]) -> dict[str, Any]:
    """If `env` is a vector, names it as the only copies there are. They then also evaluate."""
    if not isinstance(vector := settings.get("env"), VectorEnv):
        return dict(settings)
    if settings.get("env_kwargs") or str(settings.get("actors", 1)) != "1":
        raise InputError(
            "env is a vector that is already made, so it serves one actor and takes no env_kwargs. "
            "For those, give a function that makes it."
        )
    return {**settings, "env": lambda: _Borrowed(vector), "max_copies": vector.num_envs}


class _Borrowed(VectorWrapper):
    def close(self, **options: Any) -> None:
        """That is left to its owner."""
