"""Puts an algorithm together from settings, and lays out the items that it learns from."""

import dataclasses
import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax

from qfleet.agents.algorithm import Algorithm
from qfleet.agents.base import Agent, AgentSettings, Head
from qfleet.agents.guided import FromRule
from qfleet.agents.limited import WithinLimits
from qfleet.agents.novelty import WithNovelty
from qfleet.agents.registry import (
    AGENTS,
    GENERAL,
    OF_AGENTS,
    is_users,
    obstacle_to_lists,
    recipe_of,
)
from qfleet.agents.scalar import DoubleQ, ScalarHead
from qfleet.agents.support import C51, FEWEST_BINS, HistogramHead
from qfleet.agents.wrappers import Checked, InTeam, WithMemory, WithNormalizedRewards
from qfleet.config import references
from qfleet.config.declare import Declaration, checked, declarations, defaults
from qfleet.config.settings import Config
from qfleet.envs.actions import Actions
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, by_caller, display_name, display_value, unknown_name
from qfleet.networks.network import Network, as_network, on_nests
from qfleet.networks.normalizer import is_normalized
from qfleet.networks.torsos import automatic_torso
from qfleet.replay.table import ItemKind, Layout

# What a user's agent cannot call a setting, since the setting would hide or be hidden by it.
_RESERVED_NAMES = frozenset([*GENERAL, *dir(Agent), "settings", "action_spec", "seeds", "preset"])

# The hooks that a user's helper is likeliest to be named as, since few agents override them.
_RARE_HOOKS = (
    "scores_at",
    "loss_at_step",
    "observe_batches",
    "follow_metrics",
    "warning_for_metrics",
)
_RARE_IN_A_HEAD = ("act", "initial_state", "after_update")
_TYPES_OF_ATTRIBUTES: dict[str, tuple[type, ...]] = {
    "items": (str, property),
    "has_action_branches": (bool,),
    "least_reward_size": (int, float, property),
    "training_only": (tuple, list, property),
    "auxiliary_modules": (tuple, list),
}


def make_algorithm(config: Config, spec: Spec) -> Algorithm:
    """The torso and the agent that a config names, with the wrappers that it calls for."""
    settings = AgentSettings(**with_own_settings(config).flat())
    torso = _make_torso(config, spec)
    agent = make_agent(agent_class(config.agent), settings, spec.actions)
    _require_fit(config, spec, agent)
    if config.start_from_rule:
        agent = FromRule(agent)
    if config.novelty_bonus:
        # Whoever gives both ends of a support has chosen the units of the reward.
        follows_returns = config.has_support and None in (config.v_min, config.v_max)
        agent = WithNovelty(agent, measures_rewards=config.normalize_rewards and follows_returns)
    agent = Checked(agent)
    if spec.agents:
        agent = InTeam(agent, len(spec.agents))
    if config.divides_rewards:
        agent = WithNormalizedRewards(agent)
    if config.limits:
        _require_fit_for_limits(config, spec, agent)
        agent = WithinLimits(agent)
    return Algorithm(
        spec,
        torso,
        agent,
        frame_stack=config.frame_stack,
        normalize=config.normalize_observations,
        normalize_images=config.normalize_images,
        has_replay=recipe_of(config.agent).has_replay,
    )


def _require_fit(config: Config, spec: Spec, agent: Agent[Any]) -> None:
    """Refuses lists of rows, or several decision makers, for what cannot learn from them."""
    if not (spec.lists or spec.has_streams):
        return
    obstacle = obstacle_to_lists(config.flat())
    if agent.items != "transitions" or (spec.has_streams and agent.steps()):
        obstacle = obstacle or f"with {display_name(config.agent)}"
    if obstacle and spec.lists:
        raise InputError(
            f"{min(spec.lists)} is a list of rows, which cannot be read {obstacle}. Change that, "
            "or show the rows as a Box, with candidates=none."
        )
    if obstacle:
        raise InputError(f"Decision makers with rewards of their own cannot learn {obstacle}.")


def _require_fit_for_limits(config: Config, spec: Spec, agent: Agent[Any]) -> None:
    """Refuses what does not learn from one player's transitions, whose rewards can be priced."""
    remembers = jax.tree.leaves(jax.eval_shape(lambda: agent.initial_state(1, None)))
    is_unusual = remembers or agent.items != "transitions" or agent.steps() or spec.actions.branched
    has_own_data = config.own.get("demonstrations") is not None
    obstacles = {
        "on a log": config.data is not None,
        "in a game, unless seat names one player": spec.agents or spec.players or spec.deciders,
        "with memory": config.has_memory,
        f"with {display_name(config.agent)}": (
            is_unusual or has_own_data or not recipe_of(config.agent).has_replay
        ),
    }
    for words, applies in obstacles.items():
        if applies:
            raise InputError(f"limits cannot be kept {words}. To only report them, use measures.")


def _make_torso(config: Config, spec: Spec) -> Network:
    if config.has_own_torso:
        own = as_network(references.resolve(config.torso, "torso"))
        nest = operator.itemgetter(spec.fields[0].name) if spec.columns else spec.nest
        return on_nests(own, nest, config.frame_stack)
    kind = None if config.torso is None else str(config.torso)
    mode, images = config.normalize_observations, config.normalize_images
    normalized = {field.name for field in spec.fields if is_normalized(field, mode, images)}
    return as_network(lambda x: automatic_torso(x, spec, kind, normalized, config))


def agent_class(agent: Any) -> type[Agent[Any]]:
    """The class that the `agent` setting names. A user's is imported here."""
    if agent == references.GIVEN_IN_PYTHON:
        remedy = by_caller(command="--agent module:class", python="agent=MyHead")
        raise InputError(
            "This run's agent was a Python class that a config file cannot name. "
            f"Give it again: {remedy}."
        )
    found = references.resolve(recipe_of(agent).head, "agent")
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise InputError(
            f"agent must be a subclass of qfleet.agents.Head or Agent, not {display_value(found)}."
        )
    _refuse_accidental_overrides(found)
    return found


def _refuse_accidental_overrides(kind: type[Agent[Any]]) -> None:
    """Refuses a helper that has the name of a hook, which would be called in the hook's place."""
    hooks = _RARE_HOOKS + _RARE_IN_A_HEAD if issubclass(kind, Head) else _RARE_HOOKS
    for name in hooks:
        given, hook = getattr(kind, name), getattr(Agent, name)
        if given is hook:
            continue
        wanted = _parameters_of(hook)
        if not callable(given) or _parameters_of(given) not in (wanted, None):
            raise InputError(
                f"{kind.__name__}.{name} has the name of a hook, which qfleet calls as "
                f"{name}({', '.join(wanted or ())}). Give it those parameters, or rename it."
            )
    for name, types in _TYPES_OF_ATTRIBUTES.items():
        if not isinstance(getattr(kind, name), types):
            raise InputError(
                f"{kind.__name__}.{name} has the name of an attribute that qfleet reads, whose "
                f"default is {display_value(getattr(Agent, name))}. Make it such, or rename it."
            )


def _parameters_of(method: Callable[..., Any]) -> list[str] | None:
    """The names of its parameters, less `self`. None if it takes any number."""
    names = []
    for parameter in inspect.signature(method).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return None
        if parameter.name != "self" and parameter.kind is not parameter.VAR_KEYWORD:
            names.append(parameter.name.lstrip("_"))  # Linters ask for `_key` if it is unused.
    return names


def own_declarations(agent: Any) -> dict[str, Declaration]:
    """An agent's own settings. A user's head may also read those of any built-in agent."""
    kind = agent_class(agent)
    declared = declarations(kind)
    if not is_users(agent):
        if declared:
            raise InputError(
                f"{kind.__name__} declares {min(declared)}, but a built-in agent's settings are "
                "declared in agents/registry.py, in the class that its recipe names."
            )
        return declarations(recipe_of(agent).settings)
    if taken := declared.keys() & _RESERVED_NAMES:
        name = min(taken)
        raise InputError(f"{kind.__name__} declares {name}, a name that qfleet uses. Rename it.")
    return OF_AGENTS | declared if issubclass(kind, Head) else declared


def with_own_settings(config: Config) -> Config:
    """Checks the settings of a user's agent, and adds the defaults of those not given."""
    declared = own_declarations(config.agent)
    # Another agent's config or policy brings that one's defaults along.
    others = defaults({name: x for name, x in OF_AGENTS.items() if name not in declared})
    own = {name: x for name, x in config.own.items() if name not in others or x != others[name]}
    return dataclasses.replace(config, own=checked(GENERAL | declared, defaults(declared) | own))


def make_agent(kind: type[Agent[Any]], settings: AgentSettings, actions: Actions) -> Agent[Any]:
    """An agent of this kind, with the loss and the memory that the settings ask for."""
    has_bins = getattr(settings, "hl_gauss", False)
    if settings.distributional:
        if has_bins:
            raise InputError("distributional and hl_gauss are two losses. Choose one.")
        if kind is not DoubleQ:
            raise InputError("distributional turns dqn into C51, and fits no other agent's head.")
        kind = C51
    has_own_loss = kind.loss not in (Agent.loss, Head.loss)
    if settings.value_rescale and has_own_loss and not kind.rescales:
        raise InputError(
            "value_rescale is for agents with one value per action, and for heads of your own "
            "that set rescales = True. Leave it out."
        )
    agent = kind(settings, actions)
    if has_bins:
        agent = _with_histograms(agent)
    if agent.items not in ("transitions", "sequences"):
        raise unknown_name("kind of items", agent.items, ["transitions", "sequences"])
    if agent.items == "sequences" and not has_own_loss:
        raise InputError(f"{kind.__name__} takes sequences, so it needs a loss of its own.")
    steps = agent.steps()
    if steps and not 0 < steps <= settings.n_step:
        raise InputError(f"The head asks for {steps} steps, but n_step is {settings.n_step}.")
    return agent if settings.memory == "none" else _with_memory(agent)


def _with_histograms(agent: Agent[Any]) -> HistogramHead:
    if agent.settings.num_atoms < FEWEST_BINS:
        raise InputError(f"hl_gauss needs num_atoms of {FEWEST_BINS} or more.")
    if not isinstance(agent, ScalarHead):
        raise InputError("hl_gauss is for built-in agents. A head can call losses.hl_gauss.")
    return HistogramHead(agent)


def _with_memory(agent: Agent[Any]) -> WithMemory:
    kind, name = type(agent), agent.settings.agent
    has_own_state = kind.act is not Agent.act or kind.initial_state is not Agent.initial_state
    if not isinstance(agent, Head) or has_own_state or agent.items != "transitions":
        name = kind.__name__ if is_users(name) else name
        raise InputError(f"memory is for heads, and {name} keeps its own state. Leave it out.")
    return WithMemory(agent)


def make_layout(algorithm: Algorithm) -> Layout:
    """The arrays of the items that this algorithm learns from."""
    settings, arrays, depth = algorithm.agent.settings, algorithm.arrays(), algorithm.frame_stack
    if not algorithm.has_replay:
        length = settings.block_steps
        pointers = {"s_tm1": length * depth, "s_t": length * depth}
        fields = _sequence_fields(algorithm, length, states=(length,))
        trained = length if algorithm.learns_from_sequences else 1
        return Layout(arrays, pointers, fields, trained, period=length, kind=ItemKind.ROLLOUT)
    if algorithm.learns_from_sequences:
        length = settings.sequence_length
        pointers = {"s": (settings.burn_in + length + 1) * depth}
        fields = _sequence_fields(algorithm, length, states=())
        return Layout(arrays, pointers, fields, length, period=length // 2, kind=ItemKind.SEQUENCE)
    pointers = {"s_tm1": depth, "s_t": depth}
    fields = _step_fields(algorithm, time=())
    if steps := algorithm.agent.steps():
        pointers["steps_s_t"] = steps * depth
        single = _step_fields(algorithm, time=(steps,))
        for name in ("a_tm1", "r_t", "discount_t"):
            fields[f"steps_{name}"] = single[name]
    return Layout(arrays, pointers, fields, kind=ItemKind.TRANSITION)


def _step_fields(algorithm: Algorithm, time: tuple[int, ...]) -> dict[str, str]:
    fields = {
        "a_tm1": _dtype("int32", time + algorithm.spec.choices[:-1]),
        "r_t": _dtype("float32", time),
        "discount_t": _dtype("float32", time),
    }
    if algorithm.extras_shape:
        fields["extras"] = _dtype("float32", time + algorithm.extras_shape)
    return fields


def _sequence_fields(algorithm: Algorithm, length: int, states: tuple[int, ...]) -> dict[str, str]:
    """`states` is the shape in which an item holds states: one, or one for each step."""
    fields = _step_fields(algorithm, time=(length,))
    fields["ended"] = fields["is_valid"] = _dtype("bool", (length,))
    if algorithm.state_shape:
        fields["state"] = _dtype("float32", states + algorithm.state_shape)
    return fields


def _dtype(name: str, shape: tuple[int, ...]) -> str:
    """NumPy's spelling of an array of this shape as one dtype."""
    return f"{shape}{name}" if shape else name


def unused_parameters(algorithm: Algorithm, stored_agent: str) -> tuple[str, ...]:
    """How the paths begin of the stored parameters that this algorithm's policy does without.

    They are those that only train, and those that only `stored_agent` had a use for.
    """
    # A policy is loaded without the wrappers that only train, so they are asked as classes.
    parts = {*WithNovelty.training_only, *algorithm.agent.training_only}
    if not algorithm.agent.settings.start_from_rule:
        parts |= set(FromRule.networks)
    paths = [f"{part}/" for part in sorted(parts)]
    if stored_agent in AGENTS and stored_agent != algorithm.agent.settings.agent:
        paths += [f"head/{name}" for name in agent_class(stored_agent).auxiliary_modules]
    return tuple(paths)
