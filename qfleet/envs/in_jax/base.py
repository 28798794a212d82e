# ruff: noqa
from qfleet.envs.adapters.in_jax import EnvState, JaxEnv  # noqa: F401  # MOVED
