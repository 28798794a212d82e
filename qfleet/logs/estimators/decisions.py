"""Asks a policy what it would have done at each row of a log."""

import numpy as np

from qfleet.actors.forward import Choice, Forward
from qfleet.agents.algorithm import Algorithm
from qfleet.envs.columns import column_features
from qfleet.envs.fields import Field
from qfleet.envs.spec import STATE
from qfleet.logs.batches import shown_at
from qfleet.logs.estimators.steps import Decisions
from qfleet.logs.log import Log
from qfleet.messages import Params

_BATCH, _BATCH_WITH_MEMORY = 512, 64
_MOST_INPUTS, _PROJECTED = 256, 32  # A larger field is projected at random.
_CLIP = 10.0


class Decider:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self._forward = algorithm, Forward(algorithm)

    def decisions(self, params: Params, log: Log) -> Decisions:
        algorithm, choice = self._algorithm, self._choose(self._forward.place(params), log)
        chosen, taken = choice.scores.argmax(axis=-1), log.actions
        parts = [inputs_of(log)]
        if algorithm.state_shape or algorithm.frame_stack > 1 or log.spec.has_images:
            # The policy's values sum up what the observation alone does not plainly show.
            values = choice.values.reshape(len(chosen), -1)
            best = values.max(axis=1, keepdims=True)
            parts.append(_standardized(np.hstack([best, np.nan_to_num(values - best, neginf=0)])))
        if algorithm.state_shape:
            parts.append(_standardized(_projected(choice.state, _PROJECTED // 2)))
        if chosen.ndim > 1:
            joint = np.unique(np.vstack([chosen, taken]), axis=0, return_inverse=True)[1]
            chosen, taken = joint.reshape(2, -1)
        return Decisions(np.hstack(parts, dtype=np.float32), chosen, taken)

    def _choose(self, params: Params, log: Log) -> Choice:
        """A memory is fed the logged actions and rewards, one time after another."""
        algorithm, times = self._algorithm, log.times()
        values, scores = np.zeros((2, len(times), *log.spec.choices), np.float32)
        states = np.zeros((len(times), *(algorithm.state_shape or [0])), np.float32)
        groups, size = [np.arange(len(times))], _BATCH
        if algorithm.state_shape:
            groups = np.split(np.argsort(times, kind="stable"), np.bincount(times).cumsum()[:-1])
            size = _BATCH_WITH_MEMORY
        for group in groups:
            for start in range(0, len(group), size):
                rows = np.resize(group[start : start + size], size)  # One shape compiles once.
                shown = shown_at(log, algorithm, rows, rows - times[rows])
                shown |= {STATE: states[rows - 1]} if algorithm.state_shape else {}
                values[rows], scores[rows], state, _ = self._forward(params, shown)
                states[rows] = 0 if state is None else state
        return Choice(values, scores, states)


def inputs_of(log: Log) -> np.ndarray:
    """Each row's observation, as numbers of about unit size."""
    return np.hstack([_inputs(field, log.observations[field.name]) for field in log.spec.fields])


def _inputs(field: Field, array: np.ndarray) -> np.ndarray:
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
