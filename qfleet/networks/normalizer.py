"""Running statistics of observations. They travel and are saved with the parameters.

A field has a mean and a deviation, which serve numbers of any size. It has a mean and a variance
for each pixel with `normalize_images`, and for each number in the mode "variance", which stored
runs and some presets were trained with. A list also has the most rows that it has had.
"""

from collections.abc import Container
from typing import Literal

import jax
import jax.numpy as jnp

from qfleet.envs.spec import Field, Spec

Moments = dict[str, jax.Array]
Statistics = dict[str, Moments]  # By field.
Mode = bool | Literal["auto", "variance"]  # As `normalize_observations`. True is "auto".

_CLIP = 10.0  # Standard deviations: a value never seen before must not swamp the network.
# A row's numbers level off sooner, since lists longer than any in training have them far out.
_ROW_BOUND = 2.0
_ENOUGH_NUMBERS = 2**19  # For one update. Reading every pixel would slow the learner.


def is_normalized(field: Field, mode: Mode, images: bool) -> bool:
    """Whether a field has running statistics. `images` is `normalize_images`."""
    if field.columns:  # A log is known beforehand, so its columns have statistics of their own.
        return False
    if field.row:
        return bool(mode and field.numbers_in_row)
    if field.role:
        return False
    if mode in (True, "auto"):
        return not field.categories
    if field.is_image:
        return images
    return mode == "variance" and not field.categories and field.scale == 1


def initial_statistics(spec: Spec, mode: Mode, images: bool) -> Statistics:
    statistics = {}
    for field in spec.fields:
        if not is_normalized(field, mode, images):
            continue
        if field.row:
            moments = dict.fromkeys(["mean", "deviation"], jnp.zeros(field.numbers_in_row))
            moments["longest"] = jnp.zeros(())
        elif mode == "variance" or (images and field.is_image):
            moments = {"mean": jnp.zeros(field.shape), "variance": jnp.ones(field.shape)}
        else:
            moments = dict.fromkeys(["mean", "deviation"], jnp.zeros(_shape_of_moments(field)))
        statistics[field.name] = {"count": jnp.zeros(()), **moments}
    return statistics


def update_statistics(
    statistics: Statistics, observation: dict[str, jax.Array], lists: Container[str] = ()
) -> Statistics:
    """Merges in observations with any leading axes (Chan et al., 1979). Some fields are `lists`."""
    updated = {}
    for name, old in statistics.items():
        x, of_list = observation[name], {}
        if name in lists:
            of_list["longest"] = jnp.maximum(old["longest"], (x[..., 0] > 0).sum(axis=-1).max())
            x = _one_row_each(x)[:, 1 : 1 + old["mean"].size]
        x = x.reshape(-1, *x.shape[x.ndim - old["mean"].ndim :])
        x = x[:: 1 + x.size // _ENOUGH_NUMBERS].astype(jnp.float32)
        count = old["count"] + len(x)
        merge = _with_variance if "variance" in old else _with_deviation
        updated[name] = {"count": count, **merge(old, x, len(x) / count), **of_list}
    return updated


def first_seen(old: Moments, new: Moments) -> Moments:
    """The old statistics, or the new ones if nothing had been counted.

    A network whose learning rate is 0 could not follow statistics that move, so it keeps these.
    """
    return {name: jnp.where(old["count"] > 0, old[name], x) for name, x in new.items()}


def normalize(
    statistics: Statistics, observation: dict[str, jax.Array], lists: Container[str] = ()
) -> dict[str, jax.Array]:
    """The observation, with each field that has statistics standardised."""
    normalized = dict(observation)
    for name, field in jax.lax.stop_gradient(statistics).items():
        if "variance" in field:
            factor = jax.lax.rsqrt(field["variance"] + 1e-12)
        else:  # Nothing has been learned of a number that has never varied, so it is hidden.
            factor = 1 / jnp.where(field["deviation"] > 0, field["deviation"], jnp.inf)
        x = observation[name]
        if name in lists:  # A row's numbers lie between its flag and its categories.
            flag, numbers, rest = jnp.split(x, [1, 1 + factor.size], axis=-1)
            numbers = _ROW_BOUND * jnp.tanh((numbers - field["mean"]) * factor / _ROW_BOUND)
            normalized[name] = jnp.concatenate([flag, numbers, rest], axis=-1)
            normalized[longest_key(name)] = jnp.where(field["count"] > 0, field["longest"], jnp.inf)
        else:
            normalized[name] = jnp.clip((x - field["mean"]) * factor, -_CLIP, _CLIP)
    return normalized


def longest_key(name: str) -> str:
    """The key under which `normalize` adds the most rows that this list has had."""
    return f"longest {name}"


def _one_row_each(lists: jax.Array) -> jax.Array:
    """A row from each list, at places that take turns. An empty list borrows another's."""
    lists = lists.reshape(-1, *lists.shape[-2:])
    places, numbers = (lists[..., 0] > 0).cumsum(axis=1), jnp.arange(len(lists))
    counts = places[:, -1]
    rows = lists[numbers, (places > (numbers % counts.clip(min=1))[:, None]).argmax(axis=1)]
    return jnp.where(counts[:, None] > 0, rows, rows[counts.argmax()])


def _shape_of_moments(field: Field) -> tuple[int, ...]:
    """A channel's pixels share their moments, since a convolution treats every place alike."""
    if not field.is_image:
        return field.shape
    if len(field.shape) == 2:
        return (1, 1)
    return (field.shape[0], 1, 1) if field.channels_first else (1, 1, field.shape[2])


def _with_variance(old: Moments, x: jax.Array, share: jax.Array) -> Moments:
    shift = x.mean(axis=0) - old["mean"]
    variance = (1 - share) * (old["variance"] + share * shift**2) + share * x.var(axis=0)
    return {"mean": old["mean"] + share * shift, "variance": variance}


def _with_deviation(old: Moments, x: jax.Array, share: jax.Array) -> Moments:
    """The moments with `x` merged in, as `share` of all that has been counted.

    It squares only numbers near 1, and sums only differences, so that float32 serves any units.
    """
    axes = (0, *(axis + 1 for axis, size in enumerate(old["mean"].shape) if size == 1))
    origin = jnp.where(old["count"] > 0, old["mean"], x.max(axes).reshape(old["mean"].shape))
    x = x - origin
    unit = jnp.maximum(abs(x).max(axes).reshape(origin.shape), old["deviation"])
    unit = jnp.where(unit > 0, unit, 1)
    shift, spread = (f(x / unit, axes).reshape(origin.shape) for f in (jnp.mean, jnp.var))
    variance = (1 - share) * ((old["deviation"] / unit) ** 2 + share * shift**2) + share * spread
    return {"mean": origin + share * shift * unit, "deviation": unit * jnp.sqrt(variance)}
