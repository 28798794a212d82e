"""A window on a grid, which learns to follow one thing in it (after Mnih et al., 2014)."""

import haiku as hk
import jax
import numpy as np

_RADIUS = 3
_GAIN = 10  # The window is sharp only at logits that Adam's small steps would reach too late.
_FIRST_LOGIT = 3  # A cell with anything in it begins twenty times as likely as an empty one.


class Glimpse(hk.Module):
    """From [batch, height, width, channels] to the 7x7 cells around where it attends.

    What is next to the player then looks the same wherever the player is, so it is learned once.
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, height, width, channels = x.shape
        w = hk.get_parameter("w", (channels,), init=hk.initializers.Constant(_FIRST_LOGIT / _GAIN))
        logits = (x @ (_GAIN * w)).reshape(batch, -1)
        attention = jax.nn.softmax(logits).reshape(batch, height, width)
        # One axis after the other costs a fraction of both at once, and is the same when sharp.
        x = _around(attention.sum(axis=2), x).swapaxes(1, 2)
        return _around(attention.sum(axis=1), x)


def _around(attention: jax.Array, x: jax.Array) -> jax.Array:
    """The slices of axis 1 near each place, weighted by its attention. Beyond the edge all is 0."""
    batch, length = attention.shape
    offsets = range(-_RADIUS, _RADIUS + 1)
    shifts = np.hstack([np.eye(length, k=offset, dtype=np.float32) for offset in offsets])
    weights = (attention @ shifts).reshape(batch, len(offsets), length)
    return (weights @ x.reshape(batch, length, -1)).reshape(batch, len(offsets), *x.shape[2:])
