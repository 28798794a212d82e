"""ONNX for the JAX primitives that compute. `rewrites` comes first, for those that need it."""

import functools
import math
import string
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from qfleet.policy.export.graph import Graph, Value, integers, unsupported
from qfleet.policy.export.layout import Rule, dtype_of, shape_of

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
    """Runtimes have few kernels for booleans and narrow numbers."""
    return np.dtype(np.float32) if dtype.kind == "f" else np.promote_types(dtype, np.int32)


def _widened(rule: Rule) -> Rule:
    """Casting the result back makes a narrow integer wrap around, as it does in JAX."""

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
    messages = string.ascii_lowercase
    left, right = messages[:left_rank], list(messages[left_rank : left_rank + right_rank])
    for i, j in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        right[j] = left[i]
    free = [message for message in (*left, *right) if (message in left) != (message in right)]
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

RULES: dict[str, Rule] = {
    **{primitive: _widened(rule) for primitive, rule in _NUMERIC.items()},
    **_for_each(_logical, {"and": "And", "not": "Not", "or": "Or", "xor": "Xor"}),
}
