"""Agents that are rewarded for entropy, and act by sampling."""

from qfleet.agents.recipe import Recipe
from qfleet.agents.scalar import ScalarSettings
from qfleet.settings.declare import setting


class SoftSettings:
    temperature: float = setting(
        0.03, "The weight of entropy, in scaled rewards. SAC only starts from it.", above=0
    )


class _WithValues(SoftSettings, ScalarSettings):
    pass


class ActorCriticSettings(SoftSettings):
    target_entropy: float = setting(
        0.5, "The policy's entropy to aim at, as a share of the most.", at_least=0, at_most=1
    )
    temperature_learning_rate: float = setting(
        1e-3, "Adam's step size for the logarithm of the temperature.", at_least=0
    )


_ONE_STEP = {"n_step": 1}  # A longer return would leave out the entropy of the steps within it.
RECIPES = {
    "soft-q": Recipe(
        "Soft values and Boltzmann acting", "SoftQ", _ONE_STEP, _WithValues, acts_softly=True
    ),
    "sac-discrete": Recipe(
        "Twin critics, a policy and a learned temperature",
        "ActorCritic",
        _ONE_STEP,
        ActorCriticSettings,
        acts_softly=True,
    ),
}
