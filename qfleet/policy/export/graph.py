"""An ONNX graph under construction, whose sizes may follow the batch's and the lists' lengths."""

from collections.abc import Sequence
from typing import Any

import jax.export
import numpy as np
import onnx.helper
import onnx.numpy_helper

from qfleet.errors import InputError

Value = Any  # The name of a tensor in the graph, or else a constant array.
Shape = Sequence[Any]  # Each size is an int, or one of JAX's expressions in those lengths.


def unsupported(what: str) -> InputError:
    return InputError(
        f"The network uses {what}, which qfleet cannot write as ONNX. Build the torso without "
        "it, or run the policy with qfleet.load."
    )


def is_constant(value: Value) -> bool:
    return not isinstance(value, str)


def is_fixed(size: Any) -> bool:
    return not jax.export.is_symbolic_dim(size)


def shape_of(atom: Any) -> tuple[Any, ...]:
    """The shape of a jaxpr's variable or literal."""
    return atom.aval.shape


def dtype_of(atom: Any) -> np.dtype[Any]:
    return atom.aval.dtype


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def tensor_info(name: str, dtype: Any, shape: Shape) -> onnx.ValueInfoProto:
    sizes = [size if is_fixed(size) else str(size) for size in shape]
    return onnx.helper.make_tensor_value_info(name, _element_type(dtype), sizes)


class Graph:
    """The nodes and constants of a model. `batch` is JAX's symbol for `batched_input`'s length."""

    def __init__(self, batch: Any, batched_input: str) -> None:
        self.symbols = {batch: (batched_input, 0)}  # The input and the axis that each measures.
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: Value, output: str = "", **attributes: Any) -> str:
        """Adds a node, and gives the name of its result."""
        names = [self._name(value) for value in inputs]
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def cast(self, x: Value, dtype: Any) -> Value:
        to = _element_type(dtype)
        return np.asarray(x).astype(dtype) if is_constant(x) else self.add("Cast", x, to=to)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        if is_constant(x):
            return np.transpose(x, order)
        return self.add("Transpose", x, perm=[int(axis) for axis in order])

    def reshape(self, x: Value, shape: Shape) -> Value:
        may_be_empty = len(self.symbols) > 1 and not all(map(is_fixed, shape))
        if may_be_empty or any(is_fixed(x) and x == 0 for x in shape):  # Or 0 means "as before".
            return self.add("Reshape", x, self.sizes(shape), allowzero=1)
        if sum(not is_fixed(size) for size in shape) == 1:
            # A constant shape keeps the graph simple for other runtimes to compile.
            shape = [size if is_fixed(size) else -1 for size in shape]
        return self.add("Reshape", x, self.sizes(shape))

    def slice(self, x: Value, starts: Shape, ends: Shape, steps: Sequence[int] = ()) -> Value:
        axes, steps = integers(range(len(starts))), steps or [1] * len(starts)
        return self.add("Slice", x, self.sizes(starts), self.sizes(ends), axes, integers(steps))

    def sizes(self, shape: Shape) -> Value:
        """The sizes as a vector, worked out from the inputs' shapes when the model runs."""
        total, rest = [], list(shape)
        for symbol, (name, axis) in self.symbols.items():
            slopes = [0] * len(rest)
            for index, size in enumerate(rest):
                if not is_fixed(size) and str(symbol) in str(size):
                    slopes[index] = 1 if is_fixed(size - symbol) else size // symbol
                    rest[index] = size - slopes[index] * symbol
            if any(slopes):
                length = self.add("Shape", name, start=axis, end=axis + 1)
                total.append(self.add("Mul", length, integers(slopes)))
        vector: Any = integers(rest)
        for part in total:
            vector = self.add("Add", vector, part)
        return vector

    def _name(self, value: Value) -> str:
        if not is_constant(value):
            return value
        _element_type(value.dtype)
        name = f"constant_{len(self.constants)}"
        array = np.asarray(value, object if value.dtype.kind == "U" else None)
        self.constants.append(onnx.numpy_helper.from_array(array, name))
        return name


def _element_type(dtype: Any) -> int:
    if np.dtype(dtype).kind == "U":
        return onnx.TensorProto.STRING
    if np.dtype(dtype).kind not in "biuf" or np.dtype(dtype).isbuiltin != 1:
        raise unsupported(f"the type {np.dtype(dtype)}")
    return onnx.numpy_helper.from_array(np.zeros((), dtype)).data_type
