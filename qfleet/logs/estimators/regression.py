"""Quick linear fits, which tell whether one thing in a log depends on another."""

import numpy as np

_MOST_INPUTS = 100
_MOST_ACTIONS = 20
_MOST_PAIRS = 100  # Of an input and an action.
_MATTERS = 0.01  # Of the variance.
_CLEARLY = 8.0  # Standard deviations of what chance explains.


def features(inputs: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
    """The inputs and any actions, beside some random functions of them."""
    parts = [inputs[:, :_MOST_INPUTS]]
    if actions is not None:
        parts.append(_one_hot(actions))
    x = np.hstack(parts, dtype=np.float32)
    weights = np.random.default_rng(0).standard_normal((x.shape[1], 48), np.float32)
    return np.hstack([x, abs(x @ weights[:, :24]), np.tanh(x @ weights[:, 24:])])


def action_features(inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Each action, alone and with each of the first inputs."""
    one_hot = _one_hot(actions)
    pairs = one_hot[:, None] * inputs[:, : _MOST_PAIRS // one_hot.shape[1], None]
    return np.hstack([one_hot, pairs.reshape(len(inputs), -1)], dtype=np.float32)


def clocks(times: np.ndarray, longest: int) -> np.ndarray:
    """Features of each row's time: the time itself, and how near the start and the end are."""
    left = (longest - 1 - times).clip(min=0)
    near = [2 * np.exp(-x / span) for x in (times, left) for span in (0.1, 1 + longest / 10)]
    return np.stack([3 * times / longest, *near], axis=1).astype(np.float32)


def explains(added: np.ndarray, given: np.ndarray, y: np.ndarray, rows: np.ndarray) -> bool:
    """Whether the `added` features clearly improve a linear fit of `y` on the `given` ones."""
    if not rows.any():
        return False
    before, after = unexplained(given[rows], added[rows], y[rows])
    count, total = added.shape[1], int(rows.sum())
    noise = after * total / max(1, total - 1 - given.shape[1] - count)
    gain = before - after - noise * count / total
    return gain > max(_MATTERS, noise * noticeable_share(count, total))


def unexplained(given: np.ndarray, added: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The share of the variance of `y` that a fit on `given` leaves, and one on `added` too."""
    y = y.astype(np.float64)
    if not np.ptp(y):
        return 0.0, 0.0
    x = np.hstack([np.ones((len(y), 1)), given, added])
    y = (y - y.mean()) / y.std()
    gram, moments = x.T @ x + 1e-3 * np.eye(x.shape[1]), x.T @ y
    before, after = (
        1 - moments[:n] @ np.linalg.solve(gram[:n, :n], moments[:n]) / len(y)
        for n in (1 + given.shape[1], x.shape[1])
    )
    return float(before), float(after)


def noticeable_share(features: int, rows: int) -> float:
    """A share of the variance that so many features never explain by chance."""
    return _CLEARLY * (2 * features) ** 0.5 / rows


def _one_hot(actions: np.ndarray) -> np.ndarray:
    return actions[:, None] == np.unique(actions)[:_MOST_ACTIONS]
