# ruff: noqa
from qfleet.envs.spec import DISCOUNT, NO_TURN  # noqa: F401  # MOVED
from qfleet.envs.adapters.dm import DmAsGymnasium, EnvironmentSpec, action_space_of, as_dm_env, make_environment_spec, nest_like, space_of  # fmt: skip  # noqa: F401  # MOVED
