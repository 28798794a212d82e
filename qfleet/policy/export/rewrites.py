"""The primitives that mean something else in ONNX at the edges, written with simpler ones.

A runtime may wrap where JAX saturates, pass over a NaN, fail on a division by zero, or lose all the
digits of a small result. Within a rewrite, its own primitive stands for the plain ONNX operator.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from qfleet.policy.export.graph import dtype_of

Rewrite = Callable[..., jax.Array]  # (equation, *inputs) gives the equation's result.

_LAST_ERFC = 10.0  # Beyond it, float32 has only 0.


def rewrite_of(equation: JaxprEqn) -> Rewrite | None:
    """The equation's rewrite, if its primitive needs one for this type."""
    if not equation.invars:
        return None
    name, dtype = equation.primitive.name, dtype_of(equation.invars[0])
    if jnp.issubdtype(dtype, jnp.floating):
        return _OF_FLOATS.get(name)
    if dtype == np.uint32 and name in _OF_UINT32:
        return _OF_UINT32[name]
    return _OF_INTEGERS.get(name) if jnp.issubdtype(dtype, jnp.integer) else None


def _plain(equation: JaxprEqn, *inputs: Any) -> jax.Array:
    return equation.primitive.bind(*inputs, **equation.params)


def _in_float32(function: Callable[[jax.Array], jax.Array]) -> Rewrite:
    """Computes in float32, since the steps would overflow float16 or lose its few digits."""
    return lambda equation, x: function(x.astype(jnp.float32)).astype(x.dtype)


def _logistic(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def _expm1(x: jax.Array) -> jax.Array:
    exponential = jnp.exp(x)
    return jnp.where(abs(x) < 0.5, jnp.tanh(x / 2) * (exponential + 1), exponential - 1)


def _log1p(x: jax.Array) -> jax.Array:
    """The log of the sum, corrected by the share of x that the sum has kept (Goldberg, 1991)."""
    total = 1 + x
    corrected = jnp.log(total) * (x / (total - 1))
    return jnp.where((total == 1) | (total == np.inf), x, corrected)


def _erf(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x), x, lax.erf(x))


def _erfc(x: jax.Array) -> jax.Array:
    """For x above 0, erfc is t exp(-x^2) times a smooth function of t = 2 / (2 + x)."""
    t = 2 / (2 + abs(x))
    smooth, *coefficients = _erfc_polynomial()
    for coefficient in coefficients:
        smooth = smooth * t + coefficient
    tail = t * smooth * jnp.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


@functools.cache
def _erfc_polynomial() -> list[Any]:
    ts = np.linspace(2 / (2 + _LAST_ERFC), 1, 200)
    values = [math.erfc(x) * math.exp(x * x) * (2 + x) / 2 for x in 2 / ts - 2]
    return np.polyfit(ts, values, deg=10).tolist()


def _convert(equation: JaxprEqn, x: jax.Array) -> jax.Array:
    """A cast in which a float saturates as an integer, and NaN becomes 0."""
    dtype = equation.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.integer):
        return _plain(equation, x)
    x, limits = x.astype(jnp.float32), np.iinfo(dtype)
    is_too_large = x >= float(limits.max + 1)  # A power of two, so float32 holds it exactly.
    inside = jnp.where(jnp.isnan(x) | is_too_large, 0, jnp.maximum(x, float(limits.min)))
    return jnp.where(is_too_large, np.asarray(limits.max, dtype), _plain(equation, inside))


def _extreme(equation: JaxprEqn, x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(equation.params["axes"]), np.nan, _plain(equation, x))


def _index_of_extreme(equation: JaxprEqn, x: jax.Array) -> jax.Array:
    """The place of the first NaN, if there is one, and otherwise of the extreme."""
    is_nan, [axis] = jnp.isnan(x), equation.params["axes"]
    first_nan = lax.argmax(is_nan, axis, equation.params["index_dtype"])
    return jnp.where(is_nan.any(axis), first_nan, _plain(equation, x))


def _max_pool(equation: JaxprEqn, x: jax.Array) -> jax.Array:
    """A pool that keeps NaN and minus infinity. Runtimes start from the lowest finite number."""
    largest = _plain(equation, x)
    largest = jnp.where(largest <= np.finfo(np.float32).min, -np.inf, largest)
    return jnp.where(_plain(equation, jnp.isnan(x).astype(x.dtype)) > 0, np.nan, largest)


def _integer_power(equation: JaxprEqn, x: jax.Array) -> jax.Array:
    """A power by squaring, as in JAX. A runtime's goes through float64, and does not wrap."""
    exponent = equation.params["y"]
    if exponent == 0:
        return jnp.ones_like(x)
    result = x
    for bit in f"{abs(exponent):b}"[1:]:
        result = result * result
        if bit == "1":
            result = result * x
    return result if exponent > 0 else 1 / result


def _product(equation: JaxprEqn, x: jax.Array) -> jax.Array:
    """A product of integers that wraps around."""
    axes = equation.params["axes"]
    factors = jnp.moveaxis(x, axes, range(len(axes)))
    ones = jnp.ones(factors.shape[len(axes) :], x.dtype)
    places = np.ndindex(factors.shape[: len(axes)])
    return functools.reduce(operator.mul, (factors[place] for place in places), ones)


def _safe_divisor(x: jax.Array, y: jax.Array) -> jax.Array:
    """`y`, or 1 where a processor would trap on dividing by it."""
    traps = y == 0
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        traps |= (x == np.iinfo(x.dtype).min) & (y == -1)
    return jnp.where(traps, 1, y)


def _divide(equation: JaxprEqn, x: jax.Array, y: jax.Array) -> jax.Array:
    all_bits = np.invert(np.zeros((), x.dtype))
    return jnp.where(y == 0, all_bits, _plain(equation, x, _safe_divisor(x, y)))


def _remainder(equation: JaxprEqn, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(y == 0, x, _plain(equation, x, _safe_divisor(x, y)))


_OF_FLOATS: dict[str, Rewrite] = {
    "argmax": _index_of_extreme,
    "argmin": _index_of_extreme,
    "convert_element_type": _convert,
    "erf": _in_float32(_erf),
    "erfc": _in_float32(_erfc),
    "expm1": _in_float32(_expm1),
    "integer_pow": _integer_power,
    "log1p": _in_float32(_log1p),
    "logistic": _in_float32(_logistic),
    "reduce_max": _extreme,
    "reduce_min": _extreme,
    "reduce_window_max": _max_pool,
}
_OF_INTEGERS: dict[str, Rewrite] = {
    "div": _divide,
    "integer_pow": _integer_power,
    "reduce_prod": _product,
    "rem": _remainder,
}
# uint32 is computed as int64, which onnxruntime 1.23 orders wrongly in these operators from 2**31.
_OF_UINT32: dict[str, Rewrite] = {
    "clamp": lambda equation, low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "max": lambda equation, x, y: jnp.where(x > y, x, y),
    "min": lambda equation, x, y: jnp.where(x < y, x, y),
    "sign": lambda equation, x: (x != 0).astype(x.dtype),
}
