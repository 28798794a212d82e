"""Puts an algorithm together from settings."""

from collections.abc import Callable
from typing import Any

import jax

from qfleet.agents.algorithm import Algorithm
from qfleet.agents.heads import CategoricalHead, Head, ScalarHead
from qfleet.envs.spec import Spec
from qfleet.errors import InputError
from qfleet.networks.heads import action_head
from qfleet.networks.network import Network, as_network
from qfleet.networks.torsos import automatic_torso
from qfleet.settings import references
from qfleet.settings.config import Config
from qfleet.settings.learning import NetworkSettings


def run_algorithm(config: Config, spec: Spec) -> Algorithm:
    if config.torso is None:
        torso = as_network(lambda observation: automatic_torso(observation, spec))
    else:
        own = as_network(references.resolve(config.torso, "torso"))
        torso = on_nests(own, spec.nest, config.frame_stack)
    head = make_head(config, config.huber_loss_parameter)
    top = make_top(config, spec, head)
    return Algorithm(
        spec, torso, top, head, config.double, config.frame_stack, config.normalize_observations
    )


def make_head(settings: NetworkSettings, huber_delta: float) -> Head:
    if not settings.distributional:
        return ScalarHead(huber_delta)
    if settings.v_min is None or settings.v_max is None:
        raise InputError("C51 needs v_min and v_max, the lowest and highest discounted return.")
    return CategoricalHead(settings.v_min, settings.v_max, settings.num_atoms)


def make_top(settings: NetworkSettings, spec: Spec, head: Head) -> Network:
    return as_network(lambda x: action_head(x, spec.actions.count, head.outputs, settings))


def on_nests(network: Network, nest: Callable[[Any], Any], frame_stack: int = 1) -> Network:
    """Shows a user's network the environment's own nest, with no axis for a stack of one."""

    def own_form(flat: Any) -> Any:
        return nest(flat if frame_stack > 1 else jax.tree.map(lambda x: x[:, 0], flat))

    return Network(
        lambda key, flat: network.init(key, own_form(flat)),
        lambda params, key, flat: network.apply(params, key, own_form(flat)),
    )
