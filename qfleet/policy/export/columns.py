"""An input for each column of a table."""

import numpy as np
import onnx

from qfleet.envs.fields import Field, field_name
from qfleet.policy.export.graph import Graph, integers

_ML = "ai.onnx.ml"
ML_OPSET = onnx.helper.make_opsetid(_ML, 2)


def column_inputs(field: Field) -> dict[str, np.dtype]:
    """Text is text, and NaN or unknown text stands for an empty cell."""
    offsets = field.offset or [0] * field.size
    return {
        field_name((x.name,)): np.dtype("str" if x.labels else "float64" if far else "float32")
        for x, far in zip(field.columns, offsets, strict=True)
    }


def joined_columns(graph: Graph, field: Field) -> str:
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
