# ruff: noqa
from qfleet.logs.log_checks import require_rewards_beside_actions, require_usable_ends  # noqa: F401  # MOVED
