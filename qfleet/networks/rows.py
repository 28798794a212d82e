"""Networks for lists of rows, to which their order and number are all one (Zaheer et al., 2017).

One layer reads each row. A list enters the other features as its mean, its maximum and its length.
Candidates also keep their own features, from which each gets its value.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from qfleet.config.settings import NetworkSettings
from qfleet.envs.rows import FORBIDDEN, LABEL_BITS
from qfleet.envs.spec import Field, Spec
from qfleet.networks.categories import category_code
from qfleet.networks.dense import Dense, HiddenDense, Noise, gated_by, hidden_layer
from qfleet.networks.normalizer import longest_key

_WIDTH = 32  # Of a row's features.
_ROUNDS = 2  # Of messages along a graph's edges.
_VALUE_SCALE = 4.0  # A value is many rewards large.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowFeatures:
    """What the torso makes of observations with candidates."""

    context: jax.Array  # [batch, size]: the other fields, and every list as a whole.
    rows: jax.Array  # [batch, rows, size]
    is_choice: jax.Array  # [batch, rows]

    def __len__(self) -> int:
        return len(self.context)

    def mean(self, x: jax.Array) -> jax.Array:
        """Over the rows that can be chosen, of an array [batch, rows, size]."""
        return _mean(x, self.is_choice)


def with_lists(
    others: list[jax.Array],
    observation: Mapping[str, jax.Array],
    spec: Spec,
    settings: NetworkSettings,
) -> jax.Array | RowFeatures:
    """The features of an observation with lists, given those of its `others` fields."""
    context, candidates, fields = list(others), None, list(spec.lists.values())
    for index, field in enumerate(fields):
        if field.role == "edges":
            continue
        x = observation[field.name][:, -1]
        flags, inputs = x[..., 0], _inputs(x, field)
        rows = _layer(inputs, settings, f"list_{index}")
        if field.role == "nodes":
            edges = fields[index + 1]
            rows = _along_edges(rows, observation[edges.name][:, -1], edges, settings, index)
        is_row = flags > 0
        # Nothing has been learned of a length past the longest, so it counts as that.
        longest = observation.get(longest_key(field.name), jnp.inf)
        count = jnp.minimum(is_row.sum(axis=1, keepdims=True), longest)
        largest = jnp.where(is_row[..., None], rows, -1.0).max(axis=1)
        context += [_mean(rows, is_row), largest, jnp.log1p(count) - 2]
        if field.name == spec.candidates:
            candidates = jnp.concatenate([inputs, rows], axis=-1), flags > FORBIDDEN
    joined = jnp.concatenate(context, axis=-1)
    return RowFeatures(joined, *candidates) if candidates else joined


def row_streams(
    features: RowFeatures, outputs: int, settings: NetworkSettings, prefix: str = ""
) -> jax.Array:
    """Each candidate's outputs: [batch, rows, outputs]. With `dueling`, they share a value."""
    name = f"{prefix}advantage" if settings.dueling else f"{prefix}q"
    *_, size = _WIDTH, *settings.hidden_sizes
    noise = None
    if settings.noisy:
        shapes = [(features.rows.shape[-1], size), (size, outputs)]
        noise = Noise(shapes, settings.noise == "factorised")
    shared = features.context
    for index, width in enumerate(settings.hidden_sizes[:-1]):
        shared = hidden_layer(shared, width, settings, f"{name}_context_{index}")
    x = HiddenDense(size, settings, f"{name}_hidden")(features.rows, noise)
    x += HiddenDense(size, settings, f"{name}_shift")(shared, None)[:, None]
    own = Dense(outputs, settings, name)(_activated(x, settings), noise)
    if not settings.dueling:
        return own
    value = features.context
    for index, width in enumerate(settings.hidden_sizes):
        value = HiddenDense(width, settings, f"{prefix}value_hidden_{index}")(value, None)
        value = _activated(value, settings)
    value = _VALUE_SCALE * Dense(outputs, settings, f"{prefix}value")(value, None)
    if settings.dueling == "greedy":
        best = jnp.where(features.is_choice[..., None], own, -1e30).max(axis=1)
        usual = jnp.where(features.is_choice.any(axis=1, keepdims=True), best, 0)
    else:
        usual = features.mean(own)
    return own + (value - usual)[:, None]


def row_quantiles_at(
    levels: jax.Array, features: RowFeatures, cosines: int, settings: NetworkSettings
) -> jax.Array:
    """Each candidate's quantiles at these levels, which gate the context: [batch, rows, levels]."""
    count = levels.shape[1]
    context = gated_by(levels, features.context, cosines, settings)
    rows, is_choice = (x.repeat(count, axis=0) for x in (features.rows, features.is_choice))
    quantiles = row_streams(RowFeatures(context, rows, is_choice), 1, settings)
    return quantiles.reshape(*levels.shape, rows.shape[1]).swapaxes(1, 2)


def label_bits(codes: jax.Array) -> jax.Array:
    """The bits of each text's code, as -1 and 1, along a new last axis."""
    halved = jnp.floor(codes[..., None] * 0.5 ** np.arange(LABEL_BITS, dtype=np.float32))
    return 2 * (halved - 2 * jnp.floor(halved / 2)) - 1


def _inputs(x: jax.Array, field: Field) -> jax.Array:
    """The parts of each row as numbers, which are 0 in padding."""
    start = 1 + field.numbers_in_row
    parts = [x[..., 1:start]] if start > 1 else []
    for part in field.row:
        if part.role == "label":
            parts.append(label_bits(x[..., start]) / 2)
            start += 1
        for size, first in zip(part.categories, part.starts, strict=True):
            parts.append(category_code(x[..., start].astype(jnp.int32) - first, size, part))
            start += 1
    if field.role:  # A node may be forbidden, and an edge may have nothing but its ends.
        parts.append(x[..., :1] - FORBIDDEN)
    return jnp.where(x[..., :1] > 0, jnp.concatenate(parts, axis=-1, dtype=jnp.float32), 0)


def _along_edges(
    nodes: jax.Array, edges: jax.Array, field: Field, settings: NetworkSettings, index: int
) -> jax.Array:
    """The nodes, each with what its neighbours have passed to it in either direction."""
    inputs, is_edge = _inputs(edges, field), edges[..., :1] > 0
    ends = edges[..., -2].astype(jnp.int32), edges[..., -1].astype(jnp.int32)
    for turn in range(_ROUNDS):
        heard = [nodes]
        for way, (source, target) in enumerate([ends, ends[::-1]]):
            said = jnp.concatenate([_gathered(nodes, source), inputs], axis=-1)
            said = _layer(said, settings, f"list_{index}_message_{turn}_{way}")
            sums = _scattered(jnp.concatenate([said * is_edge, is_edge], axis=-1), target, nodes)
            degree = sums[..., -1:]
            heard += [sums[..., :-1] / jnp.maximum(degree, 1), jnp.log1p(degree)]
        nodes += _layer(jnp.concatenate(heard, axis=-1), settings, f"list_{index}_update_{turn}")
    return nodes


def _gathered(nodes: jax.Array, places: jax.Array) -> jax.Array:
    if jax.export.is_symbolic_dim(nodes.shape[1]):  # For ONNX.
        return _incidence(places, nodes) @ nodes
    return jax.vmap(lambda x, index: x[index])(nodes, places)


def _scattered(x: jax.Array, places: jax.Array, nodes: jax.Array) -> jax.Array:
    """The sum of `x` at each node."""
    if jax.export.is_symbolic_dim(nodes.shape[1]):
        return _incidence(places, nodes).swapaxes(1, 2) @ x
    return jax.vmap(lambda x, index: jax.ops.segment_sum(x, index, nodes.shape[1]))(x, places)


def _incidence(places: jax.Array, nodes: jax.Array) -> jax.Array:
    return (places[..., None] == jnp.arange(nodes.shape[1])).astype(jnp.float32)


def _layer(x: jax.Array, settings: NetworkSettings, name: str) -> jax.Array:
    """It has no layer norm, which would cost more than the layer."""
    return _activated(HiddenDense(_WIDTH, settings, name)(x, None), settings)


def _activated(x: jax.Array, settings: NetworkSettings) -> jax.Array:
    return getattr(jax.nn, settings.activation)(x)


def _mean(x: jax.Array, is_row: jax.Array) -> jax.Array:
    weights = is_row / jnp.maximum(is_row.sum(axis=1, keepdims=True), 1)
    return (weights[:, None] @ x)[:, 0]
