# ruff: noqa
from qfleet.logs.estimators.methods import FEWEST_EPISODES  # noqa: F401  # MOVED
from qfleet.logs.estimators.policy_value import PolicyValue as Worth, estimate_value as estimate_worth, possible_returns, too_few_episodes as too_few  # noqa: F401  # MOVED
