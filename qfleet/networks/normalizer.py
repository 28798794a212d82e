"""Running statistics of observations. They travel and are saved with the parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from qfleet.envs.spec import Spec

Statistics = dict[str, dict[str, jax.Array]]

_CLIP = 10.0  # Standard deviations: a value never seen before must not swamp the network.
_ENOUGH_NUMBERS = 2**19  # For one update. Reading every pixel would slow the learner.


def initial_statistics(spec: Spec, vectors: bool, images: bool) -> Statistics:
    return {
        field.name: {
            "count": jnp.zeros(()),
            "mean": jnp.zeros(field.shape),
            "variance": jnp.ones(field.shape),
        }
        for field in spec.fields
        if (images if field.is_image else vectors and not field.categories and field.scale == 1)
    }


def update_statistics(statistics: Statistics, observation: dict[str, Any]) -> Statistics:
    """Merges in observations with any leading axes (Chan et al., 1979)."""
    updated = {}
    for name, old in statistics.items():
        x = observation[name].reshape(-1, *old["mean"].shape)
        x = x[:: 1 + x.size // _ENOUGH_NUMBERS].astype(jnp.float32)
        count = old["count"] + len(x)
        share, shift = len(x) / count, x.mean(axis=0) - old["mean"]
        variance = (1 - share) * (old["variance"] + share * shift**2) + share * x.var(axis=0)
        updated[name] = {"count": count, "mean": old["mean"] + share * shift, "variance": variance}
    return updated


def normalize(statistics: Statistics, observation: dict[str, Any]) -> dict[str, Any]:
    normalized = dict(observation)
    for name, field in jax.lax.stop_gradient(statistics).items():
        x = (observation[name] - field["mean"]) * jax.lax.rsqrt(field["variance"] + 1e-12)
        normalized[name] = jnp.clip(x, -_CLIP, _CLIP)
    return normalized
