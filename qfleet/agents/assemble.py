"""Puts an algorithm together from settings."""

import dataclasses
import operator
import types
from collections.abc import Callable
from typing import Any

import jax

from qfleet.agents.agent import Agent
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.categorical import Categorical
from qfleet.agents.head import Head, HeadAgent
from qfleet.agents.histogram import FEWEST_BINS, HistogramHead, ScalarHead
from qfleet.agents.novelty import WithNovelty
from qfleet.agents.recurrent import RecurrentAgent
from qfleet.agents.registry import GENERAL, OF_AGENTS, is_users, recipe_of
from qfleet.agents.scalar import DoubleQ
from qfleet.config import references
from qfleet.config.declare import Declaration, checked, declarations, defaults
from qfleet.config.settings import Config
from qfleet.envs.actions import Actions
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, unknown_name
from qfleet.networks.network import Network, as_network
from qfleet.networks.normalizer import is_normalized
from qfleet.networks.torsos import automatic_torso
from qfleet.replay.table import Layout


def make_algorithm(config: Config, spec: Spec) -> Algorithm:
    if config.has_own_torso:
        own = as_network(references.resolve(config.torso, "torso"))
        nest = operator.itemgetter(spec.fields[0].name) if spec.columns else spec.nest
        torso = on_nests(own, nest, config.frame_stack)
    else:
        kind = config.torso and str(config.torso)
        modes = config.normalize_observations, config.normalize_images
        normalized = {field.name for field in spec.fields if is_normalized(field, *modes)}
        torso = as_network(lambda x: automatic_torso(x, spec, kind, normalized))
    settings = types.SimpleNamespace(**with_own_settings(config).flat())
    agent = make_agent(agent_class(config.agent), settings, spec.actions)
    if config.novelty_bonus:
        # Whoever gives both ends of a support has chosen the units of the reward.
        follows_returns = config.has_support and None in (config.v_min, config.v_max)
        agent = WithNovelty(agent, measures_rewards=config.normalize_rewards and follows_returns)
    return Algorithm(
        spec,
        torso,
        agent,
        config.frame_stack,
        config.normalize_observations,
        config.discounts,
        config.normalize_images,
        config.divides_rewards,
        recipe_of(config.agent).has_replay,
    )


def make_layout(algorithm: Algorithm) -> Layout:
    agent, action, depth = algorithm.agent, algorithm.spec.choices[:-1], algorithm.frame_stack

    def step_fields(*time: int) -> dict[str, str]:
        numbers = dict.fromkeys(["r_t", "discount_t"], f"{time or ''}float32")
        extras = algorithm.extras_shape and {"extras": f"{time + algorithm.extras_shape}float32"}
        return {"a_tm1": f"{time + action or ''}int32", **numbers, **(extras or {})}

    def sequence_fields(length: int, *states: int) -> dict[str, str]:
        fields = step_fields(length) | dict.fromkeys(["ended", "is_valid"], f"{(length,)}bool")
        shape = algorithm.state_shape
        return fields | {"state": f"{states + shape}float32"} if shape else fields

    if not algorithm.has_replay:
        fields = sequence_fields(length := agent.settings.block_steps, length)
        pointers = dict.fromkeys(["s_tm1", "s_t"], length * depth)
        trained = length if agent.items == "sequences" else 1
        return Layout(algorithm.arrays(), pointers, fields, trained, length, is_rollout=True)
    if agent.items == "sequences":
        length, burn_in = agent.settings.sequence_length, agent.settings.burn_in
        fields = sequence_fields(length)
        pointers = {"s": (burn_in + length + 1) * depth}
        return Layout(algorithm.arrays(), pointers, fields, length, period=length // 2)
    pointers, fields = {"s_tm1": depth, "s_t": depth}, step_fields()
    if steps := agent.steps():
        pointers["steps_s_t"] = steps * depth
        fields |= {f"steps_{n}": kind for n, kind in step_fields(steps).items() if n != "extras"}
    return Layout(algorithm.arrays(), pointers, fields)


def agent_class(agent: Any) -> type[Agent | Head]:
    if agent == references.GIVEN_IN_PYTHON:
        raise InputError(
            "This run's agent was a Python class that a config file cannot name. Give it again: "
            "agent=MyHead in Python, or --agent module:class."
        )
    found = references.resolve(recipe_of(agent).head, "agent")
    is_agent = isinstance(found, type) and issubclass(found, Agent | Head)
    if not is_agent or found.loss in (Agent.loss, Head.loss):  # type: ignore[attr-defined]
        raise InputError(
            f"agent must be a subclass of qfleet.agents.Head or Agent with a loss, not {found}."
        )
    return found  # type: ignore[return-value]


def own_declarations(agent: Any) -> dict[str, Declaration]:
    """Imports a user's agent. A user's head may also read the settings of any built-in agent."""
    if not is_users(agent):
        return declarations(recipe_of(agent).settings)
    declared = declarations(kind := agent_class(agent))
    for name in declared.keys() & {*GENERAL, *dir(Agent), "settings", "seeds", "preset"}:
        raise InputError(f"{kind.__name__} declares {name}, a name that qfleet uses. Rename it.")
    return (OF_AGENTS if issubclass(kind, Head) else {}) | declared


def with_own_settings(config: Config) -> Config:
    """Checks the settings of a user's agent, and adds the defaults of those not given."""
    declared = own_declarations(config.agent)
    # Another agent's config or policy brings that one's defaults along.
    others = defaults({name: x for name, x in OF_AGENTS.items() if name not in declared})
    own = {name: x for name, x in config.own.items() if name not in others or x != others[name]}
    return dataclasses.replace(config, own=checked(GENERAL | declared, defaults(declared) | own))


def make_agent(kind: type[Agent | Head], settings: Any, actions: Actions) -> Agent:
    has_atoms = getattr(settings, "distributional", False)
    has_bins = getattr(settings, "hl_gauss", False)
    if has_atoms and has_bins:
        raise InputError("distributional and hl_gauss are two losses. Choose one.")
    if has_atoms and kind is not DoubleQ:
        raise InputError("distributional turns dqn into C51, and fits no other agent's head.")
    if has_bins and settings.num_atoms < FEWEST_BINS:
        raise InputError(f"hl_gauss needs num_atoms of {FEWEST_BINS} or more.")
    if has_bins and not issubclass(kind, ScalarHead):
        raise InputError("hl_gauss is for built-in agents. A head can call losses.hl_gauss.")
    kind = Categorical if has_atoms else kind
    if settings.value_rescale and not kind.rescales:
        raise InputError(
            "value_rescale is for agents with one value per action, and for heads of your own "
            "that set rescales = True. Leave it out."
        )
    made = kind(settings, actions)
    made = HistogramHead(made) if has_bins and isinstance(made, ScalarHead) else made
    if not 0 <= made.steps() <= settings.n_step:
        raise InputError(
            f"The head asks for {made.steps()} steps, but n_step is {settings.n_step}."
        )
    has_memory = getattr(settings, "memory", "none") != "none"
    if isinstance(made, Head):
        return RecurrentAgent(made) if has_memory else HeadAgent(made)
    if has_memory:
        name = kind.__name__ if is_users(settings.agent) else settings.agent
        raise InputError(f"memory is for heads, and {name} keeps its own state. Leave it out.")
    if made.items not in ("transitions", "sequences"):
        raise unknown_name("kind of items", made.items, ["transitions", "sequences"])
    return made


def on_nests(network: Network, nest: Callable[[Any], Any], frame_stack: int = 1) -> Network:
    """Shows a user's network the environment's own nest, with no axis for a stack of one."""

    def own_form(flat: Any) -> Any:
        return nest(flat if frame_stack > 1 else jax.tree.map(lambda x: x[:, 0], flat))

    return Network(
        lambda key, flat: network.init(key, own_form(flat)),
        lambda params, key, flat: network.apply(params, key, own_form(flat)),
    )
