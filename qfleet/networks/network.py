"""One form for a network, however the user wrote it, and the precision in which it computes."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import haiku as hk
import jax
import jmp

from qfleet.errors import InputError, display_value
from qfleet.networks.dense import HiddenDense
from qfleet.networks.torsos import Convolution

# All that is learned, by part: "torso", "head", "normalizer" and any that an agent adds. Each part
# is a nest of arrays.
ParamTree = dict[str, Any]
# Observations by the name of each array: [batch, ..., frame stack, the array's own axes].
Frames = dict[str, jax.Array]
Nest = Any  # Arrays in any containers that JAX can flatten, as a user's code chooses.

# The layers that may multiply in a short type. In a head, `hk.Linear` may give the outputs, whose
# differences eight bits could not hold.
HEAD_LAYERS = (HiddenDense,)
TORSO_LAYERS = (Convolution, hk.Conv1D, hk.Conv2D, hk.Conv3D, hk.Linear)


class Network(NamedTuple):
    """A network as two pure functions."""

    init: Callable[[jax.Array | None, Nest], Nest]  # (key, inputs)
    apply: Callable[[Nest, jax.Array | None, Nest], jax.Array]  # (params, key or None, inputs)


def as_network(network: Any) -> Network:
    """Takes a Haiku function, an `hk.Transformed`, or Acme's `init(key)` and `apply(params, x)`."""
    if isinstance(network, hk.TransformedWithState):
        raise InputError("Networks with Haiku state are not supported. Use hk.transform.")
    if not (hasattr(network, "init") and hasattr(network, "apply")):
        if not callable(network):
            raise InputError(
                "A network must be a Haiku function, an hk.Transformed, or an object with "
                f"init(key) and apply(params, observation), not {display_value(network)}."
            )
        network = hk.transform(network)
    takes_key = list(inspect.signature(network.apply).parameters)[1:2] == ["rng"]
    takes_example = isinstance(network, hk.Transformed)
    return Network(
        network.init if takes_example else lambda key, _: network.init(key),
        network.apply if takes_key else lambda params, _, x: network.apply(params, x),
    )


def on_nests(network: Network, nest: Callable[[Frames], Nest], frame_stack: int = 1) -> Network:
    """Shows a user's network the environment's own nest, with no axis for a stack of one."""

    def own_form(flat: Frames) -> Nest:
        return nest(flat if frame_stack > 1 else jax.tree.map(lambda x: x[:, 0], flat))

    return Network(
        lambda key, flat: network.init(key, own_form(flat)),
        lambda params, key, flat: network.apply(params, key, own_form(flat)),
    )


@contextlib.contextmanager
def computing_in(dtype: str, layers: tuple[type[hk.Module], ...]) -> Iterator[None]:
    """Makes these layers multiply in `dtype`, in all that this thread traces meanwhile.

    Their parameters and results stay float32.
    """
    policy = jmp.get_policy(f"params=float32,compute={dtype},output=float32")
    with contextlib.ExitStack() as stack:
        if dtype != "float32":
            for layer in layers:
                stack.enter_context(hk.mixed_precision.push_policy(layer, policy))
        yield
