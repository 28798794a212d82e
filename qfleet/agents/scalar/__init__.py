"""DQN and its variants that take a hard maximum over one value per action."""

from collections.abc import Iterable
from typing import Any, Literal

from qfleet.agents.recipe import Recipe
from qfleet.settings.declare import setting


class ScalarSettings:
    hl_gauss: bool = setting(
        False,
        "Learns each value as the mean of a histogram of num_atoms bins, by cross-entropy.",
        fixed=True,
        in_policy=True,
    )


class LambdaSettings(ScalarSettings):
    trace_decay: float = setting(
        0.8, "Lambda: 0 gives one-step returns, and 1 gives n-step returns.", at_least=0, at_most=1
    )


class DemonstrationSettings:
    demonstrations: str | Iterable[Any] | None = setting(
        None, "A recorded file, a .npz file or a Minari dataset's id.", fixed=True
    )
    pretraining_steps: int = setting(
        2000,
        "Learner steps on the demonstrations alone, before any acting.",
        at_least=0,
        at_most=10**9,
    )
    margin: float = setting(0.8, "How far a demonstrated action's value should lead.", at_least=0)
    margin_weight: float = setting(1.0, "The weight of the margin loss.", at_least=0)
    n_step_weight: float = setting(
        1.0, "The weight of the n-step loss, beside 1 for the one-step loss.", at_least=0
    )


class BranchingSettings:
    branch_target: Literal["mean", "per_branch"] = setting(
        "mean", "Whether branches share the mean of their next values, or each has its own."
    )


RECIPES = {
    "dqn": Recipe(
        "Double Q-learning with n-step returns and prioritised replay",
        "DoubleQ",
        {},
        ScalarSettings,
    ),
    "rainbow": Recipe(
        "dqn with dueling streams, C51, noisy layers and an annealed importance exponent",
        "DoubleQ",
        {"dueling": True, "noisy": True, "distributional": True},
        anneals=True,
    ),
    "c51": Recipe(
        "rainbow with every part but C51 switched off",
        "DoubleQ",
        {"distributional": True, "double": False, "dueling": False}
        | {"n_step": 1, "priority_exponent": 0.0},
    ),
    "r2d2": Recipe(
        "dqn with memory, dueling streams and rescaled values",
        "DoubleQ",
        {"memory": "lru", "dueling": True, "value_rescale": True, "huber_loss_parameter": 100.0}
        # Rescaling tames large rewards, and this lifts small ones out of the optimiser's noise.
        | {"reward_scale": 50.0, "n_step": 5},
        ScalarSettings,
    ),
    "q-lambda": Recipe("dqn with lambda returns", "QLambda", {"n_step": 5}, LambdaSettings),
    "pqn": Recipe(
        "Lambda returns on fresh rollouts, with layer norm and no replay or target network",
        "FromRollouts",
        {"layer_norm": True, "block_steps": 32, "samples_per_insert": 4.0},
        LambdaSettings,
        has_replay=False,
    ),
    "dqfd": Recipe(
        "dqn that also learns from demonstrations",
        "FromDemonstrations",
        {"l2_weight": 1e-5},
        DemonstrationSettings,
    ),
    "bdq": Recipe(
        "dqn with a branch for each dimension of the action",
        "Branching",
        {"dueling": True, "action_bins": 11},
        BranchingSettings,
    ),
}
