"""Environments written in JAX. Workers for other environments do without it, so it comes late."""

import sys
from typing import Any


def adapted(env: Any) -> Any:
    """As a `JaxEnv`, if it is of gymnax, pgx or Jumanji. The first may come with its parameters."""
    parts = env if isinstance(env, tuple) and len(env) == 2 else (env,)
    if hasattr(parts[0], "step_env"):
        from qfleet.envs.in_jax.gymnax import GymnaxEnv

        return GymnaxEnv(*parts)
    if _is_a(env, "pgx", "Env"):
        from qfleet.envs.in_jax.pgx import PgxEnv

        return PgxEnv(env)
    if _is_a(env, "jumanji", "Environment"):
        from qfleet.envs.in_jax.jumanji import JumanjiEnv

        return JumanjiEnv(env)
    return None


def as_turns(env: Any) -> Any:
    """A game of pgx with PettingZoo's AEC interface, and any other environment as it is."""
    if not _is_a(env, "pgx", "Env"):
        return env
    from qfleet.envs.in_jax.pgx import PgxTurns

    return PgxTurns(env)


def is_jax(env: Any) -> bool:
    return _is_a(env, "qfleet.envs.in_jax.base", "JaxEnv")


def _is_a(env: Any, module: str, name: str) -> bool:
    return isinstance(env, getattr(sys.modules.get(module), name, ()))
