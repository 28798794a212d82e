"""A policy as an ONNX model: its inputs, outputs and metadata."""

import dataclasses
import functools
import json
import math
from typing import Any, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import onnx

from qfleet.actors.carry import STATE, Arrays, Inputs, Lookback
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.offline import without_empty_trees
from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK
from qfleet.envs.spec import Spec
from qfleet.messages import Params
from qfleet.policy.export.checking import check_model
from qfleet.policy.export.columns import ML_OPSET, column_inputs, joined_columns
from qfleet.policy.export.graph import Graph, Value, integers, is_fixed, tensor_info, unsupported
from qfleet.policy.export.lists import axis_name, with_parts_of_rows, with_whole_rows
from qfleet.policy.export.translate import translate
from qfleet.runs.policy_file import SavedPolicy
from qfleet.version import FORMAT_VERSION

# The newest that onnx 1.12 knows. It is the last release that installs beside Launchpad.
_OPSET = 17
_IR_VERSION = 8


def policy_model(saved: SavedPolicy, torso: Any, agent: Any) -> onnx.ModelProto:
    """The policy's model. Refuses one that cannot be written, or that differs from the policy."""
    algorithm = saved.algorithm(torso, agent)
    params, spec = without_empty_trees(saved.params(algorithm)), algorithm.spec
    policy = _RowPolicy(algorithm, saved.settings["reward_scale"])
    axes = [field.shape[0] for field in spec.lists.values()]
    batch, *symbols = jax.export.symbolic_shape(",".join(["batch", *map(axis_name, axes)]))
    lengths = dict(zip(axes, symbols, strict=True))
    inputs = {
        name: jax.ShapeDtypeStruct((batch, *(lengths.get(size, size) for size in shape)), dtype)
        for name, (dtype, shape) in policy.arrays().items()
    }
    # Under vmap the network sees plain sizes. `len(x)` would fail on a symbolic one.
    choose = jax.vmap(policy.choose, (None, 0))
    try:
        traced = jax.make_jaxpr(choose)(params, inputs)
    except NotImplementedError as error:
        raise unsupported(f"an operation that JAX cannot batch ({error})") from None
    except TypeError as error:
        if type(batch).__name__ not in str(error):
            raise
        raise unsupported("an operation that needs a fixed batch size, as jax.debug does") from None

    graph, given, declared = _with_inputs(batch, spec, inputs)
    q_values, scores, *state = translate(graph, traced, jax.tree.leaves((params, given)))
    graph.add("Identity", q_values, output="q_values")
    team_axis = (len(spec.agents),) if spec.agents else ()
    action_shape = (batch, *team_axis, *spec.actions.shape)
    best = graph.add("ArgMax", scores, axis=-1, keepdims=0)
    action = graph.reshape(_decoded(graph, best, spec.actions), action_shape)
    graph.add("Identity", action, output="action")
    outputs = [
        tensor_info("q_values", traced.out_avals[0].dtype, traced.out_avals[0].shape),
        tensor_info("action", spec.actions.dtype, action_shape),
    ]
    if state:
        carried, no_reward = state
        taken = graph.cast(graph.reshape(best, (batch, math.prod(spec.choices[:-1]))), np.float32)
        taken = graph.add("Add", taken, np.ones(1, np.float32))
        graph.add("Concat", carried, taken, no_reward, axis=1, output="next_state")
        outputs.append(tensor_info("next_state", inputs[STATE].dtype, inputs[STATE].shape))

    infos = [tensor_info(name, dtype, shape) for name, (dtype, shape) in declared.items()]
    proto = onnx.helper.make_graph(graph.nodes, "policy", infos, outputs, graph.constants)
    model = _as_model(proto, algorithm)
    check_model(model, functools.partial(jax.jit(choose), params), inputs, spec)
    return model


class _Unpacked(NamedTuple):
    """The parts of a model's `state`, each for a batch of one."""

    carried: Arrays
    action: jax.Array  # -1 at the start of an episode.
    reward: jax.Array


class _StateVector:
    """A policy's `Carry`, less its frames, as the one vector of float32 that a model passes on.

    It holds the agent's state, what inputs keep of the whole episode, the last action plus 1, and
    last the reward since. So zeros begin an episode, and the caller can fill in the reward.
    """

    def __init__(self, inputs: Inputs, action_shape: tuple[int, ...]) -> None:
        self._like: Arrays = {}
        if inputs.state_shape:
            self._like[STATE] = np.zeros((1, *inputs.state_shape), np.float32)
        self._like.update(inputs.with_lookback(Lookback.EPISODE).initial(1))
        self._action_shape = action_shape
        self._sizes = [*(x.size for x in self._like.values()), math.prod(action_shape), 1]
        self.size = sum(self._sizes)

    def unpack(self, vector: jax.Array) -> _Unpacked:
        *parts, action, reward = jnp.split(vector, np.cumsum(self._sizes[:-1]))
        carried = {}
        for part, (name, like) in zip(parts, self._like.items(), strict=True):
            carried[name] = part.reshape(like.shape).astype(like.dtype)
        action = (action - 1).astype(jnp.int32).reshape(1, *self._action_shape)
        return _Unpacked(carried, action, reward)

    def pack(self, carried: Arrays) -> jax.Array:
        """The part of the vector that comes before the action."""
        parts = [carried[name].ravel().astype(jnp.float32) for name in self._like]
        return jnp.concatenate(parts) if parts else jnp.zeros(0)


class _RowPolicy:
    """A policy as a pure function of one row of a model's inputs."""

    def __init__(self, algorithm: Algorithm, reward_scale: float) -> None:
        self._algorithm = algorithm
        self._reward_scale = reward_scale
        self._spec = algorithm.spec
        self._inputs = algorithm.inputs.for_greedy_play()
        self._state = _StateVector(self._inputs, self._spec.choices[:-1])

    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each array in a row. Fields are as the environment has them."""
        spec = dataclasses.replace(self._spec, fields=self._spec.leaves, marks_absence=False)
        arrays = {}
        for name, (dtype, shape) in with_parts_of_rows(spec).items():
            frames = (self._inputs.frame_stack,) if self._is_stacked(name) else ()
            arrays[name] = dtype, (*frames, *shape)
        if self._inputs.follow_steps:
            arrays[STATE] = "float32", (self._state.size,)
        return arrays

    def choose(self, params: Params, row: Arrays) -> tuple[jax.Array, ...]:
        """The values and the scores, and then any state's parts before and after the action."""
        inputs, frames = self._inputs, self._frames(row)
        newest = {name: x[:, -1] for name, x in frames.items()}
        kept, first = inputs.initial(1, jnp), None
        if inputs.follow_steps:
            carried, action, reward = self._state.unpack(row[STATE])
            if STATE in carried:
                frames[STATE] = carried.pop(STATE)
            kept = inputs.after_action(kept | carried, action, reward, jnp)
            first = action.ravel()[:1] < 0
        kept = inputs.after_observation(kept, newest, first, jnp)
        frames.update({name: x[:, None] for name, x in inputs.shown(kept).items()})
        choice = self._algorithm.choose(params, None, frames)
        values = choice.values[0] / self._reward_scale
        scores = (choice.values if choice.scores is None else choice.scores)[0]
        if not inputs.follow_steps:
            return values, scores
        return values, scores, self._state.pack(kept | {STATE: choice.state}), 0 * row[STATE][-1:]

    def _frames(self, row: Arrays) -> Arrays:
        """The observation as the network takes it: a batch of one, with small fields packed."""
        frames = {}
        for name, x in with_whole_rows(row, self._spec).items():
            if name != STATE:
                frames[name] = x[None] if self._is_stacked(name) else x[None, None]
        team_axis = (len(self._spec.agents),) if self._spec.agents else ()
        shape = (1, self._inputs.frame_stack, *team_axis, -1)
        for field in self._spec.fields:
            if field.members:
                parts = [frames.pop(member.name).reshape(shape) for member in field.members]
                frames[field.name] = jnp.concatenate([x.astype(field.dtype) for x in parts], -1)
        return frames

    def _is_stacked(self, name: str) -> bool:
        return self._inputs.frame_stack > 1 and name != MASK


def _as_model(graph: onnx.GraphProto, algorithm: Algorithm) -> onnx.ModelProto:
    """The graph with its operator sets and metadata, checked by ONNX's own rules."""
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    if any(column.labels for column in algorithm.spec.columns):
        opsets.append(ML_OPSET)
    model = onnx.helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="qfleet"
    )
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "frame_stack": str(algorithm.frame_stack),
        "spec": json.dumps(dataclasses.asdict(algorithm.spec)),
    }
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)
    return model


def _with_inputs(
    batch: Any, spec: Spec, arrays: dict[str, Any]
) -> tuple[Graph, dict[str, Value], dict[str, Any]]:
    """A new graph, its value for each array, and the type and shape of each of its inputs."""
    declared = {name: (x.dtype, x.shape) for name, x in arrays.items()}
    if (first := spec.leaves[0]).columns:
        shape = declared.pop(first.name)[1][:-1]
        declared = {name: (kind, shape) for name, kind in column_inputs(first).items()} | declared
    graph = Graph(batch, batched_input=next(iter(declared)))
    for name, x in arrays.items():
        if x.ndim > 1 and not is_fixed(x.shape[1]):
            graph.symbols.setdefault(x.shape[1], (name, 1))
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
    """The environment's own actions for these indices."""
    if actions.picks_row:
        return graph.cast(graph.add("Add", indices, integers(actions.starts)), actions.dtype)
    if not actions.branched:
        return graph.add("Gather", actions.table, indices)
    row_starts = integers(range(0, actions.table.size, actions.table.shape[1]))
    return graph.add("Gather", actions.table.ravel(), graph.add("Add", indices, row_starts))
