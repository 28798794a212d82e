"""Puts an algorithm together from settings."""

from collections.abc import Callable
from typing import Any

import jax

from qfleet.actors.adders import transition_layout
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.categorical import Categorical
from qfleet.agents.head import Head
from qfleet.agents.registry import AGENTS
from qfleet.agents.scalar.heads import DoubleQ
from qfleet.envs.actions import Actions
from qfleet.envs.spec import Spec
from qfleet.errors import InputError
from qfleet.networks.network import Network, as_network
from qfleet.networks.torsos import automatic_torso
from qfleet.replay.table import Layout
from qfleet.settings import references
from qfleet.settings.config import Config


def make_algorithm(config: Config, spec: Spec) -> Algorithm:
    if config.has_own_torso:
        own = as_network(references.resolve(config.torso, "torso"))
        torso = on_nests(own, spec.nest, config.frame_stack)
    else:
        kind = config.torso and str(config.torso)
        torso = as_network(lambda x: automatic_torso(x, spec, kind, config.normalize_images))
    return Algorithm(
        spec,
        torso,
        make_head(head_class(config.agent), config, spec.actions),
        config.frame_stack,
        config.normalize_observations,
        config.discounts,
        config.normalize_images,
    )


def make_layout(config: Config, spec: Spec) -> Layout:
    steps = make_head(head_class(config.agent), config, spec.actions).steps()
    return transition_layout(spec, config.frame_stack, steps, bool(config.discounts))


def head_class(agent: Any) -> type[Head]:
    if agent == references.GIVEN_IN_PYTHON:
        raise InputError(
            "This run's agent was a Python class that a config file cannot name. Give it again: "
            "agent=MyHead in Python, or --agent module:class."
        )
    reference = f"qfleet.agents.{AGENTS[agent].head}" if agent in AGENTS else agent
    found = references.resolve(reference, "agent")
    if not (isinstance(found, type) and issubclass(found, Head) and found.loss is not Head.loss):
        raise InputError(
            f"agent must be a subclass of qfleet.agents.Head with a loss, not {found}."
        )
    return found


def make_head(kind: type[Head], settings: Any, actions: Actions) -> Head:
    if getattr(settings, "distributional", False):
        if kind is not DoubleQ:
            raise InputError("distributional turns dqn into C51, and fits no other agent's head.")
        if settings.v_min is None or settings.v_max is None:
            raise InputError("C51 needs v_min and v_max, the lowest and highest discounted return.")
        kind = Categorical
    if settings.value_rescale and not kind.rescales:
        raise InputError(
            "value_rescale is for agents with one value per action, and for heads of your own "
            "that set rescales = True. Leave it out."
        )
    head = kind(settings, actions)
    if not 0 <= head.steps() <= settings.n_step:
        raise InputError(
            f"The head asks for {head.steps()} steps, but n_step is {settings.n_step}."
        )
    return head


def on_nests(network: Network, nest: Callable[[Any], Any], frame_stack: int = 1) -> Network:
    """Shows a user's network the environment's own nest, with no axis for a stack of one."""

    def own_form(flat: Any) -> Any:
        return nest(flat if frame_stack > 1 else jax.tree.map(lambda x: x[:, 0], flat))

    return Network(
        lambda key, flat: network.init(key, own_form(flat)),
        lambda params, key, flat: network.apply(params, key, own_form(flat)),
    )
