"""From features to a few outputs per action."""

import jax

from qfleet.networks.layers import hidden_layer, linear
from qfleet.settings.learning import NetworkSettings


def action_head(
    features: jax.Array, actions: int, outputs: int, settings: NetworkSettings
) -> jax.Array:
    """An MLP, dueling if so set (Wang et al., 2016). Returns [batch, actions, outputs]."""
    x = features.reshape(len(features), -1)
    for index, size in enumerate(settings.hidden_sizes[:-1]):
        x = hidden_layer(x, size, settings, f"hidden_{index}")

    def stream(name: str, rows: int) -> jax.Array:
        y = x
        for size in settings.hidden_sizes[-1:]:
            y = hidden_layer(y, size, settings, f"{name}_hidden", settings.noisy)
        y = linear(y, rows * outputs, settings, name, settings.noisy)
        return y.reshape(len(y), rows, outputs)

    if not settings.dueling:
        return stream("q", actions)
    advantage = stream("advantage", actions)
    return stream("value", 1) + advantage - advantage.mean(axis=1, keepdims=True)
