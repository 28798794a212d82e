"""A policy as an ONNX model: its inputs, outputs and metadata."""

import dataclasses
import functools
import json
import math
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import onnx

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK
from qfleet.envs.spec import LAST_ACTION, LAST_REWARD, STATE, Spec
from qfleet.messages import Params
from qfleet.policy.export.checking import check_model
from qfleet.policy.export.columns import ML_OPSET, column_inputs, joined_columns
from qfleet.policy.export.graph import Graph, Value, integers, tensor_info, unsupported
from qfleet.policy.export.translate import translate
from qfleet.runs.policy_file import SavedPolicy
from qfleet.version import FORMAT_VERSION

# The newest that onnx 1.12 knows. It is the last release that installs beside Launchpad.
_OPSET, _IR_VERSION = 17, 8


def policy_model(saved: SavedPolicy, torso: str | None, agent: str | None) -> onnx.ModelProto:
    algorithm = saved.algorithm(torso, agent)
    params, spec, depth = saved.params(algorithm), algorithm.spec, algorithm.frame_stack
    arrays = dataclasses.replace(spec, fields=spec.leaves, marks_absence=False).arrays()
    has_frames = {name: depth > 1 and name != MASK for name in arrays}

    remembers = algorithm.state_shape is not None
    # The state is the agent's own, then the last action plus 1, and last the reward since.
    sizes = [math.prod(algorithm.state_shape or ()), math.prod(spec.choices[:-1]), 1]

    def choice_of_one(params: Params, row: dict[str, Any]) -> tuple[Any, ...]:
        flat = {n: row[n][None] if has else row[n][None, None] for n, has in has_frames.items()}
        for field in (field for field in spec.fields if field.members):
            parts = (
                flat.pop(x.name).reshape(1, depth, *spec.choices[: bool(spec.agents)], -1)
                for x in field.members
            )
            flat[field.name] = jnp.concatenate([x.astype(field.dtype) for x in parts], axis=-1)
        if remembers:
            own, action, reward = jnp.split(row[STATE], np.cumsum(sizes[:-1]))
            flat[STATE] = own.reshape(1, *algorithm.state_shape or ())
            flat[LAST_ACTION] = (action - 1).astype("int32").reshape(1, 1, *spec.choices[:-1])
            flat[LAST_REWARD] = reward[None]
        values, scores, state, _ = algorithm.choose(params, None, flat)
        kept = (state.ravel(), 0 * row[STATE][-1:]) if remembers else ()
        return (
            values[0] / saved.settings["reward_scale"],
            (values if scores is None else scores)[0],
            *kept,
        )

    (batch,) = jax.export.symbolic_shape("batch")
    inputs = {
        name: jax.ShapeDtypeStruct((batch, *[depth] * has_frames[name], *shape), dtype)
        for name, (dtype, shape) in arrays.items()
    }
    if remembers:
        inputs[STATE] = jax.ShapeDtypeStruct((batch, sum(sizes)), "float32")
    # Under vmap the network sees plain sizes. `len(x)` would fail on a symbolic one.
    choose = jax.vmap(choice_of_one, (None, 0))
    try:
        traced = jax.make_jaxpr(choose)(params, inputs)
    except NotImplementedError as error:
        raise unsupported(f"an operation that JAX cannot batch ({error})") from None
    except TypeError as error:
        if type(batch).__name__ not in str(error):
            raise
        raise unsupported("an operation that needs a fixed batch size, as jax.debug does") from None

    graph, given, declared = _with_inputs(batch, spec, inputs)
    q_values, scores, *kept = translate(graph, traced, jax.tree.leaves((params, given)))
    graph.add("Identity", q_values, output="q_values")
    action_shape = (batch, *[len(spec.agents)] * bool(spec.agents), *spec.actions.shape)
    best = graph.add("ArgMax", scores, axis=-1, keepdims=0)
    graph.add(
        "Identity",
        graph.reshape(_decoded(graph, best, spec.actions), action_shape),
        output="action",
    )
    outputs = [
        tensor_info("q_values", traced.out_avals[0].dtype, (batch, *spec.choices)),
        tensor_info("action", spec.actions.dtype, action_shape),
    ]
    if remembers:
        taken = graph.add("Cast", graph.reshape(best, (batch, sizes[1])), to=onnx.TensorProto.FLOAT)
        taken = graph.add("Add", taken, np.ones(1, np.float32))
        graph.add("Concat", kept[0], taken, kept[1], axis=1, output="next_state")
        outputs.append(tensor_info("next_state", inputs[STATE].dtype, inputs[STATE].shape))

    has_text = any(column.labels for column in spec.columns)
    proto = onnx.helper.make_graph(
        graph.nodes,
        "policy",
        [tensor_info(name, *kind) for name, kind in declared.items()],
        outputs,
        graph.constants,
    )
    model = onnx.helper.make_model(
        proto,
        opset_imports=[onnx.helper.make_opsetid("", _OPSET), *[ML_OPSET] * has_text],
        ir_version=_IR_VERSION,
        producer_name="qfleet",
    )
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "frame_stack": str(depth),
        "spec": json.dumps(dataclasses.asdict(spec)),
    }
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)
    check_model(model, functools.partial(jax.jit(choose), params), inputs, spec)
    return model


def _with_inputs(
    batch: Any, spec: Spec, arrays: dict[str, Any]
) -> tuple[Graph, dict[str, Value], dict[str, Any]]:
    """A graph, its value for each of the arrays, and the type and shape of each of its inputs."""
    declared = {name: (x.dtype, x.shape) for name, x in arrays.items()}
    if (first := spec.leaves[0]).columns:
        shape = declared.pop(first.name)[1][:-1]
        declared = {name: (kind, shape) for name, kind in column_inputs(first).items()} | declared
    graph = Graph(batch, batched_input=next(iter(declared)))
    given = {name: name for name in arrays}
    for field in spec.leaves:
        if field.columns:
            given[field.name] = joined_columns(graph, field)
        elif field.offset:
            centred = graph.add("Sub", field.name, np.reshape(field.offset, field.shape))
            given[field.name] = graph.cast(centred, np.float32)
            declared[field.name] = np.dtype("float64"), arrays[field.name].shape
    return graph, given, declared


def _decoded(graph: Graph, indices: Value, actions: Actions) -> Value:
    if not actions.branched:
        return graph.add("Gather", actions.table, indices)
    row_starts = integers(range(0, actions.table.size, actions.table.shape[1]))
    return graph.add("Gather", actions.table.ravel(), graph.add("Add", indices, row_starts))
