"""The agents by name, and the settings that only some of them have."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from qfleet.errors import unknown_name
from qfleet.settings.declare import Settings, declarations, setting
from qfleet.settings.references import GIVEN_IN_PYTHON


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentSettings(Settings):
    """For some agents only"""

    num_quantiles: int = setting(32, "Quantiles that each update trains.", at_least=2, fixed=True)
    target_quantiles: int = setting(32, "Quantiles drawn for each target.", at_least=1)
    acting_quantiles: int = setting(32, "Quantiles drawn to choose an action.", at_least=1)
    cosines: int = setting(64, "Cosines that embed a quantile's level.", at_least=2, fixed=True)
    kappa: float = setting(1.0, "The quantile loss is linear beyond this error.", at_least=0)
    cvar: float = setting(
        1.0, "An action is worth the mean of this worst share of its returns.", above=0, at_most=1
    )
    fraction_learning_rate: float = setting(
        1e-5, "RMSProp's step size for the network that proposes fractions.", at_least=0
    )
    fraction_entropy_weight: float = setting(
        0.01, "How strongly the fractions are kept evenly spaced.", at_least=0
    )
    temperature: float = setting(
        0.03, "The weight of entropy, in scaled rewards. SAC only starts from it.", above=0
    )
    munchausen_alpha: float = setting(
        0.9, "The weight of the log-policy that is added to the reward.", at_least=0, at_most=1
    )
    munchausen_clip: float = setting(
        -1.0, "The lowest that temperature times the log-policy may be.", at_most=0
    )
    target_entropy: float = setting(
        0.5, "The policy's entropy to aim at, as a share of the most.", at_least=0, at_most=1
    )
    temperature_learning_rate: float = setting(
        1e-3, "Adam's step size for the logarithm of the temperature.", at_least=0
    )
    trace_decay: float = setting(
        0.8, "Lambda: 0 gives one-step returns, and 1 gives n-step returns.", at_least=0, at_most=1
    )
    demonstrations: str | Iterable[Any] | None = setting(
        None, "A recorded file, a .npz file or a Minari dataset's id.", fixed=True
    )
    pretraining_steps: int = setting(
        2000, "Learner steps on the demonstrations alone, before any acting.", at_least=0
    )
    margin: float = setting(0.8, "How far a demonstrated action's value should lead.", at_least=0)
    margin_weight: float = setting(1.0, "The weight of the margin loss.", at_least=0)
    n_step_weight: float = setting(
        1.0, "The weight of the n-step loss, beside 1 for the one-step loss.", at_least=0
    )
    branch_target: Literal["mean", "per_branch"] = setting(
        "mean", "Whether branches share the mean of their next values, or each has its own."
    )


class Agent(NamedTuple):
    about: str
    head: str  # Its class, as module:name within qfleet.agents.heads.
    parts: Mapping[str, Any] = {}  # These beat a preset's general settings.
    takes: str = ""  # The names of its own settings, of those above.
    acts_softly: bool = False  # It explores without epsilon.
    anneals: bool = False  # Its importance exponent rises to 1 over the budget.


_RAINBOW = {"dueling": True, "noisy": True}
_QUANTILES = "num_quantiles kappa"
_IQN = f"{_QUANTILES} target_quantiles acting_quantiles cosines cvar"
_MUNCHAUSEN = "temperature munchausen_alpha munchausen_clip"
# A longer return would leave out the entropy of the steps within it.
_SOFT = {"n_step": 1}

AGENTS = {
    "dqn": Agent(
        "Double Q-learning with n-step returns and prioritised replay", "scalar.heads:DoubleQ"
    ),
    "rainbow": Agent(
        "dqn with dueling streams, C51, noisy layers and an annealed importance exponent",
        "scalar.heads:DoubleQ",
        _RAINBOW | {"distributional": True},
        anneals=True,
    ),
    "c51": Agent(
        "rainbow with every part but C51 switched off",
        "scalar.heads:DoubleQ",
        {"distributional": True, "double": False, "dueling": False}
        | {"n_step": 1, "priority_exponent": 0.0},
    ),
    "qr-dqn": Agent(
        "dqn with evenly spaced quantiles", "quantile.heads:EvenQuantiles", {}, _QUANTILES
    ),
    "qr-rainbow": Agent(
        "rainbow with quantiles in place of C51",
        "quantile.heads:EvenQuantiles",
        _RAINBOW,
        _QUANTILES,
        anneals=True,
    ),
    "iqn": Agent("dqn with quantiles at any level", "quantile.heads:ImplicitQuantiles", {}, _IQN),
    "fqf": Agent(
        "iqn that learns which levels to use",
        "quantile.heads:ProposedQuantiles",
        takes=f"{_QUANTILES} cosines fraction_learning_rate fraction_entropy_weight",
    ),
    "m-dqn": Agent("dqn with Munchausen targets", "munchausen.heads:MunchausenQ", {}, _MUNCHAUSEN),
    "m-iqn": Agent(
        "iqn with Munchausen targets",
        "munchausen.heads:MunchausenQuantiles",
        {},
        f"{_IQN} {_MUNCHAUSEN}",
    ),
    "soft-q": Agent(
        "Soft values and Boltzmann acting",
        "soft.heads:SoftQ",
        _SOFT,
        "temperature",
        acts_softly=True,
    ),
    "sac-discrete": Agent(
        "Twin critics, a policy and a learned temperature",
        "soft.heads:ActorCritic",
        _SOFT,
        "temperature target_entropy temperature_learning_rate",
        acts_softly=True,
    ),
    "q-lambda": Agent(
        "dqn with lambda returns", "scalar.heads:QLambda", {"n_step": 5}, "trace_decay"
    ),
    "dqfd": Agent(
        "dqn that also learns from demonstrations",
        "scalar.heads:FromDemonstrations",
        {"l2_weight": 1e-5},
        "demonstrations pretraining_steps margin margin_weight n_step_weight",
    ),
    "bdq": Agent(
        "dqn with a branch for each dimension of the action",
        "scalar.heads:Branching",
        {"dueling": True, "action_bins": 11},
        "branch_target",
    ),
}

_OF_A_USER = Agent("A head of the user's own", "", takes=" ".join(declarations(AgentSettings)))


def agent_of(agent: Any) -> Agent:
    """Takes the `agent` setting: a name, or else a head or a reference to one."""
    if callable(agent) or ":" in agent or agent == GIVEN_IN_PYTHON:
        return _OF_A_USER
    if agent not in AGENTS:
        raise unknown_name("agent", agent, AGENTS)
    return AGENTS[agent]


def foreign_settings(agent: Any) -> set[str]:
    """The settings that this agent has no use for."""
    return declarations(AgentSettings).keys() - agent_of(agent).takes.split()


def takers_of(name: str) -> list[str]:
    return [agent for agent in AGENTS if name not in foreign_settings(agent)]
