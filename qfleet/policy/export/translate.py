"""Translates a jaxpr into the nodes of an ONNX graph, with a rule for each JAX primitive.

A primitive whose ONNX operator differs from it at the edges goes through `rewrites` first.
"""

import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from qfleet.policy.export.graph import (
    Graph,
    Value,
    dtype_of,
    integers,
    is_constant,
    is_fixed,
    shape_of,
    unsupported,
)
from qfleet.policy.export.rewrites import rewrite_of

Rule = Callable[..., Any]  # (graph, equation, *inputs) gives the equation's result.

# Primitives that only call another jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(["jit", "pjit", "checkpoint", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vjp_call_jaxpr": "fun_jaxpr",
}


def translate(
    graph: Graph, closed: Any, arguments: Sequence[Value], rewriting: tuple[str, ...] = ()
) -> list[Value]:
    """Adds a jaxpr, closed or not, to the graph, and gives its results.

    `rewriting` names the primitives whose rewrites this jaxpr is a part of.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, Literal)
        return np.asarray(atom.val, dtype_of(atom)) if is_literal else values[atom]

    for equation in _needed_equations(jaxpr):
        results = _apply(graph, equation, [read(atom) for atom in equation.invars], rewriting)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _needed_equations(jaxpr: Any) -> list[JaxprEqn]:
    """The equations that some result depends on. The others need not be translatable."""
    needed, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _apply(
    graph: Graph, equation: JaxprEqn, inputs: list[Value], rewriting: tuple[str, ...]
) -> Sequence[Value]:
    primitive = equation.primitive
    if primitive.name in _CALLS:
        return translate(graph, equation.params[_CALLS[primitive.name]], inputs, rewriting)
    sizes = [size for output in equation.outvars for size in shape_of(output)]
    if inputs and all(map(is_constant, inputs)) and all(map(is_fixed, sizes)):
        result = primitive.bind(*inputs, **equation.params)  # It depends on no observation.
    elif primitive.name not in rewriting and (rewrite := rewrite_of(equation)):
        shapes = [jax.ShapeDtypeStruct(shape_of(x), dtype_of(x)) for x in equation.invars]
        rewritten = jax.make_jaxpr(functools.partial(rewrite, equation))(*shapes)
        [result] = translate(graph, rewritten, inputs, (*rewriting, primitive.name))
    elif primitive.name in _RULES:
        result = _RULES[primitive.name](graph, equation, *inputs)
    else:
        raise unsupported(f"the JAX primitive {primitive.name!r}")
    return result if primitive.multiple_results else [result]


# The primitives that move or pick elements.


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
    if all(map(is_fixed, shape)):
        return jax.lax.broadcasted_iota(equation.params["dtype"], shape, axis)
    length = graph.reshape(graph.sizes([shape[axis]]), ())
    numbers = graph.add("Range", integers(0), length, integers(1))
    aligned = [size if index == axis else 1 for index, size in enumerate(shape)]
    numbers = graph.reshape(graph.cast(numbers, equation.params["dtype"]), aligned)
    return graph.add("Expand", numbers, graph.sizes(shape))


def _slice(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    params = equation.params
    return graph.slice(x, params["start_indices"], params["limit_indices"], params["strides"])


def _dynamic_slice(graph: Graph, equation: JaxprEqn, x: Value, *starts: Value) -> Value:
    """A slice with constant starts. Under vmap, any that are computed have become a gather."""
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
    """XLA's gather of a window at each start, as a GatherND of every position in the windows."""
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


_MOVING: dict[str, Rule] = {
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


# The primitives that compute.

# fmt: off
_OPERATORS = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "atan": "Atan", "ceil": "Ceil", "cos": "Cos",
    "div": "Div", "eq": "Equal", "erf": "Erf", "exp": "Exp", "floor": "Floor",
    "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "log": "Log",
    "lt": "Less", "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "pow": "Pow",
    "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt", "sub": "Sub", "tan": "Tan", "tanh": "Tanh",
}
_REDUCTIONS = {
    "reduce_and": "ReduceMin", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax", "reduce_prod": "ReduceProd", "reduce_sum": "ReduceSum",
}
# fmt: on


def _computing_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to compute in, since runtimes have few kernels for booleans and narrow numbers."""
    return np.dtype(np.float32) if dtype.kind == "f" else np.promote_types(dtype, np.int32)


def _widened(rule: Rule) -> Rule:
    """The rule in the computing type. Casting back makes a narrow integer wrap, as in JAX."""

    def apply(graph: Graph, equation: JaxprEqn, *inputs: Value) -> Value:
        def is_wide(dtype: np.dtype[Any]) -> bool:
            return dtype == _computing_type(dtype)

        wide = [
            x if is_wide(dtype) else graph.cast(x, _computing_type(dtype))
            for x, dtype in zip(inputs, map(dtype_of, equation.invars), strict=True)
        ]
        result, dtype = rule(graph, equation, *wide), dtype_of(equation.outvars[0])
        return result if is_wide(dtype) else graph.cast(result, dtype)

    return apply


def _number(value: float, equation: JaxprEqn) -> np.ndarray:
    return np.asarray(value, _computing_type(dtype_of(equation.outvars[0])))


def _operator(name: str, graph: Graph, equation: JaxprEqn, *inputs: Value) -> Value:
    return graph.add(name, *inputs)


def _logical(name: str, graph: Graph, equation: JaxprEqn, *inputs: Value) -> Value:
    if dtype_of(equation.outvars[0]).kind != "b":
        raise unsupported(f"the JAX primitive {equation.primitive.name!r} on integers")
    return graph.add(name, *inputs)


def _reduce(name: str, graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    axes = [int(axis) for axis in equation.params["axes"]]
    if not axes:  # To ONNX, no axes means all of them.
        return x
    if name == "ReduceSum" and (dtype := dtype_of(equation.outvars[0])) == np.int32:
        total = graph.add(name, graph.cast(x, np.int64), integers(axes), keepdims=0)
        return graph.cast(total, dtype)  # It wraps around, where a sum of int32 may saturate.
    if name == "ReduceSum":
        return graph.add(name, x, integers(axes), keepdims=0)
    return graph.add(name, x, axes=axes, keepdims=0)


def _index_of(name: str, graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    index = graph.add(name, x, axis=int(equation.params["axes"][0]), keepdims=0)
    return graph.cast(index, equation.params["index_dtype"])


def _select(graph: Graph, equation: JaxprEqn, which: Value, result: Value, *cases: Value) -> Value:
    index_type = _computing_type(dtype_of(equation.invars[0]))
    for index, case in enumerate(cases):
        is_later = graph.add("Greater", which, np.asarray(index, index_type))
        result = graph.add("Where", is_later, case, result)
    return result


def _pad(graph: Graph, equation: JaxprEqn, x: Value, fill: Value) -> Value:
    low, high, interior = zip(*equation.params["padding_config"], strict=True)
    if any(interior):
        raise unsupported("the JAX primitive 'pad' with interior padding")
    return graph.add("Pad", x, integers(low + high), fill)


def _dot(graph: Graph, equation: JaxprEqn, *operands: Value) -> Value:
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left_rank, right_rank = (len(shape_of(atom)) for atom in equation.invars)
    dtype = dtype_of(equation.outvars[0])
    operands = tuple(
        x if dtype_of(atom) == dtype else graph.cast(x, _computing_type(dtype))
        for x, atom in zip(operands, equation.invars, strict=True)
    )
    is_dense_layer = (*left_summed, *right_summed, *left_batch) == (left_rank - 1, 0)
    if is_dense_layer and left_summed and right_rank == 2:
        return graph.add("MatMul", *operands)
    letters = string.ascii_lowercase
    left, right = letters[:left_rank], list(letters[left_rank : left_rank + right_rank])
    for i, j in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        right[j] = left[i]
    free = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    result = [left[axis] for axis in left_batch] + free
    return graph.add("Einsum", *operands, equation=f"{left},{''.join(right)}->{''.join(result)}")


def _convolve(graph: Graph, equation: JaxprEqn, x: Value, kernel: Value) -> Value:
    params = equation.params
    low, high = zip(*params["padding"], strict=True)
    if max(params["batch_group_count"], *params["lhs_dilation"]) > 1 or min(low + high) < 0:
        raise unsupported("a transposed or cropping 'conv_general_dilated'")
    if any(dtype_of(atom).kind != "f" for atom in equation.invars):
        raise unsupported("the JAX primitive 'conv_general_dilated' on integers")
    x_order, kernel_order, result_order = params["dimension_numbers"]
    result = graph.add(
        "Conv",
        graph.transpose(x, x_order),
        graph.transpose(kernel, kernel_order),
        strides=params["window_strides"],
        pads=[int(size) for size in low + high],
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(result_order).tolist())


def _pool(name: str, graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    params, shape = equation.params, shape_of(equation.invars[0])
    window, strides, pads = params["window_dimensions"], params["window_strides"], params["padding"]
    pooled = [i for i in range(len(shape)) if (window[i], strides[i], *pads[i]) != (1, 1, 0, 0)]
    if not pooled:
        return x
    is_dilated = max(*params["base_dilation"], *params["window_dilation"]) > 1
    has_odd_pads = any(not 0 <= size < window[i] for i in pooled for size in pads[i])
    if is_dilated or has_odd_pads or len(pooled) > 3 or dtype_of(equation.outvars[0]).kind != "f":
        raise unsupported(f"the JAX primitive {equation.primitive.name!r} as more than a pool")
    # ONNX pools the last axes of [batch, channels, ...], so every other axis joins the batch.
    order = [axis for axis in range(len(shape)) if axis not in pooled] + pooled
    x = graph.reshape(graph.transpose(x, order), [-1, 1, *(shape[i] for i in pooled)])
    attributes: dict[str, Any] = {
        "kernel_shape": [window[i] for i in pooled],
        "strides": [strides[i] for i in pooled],
        "pads": [int(pads[i][side]) for side in (0, 1) for i in pooled],
    }
    if name == "AveragePool":  # JAX asks for the sum.
        mean = graph.add(name, x, count_include_pad=1, **attributes)
        x = graph.add("Mul", mean, _number(math.prod(window), equation))
    else:
        x = graph.add(name, x, **attributes)
    x = graph.reshape(x, [shape_of(equation.outvars[0])[axis] for axis in order])
    return graph.transpose(x, np.argsort(order).tolist())


def _for_each(rule: Rule, operators: dict[str, str]) -> dict[str, Rule]:
    return {primitive: functools.partial(rule, name) for primitive, name in operators.items()}


_NUMERIC: dict[str, Rule] = {
    **_for_each(_operator, _OPERATORS),
    **_for_each(_reduce, _REDUCTIONS),
    **_for_each(_index_of, {"argmax": "ArgMax", "argmin": "ArgMin"}),
    **_for_each(_pool, {"reduce_window_max": "MaxPool", "reduce_window_sum": "AveragePool"}),
    "clamp": lambda g, e, low, x, high: g.add("Min", g.add("Max", x, low), high),
    "conv_general_dilated": _convolve,
    "cumsum": lambda g, e, x: g.add(
        "CumSum", x, integers(e.params["axis"]), reverse=int(e.params["reverse"])
    ),
    "dot_general": _dot,
    "is_finite": lambda g, e, x: g.add("Less", g.add("Abs", x), np.float32(np.inf)),
    "ne": lambda g, e, x, y: g.add("Not", g.add("Equal", x, y)),
    "pad": _pad,
    "rem": lambda g, e, x, y: g.add("Mod", x, y, fmod=1),
    "rsqrt": lambda g, e, x: g.add("Reciprocal", g.add("Sqrt", x)),
    "select_n": _select,
    "square": lambda g, e, x: g.add("Mul", x, x),
}

_RULES: dict[str, Rule] = {
    **_MOVING,
    **{primitive: _widened(rule) for primitive, rule in _NUMERIC.items()},
    **_for_each(_logical, {"and": "And", "not": "Not", "or": "Or", "xor": "Xor"}),
}
