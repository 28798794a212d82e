"""Asks a policy what it would have done at each row of a log."""

import numpy as np

from qfleet.actors.carry import STATE
from qfleet.actors.forward import Forward, HostChoice
from qfleet.agents.algorithm import Algorithm
from qfleet.envs.spec import Field
from qfleet.envs.table_columns import column_features
from qfleet.logs.batches import LogFrames
from qfleet.logs.estimators.methods import Decisions
from qfleet.logs.log import Log
from qfleet.messages import Params

_BATCH = 512
_BATCH_WITH_MEMORY = 64
_MOST_INPUTS = 256  # A larger field is projected at random.
_PROJECTED = 32
_CLIP = 10.0


class PolicyOnLog:
    """Runs a policy over logs, for the estimates of its value. It compiles once for all."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._inputs = algorithm.inputs.for_greedy_play()
        self._forward = Forward(algorithm)

    def decisions(self, params: Params, log: Log) -> Decisions:
        """The policy's action at each row, beside the logged one and the row's features."""
        inputs, choice = self._inputs, self._choose(self._forward.place(params), log)
        chosen, taken = choice.scores.argmax(axis=-1), log.actions
        parts = [inputs_of(log)]
        if inputs.follow_steps or inputs.frame_stack > 1 or log.spec.has_images:
            # The policy's values sum up what the observation alone does not plainly show.
            values = choice.values.reshape(len(chosen), -1)
            best = values.max(axis=1, keepdims=True)
            parts.append(_standardized(np.hstack([best, np.nan_to_num(values - best, neginf=0)])))
        if choice.state is not None:
            parts.append(_standardized(_projected(choice.state, _PROJECTED // 2)))
        if chosen.ndim > 1:
            joint = np.unique(np.vstack([chosen, taken]), axis=0, return_inverse=True)[1]
            chosen, taken = joint.reshape(2, -1)
        return Decisions(np.hstack(parts, dtype=np.float32), chosen, taken)

    def _choose(self, params: Params, log: Log) -> HostChoice:
        """The choice at every row. A memory is fed the logged steps, one time after another."""
        inputs, times = self._inputs, log.times()
        frames = LogFrames(log, inputs)
        values, scores = np.zeros((2, len(times), *log.spec.choices), np.float32)
        states = np.zeros((len(times), *(inputs.state_shape or [0])), np.float32)
        groups, size = [np.arange(len(times))], _BATCH
        if inputs.state_shape:
            groups = np.split(np.argsort(times, kind="stable"), np.bincount(times).cumsum()[:-1])
            size = _BATCH_WITH_MEMORY
        for group in groups:
            for start in range(0, len(group), size):
                rows = np.resize(group[start : start + size], size)  # One shape compiles once.
                shown = frames.at(rows, rows - times[rows])
                if inputs.state_shape:
                    shown[STATE] = states[rows - 1]  # An episode's start clears it.
                values[rows], scores[rows], state, _ = self._forward(params, shown)
                states[rows] = 0 if state is None else state
        return HostChoice(values, scores, states if inputs.state_shape else None)


def inputs_of(log: Log) -> np.ndarray:
    """Each row's observation, as numbers of about unit size."""
    return np.hstack(
        [_field_inputs(field, log.observations[field.name]) for field in log.spec.fields]
    )


def _field_inputs(field: Field, array: np.ndarray) -> np.ndarray:
    x = array.reshape(len(array), -1)
    if field.columns:
        x = column_features(field.columns, x, np)
    elif field.categories and sum(field.categories) <= 10 * _MOST_INPUTS:
        each = zip(x.T - np.array(field.starts)[:, None], field.categories, strict=True)
        x = np.hstack([index[:, None] == np.arange(size) for index, size in each])
    else:
        return _standardized(_projected(x, _PROJECTED) if field.size > _MOST_INPUTS else x)
    return x if x.shape[1] <= _MOST_INPUTS else _standardized(_projected(x, _MOST_INPUTS))


def _projected(x: np.ndarray, size: int) -> np.ndarray:
    weights = np.random.default_rng(0).standard_normal((x.shape[1], size), np.float32)
    return np.vstack([part @ weights for part in np.array_split(x, 1 + x.size // 2**22)])


def _standardized(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    deviation = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)
    return ((x - x.mean(axis=0)) / deviation).clip(-_CLIP, _CLIP)
