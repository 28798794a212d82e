"""Random features of a state and the policy's action there (Rahimi and Recht, 2007)."""

import numpy as np

from qfleet.estimators.steps import Steps

_MOST_LINEAR, _MOST_CHOICES = 128, 32
_SHARPEST = 4.0  # Per standard deviation of a unit's input.


def random_features(steps: Steps, units: int, random: np.random.Generator) -> np.ndarray:
    """A constant, the inputs themselves, and units that each bend at some logged state."""
    counts = np.bincount(steps.choices)
    common = np.argsort(-counts, kind="stable")[: min(_MOST_CHOICES, np.count_nonzero(counts))]
    x = np.hstack([steps.inputs, steps.choices[:, None] == np.sort(common)], dtype=np.float32)
    size = x.shape[1]
    weights = random.standard_normal((size, units), np.float32)
    # Some units see only a few inputs, so that idle inputs do not blur them all.
    seen = np.exp(random.uniform(np.log(min(2, size)), np.log(size), units))
    weights *= random.random((size, units)) < seen / size
    spread = (x[:: 1 + len(x) // 2000] @ weights).std(axis=0)
    sharpness = np.exp(random.uniform(0, np.log(_SHARPEST), units))
    weights *= sharpness / np.maximum(spread, 0.1)
    hidden = x @ weights
    hidden -= hidden[(random.random(units) * len(x)).astype(int), np.arange(units)]
    hidden = np.log1p(np.abs(hidden, out=hidden), out=hidden)
    if size > _MOST_LINEAR:
        x = x @ (random.standard_normal((size, _MOST_LINEAR), np.float32) / size**0.5)
    features = np.hstack([x[:, :1], x, hidden])
    features -= features[:: 1 + len(x) // 2000].mean(axis=0)
    features[:, 0] = 1
    return features
