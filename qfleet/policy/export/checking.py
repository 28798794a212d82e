"""Runs an exported model beside the policy that it was made from."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx

from qfleet.actors.carry import STATE, Arrays
from qfleet.envs.arrays import MASK
from qfleet.envs.rows import LABEL_BITS
from qfleet.envs.spec import DECIDER, Field, Spec
from qfleet.errors import InputError, notify
from qfleet.policy.export.columns import column_inputs

_ROWS, _LIST_LENGTH = 16, 5
_SCALES = (0.1, 1.0, 10.0)  # A spec does not say how large its numbers are.
_SHARE_OF_EMPTY_CELLS = 0.2
_TOLERANCE = 1e-3  # As a share of a row's largest value.
_TOLERANCE_OF_FLOAT16 = 2e-2


def check_model(
    model: onnx.ModelProto, choose: Callable[[Arrays], tuple[Any, ...]], inputs: Arrays, spec: Spec
) -> None:
    """Refuses a model that differs from the policy on random observations.

    `choose` takes arrays like `inputs`, and gives the policy's values, scores and any state.
    """
    try:
        import onnxruntime
    except ImportError:
        notify("With onnxruntime installed, export would also check the file against the policy.")
        return
    random, tolerance = np.random.default_rng(0), _tolerance(model)
    state = {}
    if STATE in inputs:
        state[STATE] = np.zeros((_ROWS, *inputs[STATE].shape[1:]), np.float32)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # What it would log is in the error.
    serialized, providers = model.SerializeToString(), ["CPUExecutionProvider"]
    session = _by_runtime(onnxruntime.InferenceSession, serialized, options, providers)
    for scale in _SCALES:
        arrays = _random_observations(spec, inputs, scale, random) | state
        values, scores, *kept = jax.device_get(choose(arrays))
        q_values, action, *states = _by_runtime(session.run, None, _as_given(arrays, spec))
        _require_close("q_values", q_values, values, tolerance)
        _require_same_actions(action, scores, spec, tolerance)
        if states:
            _require_close("next_state", states[0][:, : kept[0].shape[1]], kept[0], tolerance)
            state = {STATE: states[0]}


def _random_observations(
    spec: Spec, inputs: Arrays, scale: float, random: np.random.Generator
) -> Arrays:
    arrays = {}
    for field in spec.lists.values():
        for part in field.row:
            values = _random_values(part, (_ROWS, _LIST_LENGTH, *part.shape), scale, random)
            arrays[field.name_in_row(part)] = values.astype(part.dtype)
    for field in spec.leaves:
        if field.row:
            continue
        shape = (_ROWS, *inputs[field.name].shape[1:])
        values = _random_values(field, shape, scale, random)
        if field.offset:  # Only the digits that can be given to the model.
            offset = np.reshape(field.offset, field.shape)
            values = (values + offset) - offset
        arrays[field.name] = values.astype(field.dtype)
    if spec.deciders:
        arrays[DECIDER] = random.integers(len(spec.deciders), size=_ROWS, dtype=np.int32)
    if MASK in inputs and spec.candidates:
        arrays[MASK] = random.random((_ROWS, _LIST_LENGTH)) < 0.7
    elif MASK in inputs:
        arrays[MASK] = (random.random((_ROWS, *spec.choices)) < 0.7) & spec.actions.exists
    return arrays


def _random_values(
    field: Field, shape: tuple[int, ...], scale: float, random: np.random.Generator
) -> np.ndarray:
    if field.columns:
        cells = np.empty(shape)
        for index, column in enumerate(field.columns):
            if column.levels:
                cells[..., index] = random.choice(column.levels, shape[:-1])
            else:
                cells[..., index] = random.normal(column.mean, scale * column.deviation, shape[:-1])
        return np.where(random.random(shape) < _SHARE_OF_EMPTY_CELLS, np.nan, cells)
    if field.categories:
        starts, sizes = (np.reshape(x, field.shape) for x in (field.starts, field.categories))
        return random.integers(starts, starts + sizes, shape)
    if field.role:
        return random.integers(_LIST_LENGTH if field.role == "link" else 2**LABEL_BITS, size=shape)
    if field.dtype == "bool":
        return random.integers(2, size=shape)
    if field.dtype == "uint8":
        return random.integers(256, size=shape)
    numbers = random.normal(0, scale, shape)
    return abs(numbers) if np.dtype(field.dtype).kind == "u" else numbers


def _as_given(arrays: Arrays, spec: Spec) -> Arrays:
    """The arrays as the model takes them: a table by columns, and numbers with their offsets."""
    given = dict(arrays)
    for field in spec.leaves:
        if field.offset:
            given[field.name] = arrays[field.name] + np.reshape(field.offset, field.shape)
        if field.columns:
            columns = np.moveaxis(given.pop(field.name), -1, 0)
            named = zip(field.columns, columns, column_inputs(field).items(), strict=True)
            for column, cells, (name, dtype) in named:
                if column.labels:
                    codes = np.where(np.isnan(cells), -1, cells).astype(int)
                    given[name] = np.array([*column.labels, ""], object)[codes]
                else:
                    given[name] = cells.astype(dtype)
    return given


def _require_close(name: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    if found.shape != expected.shape:
        raise _mismatch(f"its {name} has the shape {found.shape}, not {expected.shape}")
    margins = _margins(expected, tolerance)
    is_close = (expected - margins <= found) & (found <= expected + margins)
    is_wrong = ~(is_close | (np.isnan(found) & np.isnan(expected)))
    if is_wrong.any():
        raise _mismatch(f"its {name} has {found[is_wrong][0]:g} for {expected[is_wrong][0]:g}")


def _require_same_actions(
    found: np.ndarray, scores: np.ndarray, spec: Spec, tolerance: float
) -> None:
    """Compares the actions, except where two are all but equal and rounding may choose either."""
    near_best = scores >= scores.max(-1, keepdims=True) - 2 * _margins(scores, tolerance)
    is_clear = (near_best.sum(-1) == 1).reshape(_ROWS, -1).all(-1)
    expected = spec.actions.decode(scores.argmax(-1)).reshape(found.shape)
    if (found != expected)[is_clear].any():
        raise _mismatch("it takes another action")


def _margins(expected: np.ndarray, tolerance: float) -> np.ndarray:
    """The error allowed in each row. One that is near 0 by chance is as uncertain as the others."""
    sizes = np.where(np.isfinite(expected), abs(expected), 0)
    largest = sizes.max(tuple(range(1, sizes.ndim)), keepdims=True, initial=0)
    return tolerance * np.maximum(largest, largest.mean())


def _tolerance(model: onnx.ModelProto) -> float:
    """The relative error allowed. A runtime may compute with more digits than float16 has."""
    casts = {node.attribute[0].i for node in model.graph.node if node.op_type == "Cast"}
    return _TOLERANCE_OF_FLOAT16 if onnx.TensorProto.FLOAT16 in casts else _TOLERANCE


def _by_runtime(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except Exception as error:  # Its errors have no class in common.
        raise _mismatch(f"onnxruntime cannot run it ({str(error).splitlines()[0]})") from None


def _mismatch(how: str) -> InputError:
    return InputError(
        f"The ONNX model is not the policy: {how}. Nothing was written. Simplify your torso, "
        "or run the policy with qfleet.load."
    )
