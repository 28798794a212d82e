"""Random features of a state and an action (Rahimi and Recht, 2007)."""

import numpy as np

from qfleet.logs.estimators.steps import Steps

_MOST_LINEAR, _MOST_PAIRS, _MOST_ACTIONS = 128, 200, 64
_SHARPEST = 8.0  # Per standard deviation of a unit's input.
_ROWS_TO_SCALE_BY = 2000
_STEPS_PER_UNIT, _FEWEST_UNITS = 20, 32


def random_features(
    steps: Steps, units: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Of each row with the policy's action, and with the logged one.

    They are a constant, the inputs, units that each bend at some logged state and, if there are
    few enough, each input again for each action. The last makes a small table exact.
    A small log gets fewer `units`, as it could not fit them all.
    """
    units = min(units, max(_FEWEST_UNITS, int(steps.is_relevant.sum()) // _STEPS_PER_UNIT))
    counts = np.bincount(steps.choices)
    used = np.argsort(-counts, kind="stable")[: min(_MOST_ACTIONS, np.count_nonzero(counts))]
    chosen = (steps.choices[:, None] == np.sort(used)).astype(np.float32)
    x = np.hstack([steps.inputs, chosen], dtype=np.float32)
    size, sample = x.shape[1], slice(None, None, 1 + len(x) // _ROWS_TO_SCALE_BY)
    weights = random.standard_normal((size, units), np.float32)
    # Some units see only a few inputs, so that idle inputs do not blur them all.
    seen, variance = np.exp(random.uniform(0, np.log(size), units)) + 1, x[sample].var(axis=0)
    weights *= random.random((size, units)) * variance.sum() < seen * variance[:, None]
    sharpness = np.exp(random.uniform(0, np.log(_SHARPEST), units))
    weights *= sharpness / np.maximum((x[sample] @ weights).std(axis=0), 0.1)
    bends = np.einsum("ij,ji->i", x[(random.random(units) * len(x)).astype(int)], weights)
    mixing = np.eye(size, dtype=np.float32)
    if size > _MOST_LINEAR:
        mixing = random.standard_normal((size, _MOST_LINEAR), np.float32) / np.float32(size**0.5)

    def features(inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        both = np.hstack([inputs, actions], dtype=np.float32)
        parts = [both[:, :1], both @ mixing, np.log1p(abs(both @ weights - bends))]
        if 1 < len(used) <= _MOST_PAIRS / inputs.shape[1]:
            parts.append(
                (inputs[:, None] * actions[..., None]).reshape(
                    len(both), len(used) * inputs.shape[1]
                )
            )
        return np.hstack(parts, dtype=np.float32)

    own = features(steps.inputs, chosen)
    logged, differs = own.copy(), steps.is_relevant & ~steps.is_matched
    logged[differs] = features(steps.inputs[differs], steps.taken[differs, None] == np.sort(used))
    mean = own[sample].mean(axis=0)
    for each in (own, logged):
        each -= mean
        each[:, 0] = 1
    return own, logged
