# ruff: noqa
from qfleet.policy.players import longest_game, play_both_sides  # noqa: F401  # MOVED
