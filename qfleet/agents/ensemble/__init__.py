"""Agents that explore by following one of several value functions."""

from qfleet.agents.recipe import Recipe
from qfleet.settings.declare import setting


class EnsembleSettings:
    ensemble_size: int = setting(
        10, "Value functions in the ensemble.", at_least=1, at_most=1000, fixed=True, in_policy=True
    )
    prior_scale: float = setting(
        3.0,
        "The weight of the fixed random network that is added to each. More explores for longer.",
        at_least=0,
        fixed=True,
        in_policy=True,
    )


RECIPES = {
    "boot-dqn": Recipe(
        "An ensemble with random priors, which explores by following one member for an episode",
        "Bootstrapped",
        settings=EnsembleSettings,
        acts_softly=True,
        explores_deeply=True,
        # What is untried stays attractive only until the target has heard of it.
        untuned={"steps": 500_000, "n_step": 1, "double": False, "target_update_period": 10}
        | {"hidden_sizes": (128, 32), "layer_norm": True, "samples_per_insert": 8.0},
    ),
}
