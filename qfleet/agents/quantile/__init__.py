"""Agents that learn quantiles of the return."""

from qfleet.agents.recipe import Recipe
from qfleet.settings.declare import setting


class QuantileSettings:
    num_quantiles: int = setting(
        32,
        "Quantiles that each update trains.",
        at_least=2,
        at_most=10**4,
        fixed=True,
        in_policy=True,
    )
    kappa: float = setting(1.0, "The quantile loss is linear beyond this error.", at_least=0)


class _EmbeddingSettings(QuantileSettings):
    cosines: int = setting(
        64,
        "Cosines that embed a quantile's level.",
        at_least=2,
        at_most=10**4,
        fixed=True,
        in_policy=True,
    )


class ImplicitSettings(_EmbeddingSettings):
    target_quantiles: int = setting(
        32, "Quantiles drawn for each target.", at_least=1, at_most=10**4
    )
    acting_quantiles: int = setting(
        32, "Quantiles drawn to act.", at_least=1, at_most=10**4, in_policy=True
    )
    cvar: float = setting(
        1.0, "Acts on the mean of this worst share of returns.", above=0, at_most=1, in_policy=True
    )


class ProposalSettings(_EmbeddingSettings):
    fraction_learning_rate: float = setting(
        1e-5, "RMSProp's step size for the network that proposes fractions.", at_least=0
    )
    fraction_entropy_weight: float = setting(
        0.01, "How strongly the fractions are kept evenly spaced.", at_least=0
    )


RECIPES = {
    "qr-dqn": Recipe("dqn with evenly spaced quantiles", "EvenQuantiles", {}, QuantileSettings),
    "qr-rainbow": Recipe(
        "rainbow with quantiles in place of C51",
        "EvenQuantiles",
        {"dueling": True, "noisy": True},
        QuantileSettings,
        anneals=True,
    ),
    "iqn": Recipe("dqn with quantiles at any level", "ImplicitQuantiles", {}, ImplicitSettings),
    "fqf": Recipe("iqn that learns which levels to use", "ProposedQuantiles", {}, ProposalSettings),
}
