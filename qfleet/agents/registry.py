"""The agents by name, and which settings each of them takes."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from qfleet.config.declare import checked, declarations, defaults, setting
from qfleet.config.references import GIVEN_IN_PYTHON
from qfleet.config.settings import Config
from qfleet.errors import InputError, unknown_name


class Recipe(NamedTuple):
    about: str
    head: str  # Its class in the family's `heads`, which is imported late because it needs JAX.
    parts: Mapping[str, Any] = {}  # General settings that it changes. They beat a preset's.
    settings: type = object  # The class that declares its own settings.
    acts_softly: bool = False  # It can explore without epsilon.
    explores_deeply: bool = False  # It keeps to one plan for an episode, which epsilon would spoil.
    anneals: bool = False  # Its importance exponent rises to 1 over the budget.
    has_replay: bool = True  # Or else it learns from each block once, as a rollout.
    untuned: Mapping[str, Any] = {}  # Its own defaults for a run that names no preset.
    online: str | None = None  # For one that learns from logs: the agent that goes on from it.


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


_SCALAR = {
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


_QUANTILE = {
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
_SOFT = {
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


class MunchausenSettings(SoftSettings):
    munchausen_alpha: float = setting(
        0.9, "The weight of the log-policy that is added to the reward.", at_least=0, at_most=1
    )
    munchausen_clip: float = setting(
        -1.0, "The lowest that temperature times the log-policy may be.", at_most=0
    )


class _WithValuesMunchausen(MunchausenSettings, ScalarSettings):
    pass


class _WithQuantiles(MunchausenSettings, ImplicitSettings):
    pass


_MUNCHAUSEN = {
    "m-dqn": Recipe("dqn with Munchausen targets", "MunchausenQ", {}, _WithValuesMunchausen),
    "m-iqn": Recipe("iqn with Munchausen targets", "MunchausenQuantiles", {}, _WithQuantiles),
}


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


_ENSEMBLE = {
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


_OFFLINE = {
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


_FAMILIES = {
    "scalar": _SCALAR,
    "quantile": _QUANTILE,
    "soft": _SOFT,
    "munchausen": _MUNCHAUSEN,
    "ensemble": _ENSEMBLE,
    "offline": _OFFLINE,
}
AGENTS = {
    name: recipe._replace(head=f"qfleet.agents.{family}:{recipe.head}")
    for family, recipes in _FAMILIES.items()
    for name, recipe in recipes.items()
}
OFFLINE = [name for name, recipe in AGENTS.items() if recipe.online]  # The default comes first.
GENERAL = declarations(Config)
OF_AGENTS = {n: x for recipe in AGENTS.values() for n, x in declarations(recipe.settings).items()}
SETTINGS = GENERAL | OF_AGENTS


def is_users(agent: Any) -> bool:
    """Whether the `agent` setting is a class of the user's own, or a reference to one."""
    return callable(agent) or ":" in str(agent) or agent == GIVEN_IN_PYTHON


def recipe_of(agent: Any) -> Recipe:
    if not is_users(agent) and agent not in AGENTS:
        raise unknown_name("agent", agent, AGENTS)
    return AGENTS.get(agent, Recipe("", agent))


def takers_of(name: str) -> list[str]:
    return [agent for agent, recipe in AGENTS.items() if name in declarations(recipe.settings)]


def takes(agent: Any, name: str) -> bool:
    """A user's agent may declare any name."""
    return name in GENERAL or is_users(agent) or agent in takers_of(name)


def checked_settings(values: Mapping[str, Any], *agents: Any) -> dict[str, Any]:
    """If any agent in question is a user's, its own settings are left until it is imported."""
    if not any(map(is_users, (values.get("agent"), *agents))):
        return checked(SETTINGS, values)
    known = values.keys() & {*GENERAL, "demonstrations"}
    return {**values, **checked(SETTINGS, {name: values[name] for name in known})}


def make_config(values: Mapping[str, Any]) -> Config:
    """From settings by name. Another agent's may be among them, at their defaults."""
    values = checked_settings(values)
    own = {name: values.pop(name) for name in list(values) if name not in GENERAL}
    agent = values.get("agent", Config.agent)
    usual = defaults(declarations(recipe_of(agent).settings))
    for name in sorted(name for name in own if not takes(agent, name)):
        value, default = own.pop(name), SETTINGS[name].default
        if value is not None and (default is None or value != default):
            raise InputError(
                f"{name} is for {', '.join(takers_of(name))}, and {agent} has no use for it. "
                "Choose such an agent, or leave it out."
            )
    config = Config(**values, own=usual | own)
    if not recipe_of(agent).has_replay:
        _check_without_replay(config)
    if config.data is not None and not (is_users(agent) or agent in OFFLINE):
        raise InputError(
            f"{agent} learns by acting, and on a log it would overrate what was never tried. With "
            f"data, choose from {', '.join(OFFLINE)}. To start from a log and then act, see "
            "init_from and demonstrations."
        )
    return config


def _check_without_replay(config: Config) -> None:
    reason = f"{config.agent} learns from each rollout as soon as it is made, and keeps no replay"
    if config.launch not in ("local", "compiled"):
        raise InputError(
            f"{reason}. On launch={config.launch}, actors run ahead of the learner, and their "
            "rollouts would be stale. Use launch=local, with vectorization=workers for more cores."
        )
    if config.replay == "reverb":
        raise InputError(f"{reason}. Leave out replay=reverb.")
    if config.novelty_bonus:
        raise InputError(f"{reason}, where novelty_bonus is computed. Use dqn, or leave it out.")
    if config.samples_per_insert is None:
        raise InputError(f"{reason}. Give samples_per_insert, as the passes over a rollout.")
    if config.learner_devices > 1:
        raise InputError(f"{reason}, so one device shuffles it. Leave out learner_devices.")
