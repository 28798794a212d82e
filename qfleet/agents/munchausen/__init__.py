"""Agents that add the log-policy to the reward."""

from qfleet.agents.quantile import ImplicitSettings
from qfleet.agents.recipe import Recipe
from qfleet.agents.scalar import ScalarSettings
from qfleet.agents.soft import SoftSettings
from qfleet.settings.declare import setting


class MunchausenSettings(SoftSettings):
    munchausen_alpha: float = setting(
        0.9, "The weight of the log-policy that is added to the reward.", at_least=0, at_most=1
    )
    munchausen_clip: float = setting(
        -1.0, "The lowest that temperature times the log-policy may be.", at_most=0
    )


class _WithValues(MunchausenSettings, ScalarSettings):
    pass


class _WithQuantiles(MunchausenSettings, ImplicitSettings):
    pass


RECIPES = {
    "m-dqn": Recipe("dqn with Munchausen targets", "MunchausenQ", {}, _WithValues),
    "m-iqn": Recipe("iqn with Munchausen targets", "MunchausenQuantiles", {}, _WithQuantiles),
}
