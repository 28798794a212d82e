"""The inputs of an ONNX file whose policy was learned from a table: one for each column.

The graph joins them into the field that training made of the same cells. It parses no text.
"""

import numpy as np
import onnx

from qfleet.envs.spec import Field, field_name
from qfleet.policy.export.graph import Graph, integers

_ML = "ai.onnx.ml"
ML_OPSET = onnx.helper.make_opsetid(_ML, 2)


def column_inputs(field: Field) -> dict[str, np.dtype]:
    """The name and the type of each input. NaN or unknown text stands for an empty cell."""
    inputs: dict[str, np.dtype] = {}
    offsets = field.offset or [0] * field.size
    for column, offset in zip(field.columns, offsets, strict=True):
        if column.labels:
            kind = "str"
        elif offset:  # It lies far from zero, so float32 would lose its changes.
            kind = "float64"
        else:
            kind = "float32"
        inputs[field_name((column.name,))] = np.dtype(kind)
    return inputs


def joined_columns(graph: Graph, field: Field) -> str:
    """Adds the nodes that make the field of those inputs, and gives the name of their output."""
    parts = []
    for index, (name, kind) in enumerate(column_inputs(field).items()):
        if labels := field.columns[index].labels:
            codes = {
                "keys_strings": labels,
                "values_floats": np.arange(len(labels), dtype=float).tolist(),
            }
            name = graph.add("LabelEncoder", name, domain=_ML, default_float=np.nan, **codes)
        elif kind == "float64":
            name = graph.cast(graph.add("Sub", name, np.array(field.offset[index])), np.float32)
        parts.append(graph.add("Unsqueeze", name, integers([-1])))
    return graph.add("Concat", *parts, axis=-1)
