"""From features to a few outputs per action."""

import itertools

import jax

from qfleet.networks.layers import Dense, Noise, hidden_layer
from qfleet.settings.learning import NetworkSettings


def action_head(
    features: jax.Array, actions: int, outputs: int, settings: NetworkSettings
) -> jax.Array:
    """An MLP, dueling if so set (Wang et al., 2016). Returns [batch, actions, outputs]."""
    x = features.reshape(len(features), -1)
    for index, size in enumerate(settings.hidden_sizes[:-1]):
        x = hidden_layer(x, size, settings, f"hidden_{index}")

    streams = {"advantage": actions, "value": 1} if settings.dueling else {"q": actions}
    widths = (x.shape[-1], *settings.hidden_sizes[-1:])
    shapes = [s for n in streams.values() for s in itertools.pairwise((*widths, n * outputs))]
    noise = Noise(shapes, settings.noise == "factorised") if settings.noisy else None

    def stream(name: str) -> jax.Array:
        y = x
        for size in widths[1:]:
            y = hidden_layer(y, size, settings, f"{name}_hidden", noise)
        y = Dense(streams[name] * outputs, settings, name)(y, noise)
        return y.reshape(len(y), streams[name], outputs)

    if not settings.dueling:
        return stream("q")
    advantage = stream("advantage")
    return stream("value") + advantage - advantage.mean(axis=1, keepdims=True)
