"""ONNX for the JAX primitives that move or pick elements."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from qfleet.policy.export.graph import Graph, Value, integers, is_constant, is_fixed, unsupported

Rule = Callable[..., Any]  # (graph, equation, *inputs) gives the equation's result.


def shape_of(atom: Any) -> tuple[Any, ...]:
    return atom.aval.shape


def dtype_of(atom: Any) -> np.dtype[Any]:
    return atom.aval.dtype


def _reshape(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    return graph.reshape(x, shape_of(equation.outvars[0]))


def _transposed_reshape(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    return _reshape(graph, equation, graph.transpose(x, equation.params["dimensions"] or ()))


def _broadcast(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    shape = shape_of(equation.outvars[0])
    axes = equation.params["broadcast_dimensions"]
    own = dict(zip(axes, shape_of(equation.invars[0]), strict=True))
    aligned = tuple(own.get(axis, 1) for axis in range(len(shape)))
    x = graph.reshape(x, aligned)
    return x if aligned == shape else graph.add("Expand", x, graph.sizes(shape))


def _iota(graph: Graph, equation: JaxprEqn) -> Value:
    shape, axis = equation.params["shape"], equation.params["dimension"]
    if not all(map(is_fixed, shape)):
        raise unsupported("the JAX primitive 'iota' over the batch")
    return jax.lax.broadcasted_iota(equation.params["dtype"], shape, axis)


def _slice(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    params = equation.params
    return graph.slice(x, params["start_indices"], params["limit_indices"], params["strides"])


def _dynamic_slice(graph: Graph, equation: JaxprEqn, x: Value, *starts: Value) -> Value:
    """Starts that depend on the observation reach us as a gather, because of vmap."""
    if not all(map(is_constant, starts)):
        raise unsupported("the JAX primitive 'dynamic_slice' with a computed start")
    sizes = equation.params["slice_sizes"]
    room = [whole - size for whole, size in zip(shape_of(equation.invars[0]), sizes, strict=True)]
    first = [min(max(int(start), 0), most) for start, most in zip(starts, room, strict=True)]
    return graph.slice(x, first, [start + size for start, size in zip(first, sizes, strict=True)])


def _reverse(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    axes = integers(equation.params["dimensions"])
    backwards, past_the_first = np.full_like(axes, -1), np.full_like(axes, -(2**62))
    return graph.add("Slice", x, backwards, past_the_first, axes, backwards)


def _split(graph: Graph, equation: JaxprEqn, x: Value) -> list[Value]:
    edges = itertools.pairwise(itertools.accumulate(equation.params["sizes"], initial=0))
    axis = integers([equation.params["axis"]])
    return [graph.add("Slice", x, integers([low]), integers([high]), axis) for low, high in edges]


def _stack(graph: Graph, equation: JaxprEqn, *parts: Value) -> Value:
    axis = equation.params["axis"]
    widened = [graph.add("Unsqueeze", part, integers([axis])) for part in parts]
    return graph.add("Concat", *widened, axis=axis)


def _unstack(graph: Graph, equation: JaxprEqn, x: Value) -> list[Value]:
    axis = equation.params["axis"]
    return [graph.add("Gather", x, integers(i), axis=axis) for i in range(len(equation.outvars))]


def _gather(graph: Graph, equation: JaxprEqn, x: Value, starts: Value) -> Value:
    """XLA takes a window at each start. GatherND takes single positions, so list them all."""
    numbers, window = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, starts_shape = map(shape_of, equation.invars)
    # Axes of x: those paired with an axis of the starts, those indexed, and the rest.
    paired, indexed = list(numbers.operand_batching_dims), list(numbers.start_index_map)
    rest = [axis for axis in range(len(shape)) if axis not in paired + indexed]
    start_axes = list(numbers.start_indices_batching_dims)
    start_axes += [axis for axis in range(len(starts_shape) - 1) if axis not in start_axes]

    if any(window[axis] != shape[axis] for axis in rest):
        ends = [window[axis] if axis in rest else size for axis, size in enumerate(shape)]
        x = graph.slice(x, [0] * len(shape), ends)
    x = graph.transpose(x, paired + indexed + rest)
    starts = graph.transpose(graph.cast(starts, np.int64), [*start_axes, len(start_axes)])
    leading = [starts_shape[axis] for axis in start_axes] + [1] * len(indexed)
    starts = graph.reshape(starts, [*leading, len(indexed)])
    highest = integers([shape[axis] - window[axis] for axis in indexed])
    # Not Min and Max, in which onnxruntime 1.23 orders large int64 wrongly.
    inside = graph.add("Where", graph.add("Less", starts, integers(0)), integers(0), starts)
    inside = graph.add("Where", graph.add("Greater", inside, highest), highest, inside)
    offsets = integers(np.moveaxis(np.indices([window[axis] for axis in indexed]), 0, -1))
    result = graph.add("GatherND", x, graph.add("Add", inside, offsets), batch_dims=len(paired))

    if equation.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        moved = graph.cast(graph.add("Not", graph.add("Equal", starts, inside)), np.int32)
        is_outside = graph.cast(graph.add("ReduceMax", moved, axes=[-1]), bool)
        is_outside = graph.reshape(is_outside, leading + [1] * len(rest))
        dtype = dtype_of(equation.outvars[0])
        fill = np.asarray(equation.params["fill_value"], dtype)
        wide = np.float32 if dtype.kind == "f" else np.int64  # Where lacks the narrow types.
        result = graph.add("Where", is_outside, graph.cast(fill, wide), graph.cast(result, wide))
        result = graph.cast(result, dtype)

    place = {axis: len(start_axes) + i for i, axis in enumerate(indexed + rest)}
    collapsed = [place.pop(axis) for axis in numbers.collapsed_slice_dims]
    of_window, of_starts = (place[axis] for axis in sorted(place)), iter(np.argsort(start_axes))
    order = [
        next(of_window if axis in numbers.offset_dims else of_starts)
        for axis in range(len(shape_of(equation.outvars[0])))
    ]
    return _reshape(graph, equation, graph.transpose(result, order + collapsed))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["copy", "name", "stop_gradient"], lambda graph, equation, x: x),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, equation, *parts: graph.add(
        "Concat", *parts, axis=equation.params["dimension"]
    ),
    "convert_element_type": lambda graph, equation, x: graph.cast(x, equation.params["new_dtype"]),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "reshape": _transposed_reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "tile": lambda graph, equation, x: graph.add("Tile", x, integers(equation.params["reps"])),
    "transpose": lambda graph, equation, x: graph.transpose(x, equation.params["permutation"]),
    "unstack": _unstack,
}
