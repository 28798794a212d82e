"""Runs the jaxpr of a small forward pass in NumPy.

A call into JAX has a fixed cost: tens of microseconds, and hundreds when a slow environment has
left the caches cold. That is many times the arithmetic of a small MLP.
"""

import functools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

Kernel = Callable[..., Any]

# Beyond these, XLA's fused loops make up for that cost.
_MOST_OPERATIONS = 32
_MOST_ELEMENTS = 2**12
# For a larger product OpenBLAS wakes its threads, which then spin while the environment steps.
_MOST_MULTIPLICATIONS = 2**18
_MOST_WITH_A_VECTOR = 96**2 - 1 if np.__version__.startswith("1.") else _MOST_MULTIPLICATIONS

_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_ELEMENTWISE: dict[str, Kernel] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "tanh": np.tanh,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "stop_gradient": np.asarray,
}


class _Operation(NamedTuple):
    """Its inputs and its output are places in one list of values."""

    kernel: Kernel | None  # None if it must be left to JAX.
    inputs: list[int]
    output: int


class NumpyForward:
    """The jaxpr's first arguments change with every call, and the others are parameters."""

    def __init__(self, closed: Any, changing: int) -> None:
        arguments = len(closed.jaxpr.invars)
        self._changing, self._parameters = slice(changing), slice(changing, arguments)
        self._values: list[Any] = [None] * arguments
        operations: list[_Operation] = []
        self._outputs = self._inline(closed, list(range(arguments)), operations)
        self._on_load: list[_Operation] = []
        self._on_call: list[_Operation] = []
        varying = set(range(changing))
        for operation in _needed(operations, self._outputs):
            if varying.isdisjoint(operation.inputs):
                self._on_load.append(operation)
            else:
                self._on_call.append(operation)
                varying.add(operation.output)
        self.is_usable = (
            not closed.effects
            and len(self._on_call) <= _MOST_OPERATIONS
            and all(operation.kernel for operation in self._on_load + self._on_call)
        )

    def load(self, parameters: Sequence[Any]) -> None:
        self._values[self._parameters] = map(np.asarray, parameters)
        with np.errstate(all="ignore"):
            self._run(self._on_load)

    def __call__(self, *changing: np.ndarray) -> list[np.ndarray]:
        self._values[self._changing] = changing
        self._run(self._on_call)
        return [self._values[place] for place in self._outputs]

    def _run(self, operations: Sequence[Any]) -> None:
        values, read = self._values, self._values.__getitem__
        for kernel, inputs, output in operations:
            values[output] = kernel(*map(read, inputs))

    def _inline(self, closed: Any, arguments: list[int], operations: list[_Operation]) -> list[int]:
        """Adds a jaxpr's equations to `operations`, and gives the places of its results."""
        places = dict(zip(closed.jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(closed.jaxpr.constvars, closed.consts, strict=True):
            places[variable] = self._constant(constant, variable.aval, operations)

        def place(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return self._constant(atom.val, atom.aval, operations) if is_literal else places[atom]

        for equation in closed.jaxpr.eqns:
            inputs = list(map(place, equation.invars))
            if parameter := _CALLS.get(equation.primitive.name):
                outputs = self._inline(equation.params[parameter], inputs, operations)
            else:
                outputs = [self._new_place() for _ in equation.outvars]
                operations += [_Operation(_kernel(equation), inputs, each) for each in outputs]
            places.update(zip(equation.outvars, outputs, strict=True))
        return list(map(place, closed.jaxpr.outvars))

    def _constant(self, value: Any, aval: Any, operations: list[_Operation]) -> int:
        kernel = functools.partial(np.asarray, value, aval.dtype) if _is_plain(aval) else None
        operations.append(_Operation(kernel, [], self._new_place()))
        return operations[-1].output

    def _new_place(self) -> int:
        self._values.append(None)
        return len(self._values) - 1


def _needed(operations: list[_Operation], outputs: list[int]) -> list[_Operation]:
    """A network without noise still splits its random key, to no effect."""
    places = set(outputs)
    for operation in reversed(operations):
        if operation.output in places:
            places.update(operation.inputs)
    return [operation for operation in operations if operation.output in places]


def _is_plain(aval: Any) -> bool:
    """Neither a random key nor a type, such as bfloat16, that NumPy only borrows."""
    return isinstance(getattr(aval, "dtype", None), np.dtype) and aval.dtype.kind in "biuf"


def _kernel(equation: JaxprEqn) -> Kernel | None:
    """Only for results in float32: on other types, NumPy's rules are not always XLA's."""
    name, params = equation.primitive.name, equation.params
    inputs: list[Any] = [atom.aval for atom in equation.invars]
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    if len(outputs) != 1 or not all(map(_is_plain, inputs + outputs)):
        return None
    shape = outputs[0].shape
    if outputs[0].dtype != np.float32 or math.prod(shape) > _MOST_ELEMENTS:
        return None
    if name == "convert_element_type":
        return methodcaller("astype", np.float32)
    if any(each.dtype != np.float32 for each in inputs):
        return None
    match name:
        case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
            return methodcaller("reshape", shape)
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], inputs[0].shape, strict=True))
            padded = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
            if padded == shape:
                return methodcaller("reshape", shape)
            return lambda x: np.broadcast_to(x.reshape(padded), shape)
        case "slice":
            steps = params["strides"] or [1] * len(shape)
            starts, limits = params["start_indices"], params["limit_indices"]
            return itemgetter(tuple(map(slice, starts, limits, steps)))
        case "concatenate":
            return lambda *parts: np.concatenate(parts, params["dimension"])
        case "reduce_sum":
            return functools.partial(np.add.reduce, axis=tuple(params["axes"]))
        case "dot_general" if _is_small_matrix_product(equation):
            return np.ndarray.dot
    return _ELEMENTWISE.get(name)


def _is_small_matrix_product(equation: Any) -> bool:
    left, right = (atom.aval.shape for atom in equation.invars)
    if not len(left) == len(right) == 2:
        return False
    is_plain = equation.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
    most = _MOST_WITH_A_VECTOR if 1 in (left[0], right[1]) else _MOST_MULTIPLICATIONS
    return is_plain and left[0] * math.prod(right) <= most
