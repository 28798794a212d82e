"""Agents that learn from a log, and so must stay near the actions in it."""

from qfleet.agents.quantile import QuantileSettings
from qfleet.agents.recipe import Recipe
from qfleet.settings.declare import setting


class ConservativeSettings:
    cql_weight: float = setting(
        0.05, "How strongly values are pushed towards the logged actions; 0 is dqn.", at_least=0
    )


class ConservativeQuantileSettings(ConservativeSettings, QuantileSettings):
    pass


class ConstraintSettings:
    bcq_threshold: float = setting(
        0.1,
        "An action is considered if it is logged this share as often as the likeliest; 1 is bc.",
        at_least=0,
        at_most=1,
        in_policy=True,
    )


RECIPES = {
    "cql": Recipe(
        "For logs: dqn that lowers the values of actions that were seldom taken",
        "Conservative",
        settings=ConservativeSettings,
        online="dqn",
    ),
    "qr-cql": Recipe(
        "For logs: cql with evenly spaced quantiles",
        "ConservativeQuantiles",
        settings=ConservativeQuantileSettings,
        online="qr-dqn",
    ),
    "bcq": Recipe(
        "For logs: dqn among the actions that were often taken",
        "BatchConstrained",
        settings=ConstraintSettings,
        online="bcq",
    ),
    "bc": Recipe("For logs: clones the likeliest action", "Cloning", online="dqn"),
}
