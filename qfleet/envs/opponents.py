# ruff: noqa
from qfleet.envs.games import illegal_move, opponent_rule  # noqa: F401  # MOVED
