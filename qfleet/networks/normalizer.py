"""Running statistics of observations. They travel and are saved with the parameters."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from qfleet.envs.fields import Field
from qfleet.envs.spec import Spec

Statistics = dict[str, dict[str, jax.Array]]
Mode = bool | Literal["auto"]  # As `normalize_observations`.

_CLIP = 10.0  # Standard deviations: a value never seen before must not swamp the network.
_ENOUGH_NUMBERS = 2**19  # For one update. Reading every pixel would slow the learner.


def is_normalized(field: Field, mode: Mode, images: bool) -> bool:
    if field.columns:  # A log is known beforehand, so they have statistics of their own.
        return False
    if mode == "auto":
        return not field.categories
    return images if field.is_image else mode and not field.categories and field.scale == 1


def initial_statistics(spec: Spec, mode: Mode, images: bool) -> Statistics:
    statistics = {}
    for field in (field for field in spec.fields if is_normalized(field, mode, images)):
        if mode != "auto" or (images and field.is_image):
            moments = {"mean": jnp.zeros(field.shape), "variance": jnp.ones(field.shape)}
        else:
            moments = dict.fromkeys(["mean", "deviation"], jnp.zeros(_shape_of_moments(field)))
        statistics[field.name] = {"count": jnp.zeros(()), **moments}
    return statistics


def update_statistics(statistics: Statistics, observation: dict[str, Any]) -> Statistics:
    """Merges in observations with any leading axes (Chan et al., 1979)."""
    updated = {}
    for name, old in statistics.items():
        x = observation[name]
        x = x.reshape(-1, *x.shape[x.ndim - old["mean"].ndim :])
        x = x[:: 1 + x.size // _ENOUGH_NUMBERS].astype(jnp.float32)
        count = old["count"] + len(x)
        merge = _with_variance if "variance" in old else _with_deviation
        updated[name] = {"count": count, **merge(old, x, len(x) / count)}
    return updated


def normalize(statistics: Statistics, observation: dict[str, Any]) -> dict[str, Any]:
    normalized = dict(observation)
    for name, field in jax.lax.stop_gradient(statistics).items():
        if "variance" in field:
            factor = jax.lax.rsqrt(field["variance"] + 1e-12)
        else:  # Nothing has been learned of a number that has never varied, so it is hidden.
            factor = 1 / jnp.where(field["deviation"] > 0, field["deviation"], jnp.inf)
        normalized[name] = jnp.clip((observation[name] - field["mean"]) * factor, -_CLIP, _CLIP)
    return normalized


def _shape_of_moments(field: Field) -> tuple[int, ...]:
    """A channel's pixels share theirs, since a convolution treats every place alike."""
    if not field.is_image:
        return field.shape
    if len(field.shape) == 2:
        return (1, 1)
    return (field.shape[0], 1, 1) if field.channels_first else (1, 1, field.shape[2])


def _with_variance(old: dict[str, Any], x: jax.Array, share: Any) -> dict[str, Any]:
    shift = x.mean(axis=0) - old["mean"]
    variance = (1 - share) * (old["variance"] + share * shift**2) + share * x.var(axis=0)
    return {"mean": old["mean"] + share * shift, "variance": variance}


def _with_deviation(old: dict[str, Any], x: jax.Array, share: Any) -> dict[str, Any]:
    """Squares only numbers near 1, and sums only differences, so that float32 serves any units."""
    axes = (0, *(axis + 1 for axis, size in enumerate(old["mean"].shape) if size == 1))
    origin = jnp.where(old["count"] > 0, old["mean"], x.max(axes).reshape(old["mean"].shape))
    x = x - origin
    unit = jnp.maximum(abs(x).max(axes).reshape(origin.shape), old["deviation"])
    unit = jnp.where(unit > 0, unit, 1)
    shift, spread = (f(x / unit, axes).reshape(origin.shape) for f in (jnp.mean, jnp.var))
    variance = (1 - share) * ((old["deviation"] / unit) ** 2 + share * shift**2) + share * spread
    return {"mean": origin + share * shift * unit, "deviation": unit * jnp.sqrt(variance)}
