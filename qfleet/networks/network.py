"""One form for a network, however the user wrote it."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax

from qfleet.errors import InputError
from qfleet.messages import Params


class Network(NamedTuple):
    init: Callable[[jax.Array, Any], Params]  # (key, inputs)
    apply: Callable[[Params, jax.Array | None, Any], jax.Array]  # (params, key or None, inputs)


def as_network(network: Any) -> Network:
    """Takes a Haiku function, an `hk.Transformed`, or Acme's `init(key)` and `apply(params, x)`."""
    if isinstance(network, hk.TransformedWithState):
        raise InputError("Networks with Haiku state are not supported. Use hk.transform.")
    if not (hasattr(network, "init") and hasattr(network, "apply")):
        if not callable(network):
            raise InputError(
                "A network must be a Haiku function, an hk.Transformed, or an object with "
                f"init(key) and apply(params, observation), not {type(network).__name__}."
            )
        network = hk.transform(network)
    takes_key = list(inspect.signature(network.apply).parameters)[1:2] == ["rng"]
    takes_example = isinstance(network, hk.Transformed)
    return Network(
        network.init if takes_example else lambda key, _: network.init(key),
        network.apply if takes_key else lambda params, _, x: network.apply(params, x),
    )
