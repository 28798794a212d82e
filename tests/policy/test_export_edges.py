"""Each primitive means in ONNX what it means in JAX, for extreme numbers too."""

import functools
import itertools
import operator

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import in_full_only

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from qfleet.policy.export.graph import Graph, tensor_info  # noqa: E402
from qfleet.policy.export.translate import translate  # noqa: E402

SIZES = [1e-30, 1e-9, 1e-4, 0.3, 0.5, 1, 2, 2.5, 4, 9, 17, 30, 80, 128, 300, 7e4, 2**31, 2**32]
SIZES += [3e38, np.inf]
FLOATS = np.float32([0, np.nan, *SIZES, *(-size for size in SIZES)])
INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]


def edges_of(dtype):
    if dtype in INTEGER_TYPES:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, -7, -1, 0, 1, 2, 7, high // 2 + 1, high - 1, high]).astype(
            dtype
        )
    with np.errstate(over="ignore"):
        return FLOATS.astype(dtype)


def pairs_of(dtype):
    return np.array(list(itertools.product(edges_of(dtype), repeat=2)))


def assert_same_in_onnx(functions, x):
    """Each function takes a row of `x`. They make one model, which is quicker than many."""
    (batch,) = jax.export.symbolic_shape("batch")
    shape = (batch, *x.shape[1:])
    of_batch = jax.vmap(lambda row: [function(row) for function in functions.values()])
    traced = jax.make_jaxpr(of_batch)(jax.ShapeDtypeStruct(shape, x.dtype))
    graph, outputs = Graph(batch, "x"), []
    for name, value, kind in zip(
        functions, translate(graph, traced, ["x"]), traced.out_avals, strict=True
    ):
        outputs.append(
            tensor_info(graph.add("Identity", value, output=name), kind.dtype, kind.shape)
        )
    inputs = [tensor_info("x", x.dtype, shape)]
    proto = onnx.helper.make_graph(graph.nodes, "edges", inputs, outputs, graph.constants)
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(proto, opset_imports=opsets, ir_version=8)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    for name, found, expected in zip(functions, results, jax.jit(of_batch)(x), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        if found.dtype.kind == "f":  # XLA takes a subnormal number for 0.
            limits = np.finfo(found.dtype)
            rtol = max(2e-5, 4 * limits.eps)
            np.testing.assert_allclose(found, expected, rtol, 2 * limits.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(found, expected, err_msg=name)


def named(library, names):
    return {name: getattr(library, name) for name in names.split()}


def of_a_pair(function):
    return lambda x: function(x[0], x[1])


CASTS = {
    f"to {dtype}": operator.methodcaller("astype", dtype)
    for dtype in [*INTEGER_TYPES, "bool", "float16", "float32"]
}
OF_ONE_NUMBER = {
    **CASTS,
    **named(jnp, "abs negative sign square"),
    **{f"power {n}": functools.partial(lax.integer_pow, y=n) for n in (0, 1, 2, 5)},
}
OF_ONE_FLOAT = {
    **named(lax, "atan ceil cos erf erfc exp expm1 floor is_finite log log1p logistic rsqrt"),
    **named(lax, "sin sqrt tan tanh"),
    **named(jax.nn, "elu relu silu softplus"),
    "power -3": lambda x: x**-3,
}
BINARY = named(lax, "add sub mul div rem max min eq ne lt le gt ge")
REDUCTIONS = named(jnp, "sum prod amax amin any all argmax argmin cumsum")
OF_TWO_NUMBERS = {
    **{name: of_a_pair(function) for name, function in BINARY.items()},
    **REDUCTIONS,
    "bounds of a clamp": lambda x: lax.clamp(x[0], jnp.ones_like(x[0]), x[1]),
    "clamp": lambda x: lax.clamp(jnp.zeros_like(x[0]), x[0], x[1]),
    "where": lambda x: jnp.where(x[0] > 0, x[0], x[1]),
    "dot": lambda x: x @ x,
    "dense layer": lambda x: x @ np.eye(2, dtype=x.dtype),
    "pad and crop": lambda x: lax.pad(x, x.dtype.type(3), [(2, -1, 0)]),
    # Runtimes have other code for arrays that fill a vector register.
    "long max": lambda x: jnp.tile(x, 20).max(),
    "long argmax": lambda x: jnp.tile(x, 20).argmax(),
    "empty": lambda x: jnp.concatenate([x[:0].reshape(2, 0).sum(1), x[:0], x]),
}
OF_TWO_FLOATS = {
    "pow": of_a_pair(lax.pow),
    "pow by a whole number": lambda x: lax.pow(x[0], jnp.clip(x[1], -4, 4).astype("int32")),
    "pow by a half": lambda x: x**0.5,
    "max pool": lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (1,), "SAME"),
    "sum pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (1,), "SAME"),
    "softmax": jax.nn.softmax,
}
TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
ONE_CELL = lax.GatherDimensionNumbers((), (0, 1), (0, 1))
OF_TWO_INTEGERS = {
    "floor of a quotient": of_a_pair(jnp.floor_divide),
    "modulo": of_a_pair(jnp.mod),
    "clipped index": lambda x: jnp.asarray(TABLE)[x[0], x[1]],
    "filled index": lambda x: lax.gather(TABLE, x, ONE_CELL, (1, 1), mode="fill"),
    "window": lambda x: lax.dynamic_slice(TABLE, [x[0], x[1]], (2, 2)),
    "case": lambda x: lax.select_n(x[0], 1.0, 2.0, 3.0),
}


@pytest.mark.parametrize("dtype", ["float32", in_full_only("float16")])
def test_functions_of_a_float(dtype):
    assert_same_in_onnx(OF_ONE_NUMBER | OF_ONE_FLOAT, edges_of(dtype))


def test_rewritten_functions_keep_their_digits_between_the_edges():
    x = np.concatenate([np.linspace(-9, 9, 1001), np.geomspace(1e-12, 1, 200)], dtype=np.float32)
    assert_same_in_onnx(named(lax, "erf erfc expm1 log1p logistic"), np.concatenate([x, -x]))


def test_the_log_of_a_tiny_sigmoid_is_finite():
    x = np.float32([-30, -80])
    assert_same_in_onnx({"log": lambda x: jnp.log(jax.nn.sigmoid(x))}, x)


def test_functions_of_two_floats():
    assert_same_in_onnx(OF_TWO_NUMBERS | OF_TWO_FLOATS, pairs_of("float32"))


@pytest.mark.parametrize("dtype", [x if x == "int32" else in_full_only(x) for x in INTEGER_TYPES])
def test_functions_of_integers(dtype):
    assert_same_in_onnx(OF_ONE_NUMBER, edges_of(dtype))
    assert_same_in_onnx(OF_TWO_NUMBERS | OF_TWO_INTEGERS, pairs_of(dtype))
