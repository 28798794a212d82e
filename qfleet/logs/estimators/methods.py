"""The estimators of a policy's value: fitted Q evaluation, and importance sampling."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from qfleet.logs.estimators import regression
from qfleet.logs.estimators.regression import explains
from qfleet.logs.log import Log

FEWEST_EPISODES = 10  # For any estimate.
_FEWEST_AT_A_LIMIT = 3  # So many episodes that all end at the greatest length did not by chance.
_BEYOND_THE_LONGEST = 4  # Times its length, if the log shows no time limit.

# Of the random features.
_MOST_LINEAR = 128
_MOST_PAIRS = 200  # Of an input and an action.
_MOST_ACTIONS = 64
_SHARPEST = 8.0  # Per standard deviation of a unit's input.
_ROWS_TO_SCALE_BY = 2000
_STEPS_PER_UNIT = 20
_FEWEST_UNITS = 32

# Of fitted Q evaluation.
_RIDGE = 2.0
_TRACE_DECAY = (0.5, 1.0)  # The range from which each fit draws its own.

# Of importance sampling.
_LEAST_FITTED_CHANCE = 0.01
_NEWTON_STEPS = 6
_LOGISTIC_RIDGE = 3.0
_LARGEST_LOG_WEIGHT = 300.0  # Its square must still be finite.


class Decisions(NamedTuple):
    """What a policy would have done at each row of a log, beside what was done."""

    inputs: np.ndarray  # Numbers of about unit size that describe the state.
    choices: np.ndarray  # The index of its action.
    taken: np.ndarray  # That of the logged action.


class PolicySteps:
    """A log's rows beside a policy's decisions, with how and when each episode ended.

    An episode either terminates, for a cause in its state, or stops, for one in its time. Logs
    often mark a time limit as termination, so which it is comes from the data.
    """

    def __init__(self, log: Log, decisions: Decisions) -> None:
        self.log = log
        self.inputs, self.choices, self.taken = decisions
        self.times = log.times()
        self.episodes = np.repeat(np.arange(len(log)), np.diff(log.starts))
        self.is_step = log.is_step()
        self.is_last = self.times == log.steps[self.episodes] - 1
        self.is_matched = (self.taken == self.choices) & self.is_step
        # The steps with an action that the policy takes somewhere.
        self.is_relevant = np.isin(self.taken, np.unique(self.choices)) & self.is_step
        longest = self.horizon = int(log.steps.max())
        self.stopped = ~log.terminated  # For each episode.
        is_longest = log.steps == longest
        if is_longest.sum() >= _FEWEST_AT_A_LIMIT:
            self.stopped = self.stopped | is_longest
        clocks = regression.clocks(self.times, longest)
        is_open = self.is_step & ~(self.is_last & self.stopped[self.episodes])
        state = regression.features(self.inputs, self.taken)
        ends_by_time = explains(clocks, state, self.is_last, is_open)
        if ends_by_time and not explains(state, clocks, self.is_last, is_open):
            self.stopped, ends_by_time = np.ones(len(log), bool), False
        depends_on_time = ends_by_time or explains(clocks, state, log.rewards, self.is_step)
        if depends_on_time:
            self.inputs = np.hstack([self.inputs, clocks])
        self.has_time_limit = bool(self.stopped[is_longest].any())
        if not (self.has_time_limit or depends_on_time):
            self.horizon *= _BEYOND_THE_LONGEST
        self.stops = self.is_last & self.stopped[self.episodes]

    def chances_to_go_on(self, weights: np.ndarray) -> np.ndarray:
        """The chance of not stopping after each time (Kaplan and Meier, 1958).

        `weights` has one for each episode.
        """
        last_times = self.log.steps - 1
        stopped = np.bincount(last_times, weights * self.stopped, minlength=self.horizon)
        ended = np.bincount(last_times, weights, minlength=self.horizon)
        going_on = np.append(ended[:0:-1].cumsum()[::-1], 0)
        return 1 - stopped / np.maximum(going_on + stopped, 1e-30)


def random_features(
    steps: PolicySteps, units: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Random features of each row with the policy's action, and with the logged one.

    They are a constant, the inputs, units that each bend at some logged state (Rahimi and Recht,
    2007) and, if there are few enough, each input again for each action. The last makes a small
    table exact. A small log gets fewer `units`, as it could not fit them all.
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
            pairs = inputs[:, None] * actions[..., None]
            parts.append(pairs.reshape(len(both), len(used) * inputs.shape[1]))
        return np.hstack(parts, dtype=np.float32)

    own = features(steps.inputs, chosen)
    logged, differs = own.copy(), steps.is_relevant & ~steps.is_matched
    logged[differs] = features(steps.inputs[differs], steps.taken[differs, None] == np.sort(used))
    mean = own[sample].mean(axis=0)
    for each in (own, logged):
        each -= mean
        each[:, 0] = 1  # The constant.
    return own, logged


class FittedQ:
    """Fitted Q evaluation (Le et al., 2019), by least squares on random features.

    Values are undiscounted, so they are fitted backwards from the last step of an episode. Each fit
    uses every step, whatever its time.

    One object is one draw of all that is uncertain: the episodes' weights, the features, the
    traces, and the rewards where the log has none. The spread of many is the error of an estimate.
    """

    def __init__(self, steps: PolicySteps, units: int, seed: int, resamples: bool = True) -> None:
        self._steps, log = steps, steps.log
        sampling, fitting = (np.random.default_rng([seed, stream]) for stream in range(2))
        # The Bayesian bootstrap (Rubin, 1981), which never drops an episode whole.
        self.weights = sampling.exponential(size=len(log)) if resamples else np.ones(len(log))
        features, logged = random_features(steps, units, fitting)
        self._rows = rows = steps.is_relevant.nonzero()[0]
        x, size = logged[rows], features.shape[1]
        self._features, self._logged = features, x
        self._traces = traces = self._eligibility(x, fitting.uniform(*_TRACE_DECAY))
        self._ridge = np.diag(np.append(1e-6, np.full(size - 1, _RIDGE)))
        self._gram = traces.T @ x + self._ridge
        # Where a step that stops would have led is unknown, so it only shows its reward.
        stops, following = steps.stops[rows], features[np.minimum(rows + 1, len(features) - 1)]
        following[steps.is_last[rows]] = 0
        self._step_back = np.linalg.solve(
            self._gram - traces[stops].T @ x[stops], traces.T @ following
        )
        self._going_on = steps.chances_to_go_on(self.weights)
        self._prior = np.zeros(size)
        if resamples:
            self._prior = fitting.standard_normal(size) * np.sqrt(np.diag(self._ridge))

    def values(self) -> np.ndarray:
        """At each row, the policy's expected sum of rewards from there on."""
        steps, values = self._steps, np.zeros(len(self._features))
        coefficients = self._coefficients()
        for rows in np.array_split(np.arange(len(values)), 1 + len(values) // 4096):
            values[rows] = np.einsum(
                "ij,ij->i", self._features[rows], coefficients[steps.times[rows]]
            )
        return values * steps.is_step

    def first_value(self) -> float:
        """The policy's expected return, from the log's first states."""
        return float(self._first_features() @ self._coefficients()[0])

    def share_outlasting(self) -> float:
        """The share of the policy's episodes that go on beyond the horizon."""
        alive = np.eye(len(self._step_back))[0]
        with np.errstate(all="ignore"):
            for chance in self._going_on:
                alive = chance * (self._step_back @ alive)
            return float(self._first_features() @ alive)

    def is_unsupported(self) -> np.ndarray:
        """Whether, at each row, the log has less than one step like the policy's, by leverage."""
        inverse = np.linalg.inv(self._logged.T @ self._logged + self._ridge).astype(np.float32)
        return np.einsum("ij,ij->i", self._features @ inverse, self._features) > 1

    def _first_features(self) -> np.ndarray:
        return self.weights @ self._features[self._steps.log.starts[:-1]] / self.weights.sum()

    def _coefficients(self) -> np.ndarray:
        """The value function's weights at each time."""
        rewards = self._steps.log.rewards
        paid = rewards[self._steps.is_step]
        mean, unit = paid.mean(), paid.std() or 1.0
        scaled = ((rewards[self._rows] - mean) / unit).astype(np.float32)
        prior = self._prior if np.ptp(paid) > 0 else np.zeros_like(self._prior)
        immediate = unit * np.linalg.solve(self._gram, scaled @ self._traces + prior)
        immediate[0] += mean
        coefficients = np.zeros((len(self._going_on) + 1, len(immediate)))
        with np.errstate(all="ignore"):  # A fit may diverge.
            for time, chance in reversed(list(enumerate(self._going_on))):
                coefficients[time] = immediate + chance * (self._step_back @ coefficients[time + 1])
        return coefficients

    def _eligibility(self, x: np.ndarray, decay: float) -> np.ndarray:
        """Traces as in LSTD(lambda), cut where the logger left the policy (Precup et al., 2000).

        Errors then count most along the policy's own paths, which lowers the bias of the fit.
        """
        rows, places = self._rows, np.arange(len(self._rows))
        begins = (np.diff(rows, prepend=-2) > 1) | (self._steps.times[rows] == 0)
        begins |= ~self._steps.is_matched[rows]
        run = places - np.maximum.accumulate(places * begins)
        traces = x * self.weights[self._steps.episodes[rows], None].astype(np.float32)
        order = np.argsort(run, kind="stable")
        for alike in np.split(order, np.bincount(run).cumsum()[:-1])[1:]:
            traces[alike] += np.float32(decay) * traces[alike - 1]
        return traces


class ImportanceWeights:
    """Estimators that weight each step by how much likelier the policy was to reach it.

    `ratios` holds, for each row, the policy's chance of the logged action over the logger's. The
    estimators take a weight for each episode, by which the log is resampled.
    """

    def __init__(self, steps: PolicySteps, ratios: np.ndarray) -> None:
        self._steps, starts = steps, steps.log.starts
        ratios = np.where(steps.is_step, ratios, 1)

        def so_far(x: np.ndarray) -> np.ndarray:
            """The running sum within each episode."""
            sums = x.cumsum()
            return sums - (sums - x)[starts[:-1]][steps.episodes]

        logs = so_far(np.log(np.where(ratios > 0, ratios, 1))).clip(max=_LARGEST_LOG_WEIGHT)
        self._products = np.exp(logs) * (so_far((ratios == 0).astype(int)) == 0)
        squares = self._totals(self._products**2)
        # For each time, how many episodes of the policy's own they are worth (Kish, 1965).
        self.effective_sizes = self._totals(self._products) ** 2 / np.maximum(squares, 1e-300)

    def per_decision(self, weights: np.ndarray) -> float:
        """Weighted per-decision importance sampling (Precup et al., 2000)."""
        return float(self._normalized(weights) @ self._steps.log.rewards)

    def doubly_robust(self, weights: np.ndarray, values: np.ndarray, fewest: float = 0) -> float:
        """Weighted doubly robust (Thomas and Brunskill, 2016), from the policy's value at each row.

        Once the effective size falls below `fewest`, the values stand in for all that follows.
        """
        steps = self._steps
        is_sound = np.minimum.accumulate(self.effective_sizes) >= fewest
        now = self._normalized(weights) * is_sound[steps.times] * steps.is_step
        before = np.where(steps.times, np.roll(now, 1), weights[steps.episodes] / weights.sum())
        return float(now @ (steps.log.rewards - values) + before @ values)

    def _normalized(self, weights: np.ndarray) -> np.ndarray:
        products = self._products * weights[self._steps.episodes]
        return products / np.maximum(self._totals(products), 1e-300)[self._steps.times]

    def _totals(self, x: np.ndarray) -> np.ndarray:
        """The sum over the episodes at each time. One that has ended keeps its last value."""
        starts, times = self._steps.log.starts, self._steps.times
        ended = np.bincount(np.diff(starts), x[starts[1:] - 1]).cumsum()
        return np.bincount(times, x) + ended[:-1]


def fitted_chances(steps: PolicySteps, features: np.ndarray) -> np.ndarray:
    """At each row, the logger's chance of the policy's action, by logistic regression."""
    x, agrees = features[steps.is_step], steps.is_matched[steps.is_step]
    ridge = np.append(1e-3, np.full(x.shape[1] - 1, _LOGISTIC_RIDGE))
    coefficients = np.zeros(x.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = expit(x @ coefficients.astype(np.float32))
        curvature = (x.T * (chances * (1 - chances) + 1e-3)) @ x + np.diag(ridge)
        coefficients += np.linalg.solve(curvature, (agrees - chances) @ x - ridge * coefficients)
    return expit(features @ coefficients).clip(min=_LEAST_FITTED_CHANCE)
