"""Running statistics of observations. They travel and are saved with the parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from qfleet.envs.spec import Spec

Statistics = dict[str, dict[str, jax.Array]]

_CLIP = 10.0  # Standard deviations: a value never seen before must not swamp the network.


def initial_statistics(spec: Spec) -> Statistics:
    return {
        field.name: {
            "count": jnp.zeros(()),
            "mean": jnp.zeros(field.shape),
            "variance": jnp.ones(field.shape),
        }
        for field in spec.fields
        if not field.categories and not field.is_image and field.scale == 1
    }


def update_statistics(statistics: Statistics, observation: dict[str, Any]) -> Statistics:
    """Merges in observations with any leading axes (Chan et al., 1979)."""
    updated = {}
    for name, old in statistics.items():
        x = observation[name].astype(jnp.float32).reshape(-1, *old["mean"].shape)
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
