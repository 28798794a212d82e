"""The learner: samples replay, updates the network, and writes priorities back."""

import collections
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from qfleet.errors import RunError
from qfleet.learners.dispatch import CallOutput, compile_call
from qfleet.learners.update import LearnerState, Objective, Transitions, Update
from qfleet.messages import Snapshot
from qfleet.replay.limiter import RateLimiter
from qfleet.replay.table import Outlet
from qfleet.seeds import derive_seed
from qfleet.settings.learning import LearningSettings

_MOST_UPDATES_PER_CALL = 64


def make_limiter(settings: LearningSettings, items_per_block: int) -> RateLimiter:
    """Sizes the learner's calls to the actors' blocks, so that the two can run side by side."""
    ratio = settings.samples_per_insert
    earned = items_per_block * (ratio or 1)
    updates = min(_MOST_UPDATES_PER_CALL, max(1, int(earned / settings.batch_size)))
    per_call = (settings.updates_per_call or updates) * settings.batch_size
    return RateLimiter(ratio, settings.min_replay_size, per_call, slack=max(per_call, earned))


class _Batches(NamedTuple):
    keys: Any
    transitions: Transitions
    probabilities: Any


class Learner:
    """A pipeline with a fixed lag, so that timing changes nothing.

    `step` starts one call and then finishes the one before. Calls run on a thread of their own,
    which alone touches the state. JAX's asynchronous dispatch would not do: on a CPU it runs
    one thread's computations in order, so acting would wait for learning.
    """

    def __init__(
        self, objective: Objective, table: Outlet, settings: LearningSettings, samples_per_call: int
    ) -> None:
        self._table = table
        self._settings = settings
        self._shape = (samples_per_call // settings.batch_size, settings.batch_size)
        update = Update(objective, settings)
        self._thread = ThreadPoolExecutor(1, "learner")
        self._prefetched: collections.deque[_Batches] = collections.deque()
        self._running: tuple[Any, Future[CallOutput]] | None = None
        self._computing_seconds = self._feeding_seconds = 0.0
        self.metrics: dict[str, float] = {}
        self.has_diverged = False
        self.snapshot: Snapshot
        seed = derive_seed(settings.seed, "learner")
        self.restore(jax.jit(lambda seed: update.init(jax.random.key(seed)))(seed))
        weights = sum(leaf.size for leaf in jax.tree.leaves(self.snapshot.params))
        self._call = compile_call(objective, update, weights * settings.batch_size)

    @property
    def busy_seconds(self) -> float:
        """Computing and feeding overlap, so the longer of the two counts."""
        return max(self._computing_seconds, self._feeding_seconds)

    @property
    def steps_begun(self) -> int:
        return self.snapshot.version + self._shape[0] * (self._running is not None)

    def importance_exponent(self, env_steps: int) -> float:
        start = self._settings.importance_sampling_exponent
        span = self._settings.importance_sampling_anneal_steps or math.inf
        return start + (1 - start) * min(1.0, env_steps / span)

    def step(self, env_steps: int) -> None:
        started = time.perf_counter()
        batches = self._prefetched.popleft() if self._prefetched else self._draw()
        future = self._thread.submit(self._compute, batches, self.importance_exponent(env_steps))
        self.finish()
        self._running = (batches.keys, future)
        while len(self._prefetched) < self._settings.prefetch_size:
            self._prefetched.append(self._draw())
        self._feeding_seconds += time.perf_counter() - started

    def finish(self) -> None:
        """Waits for the running call, writes its priorities back and takes its parameters."""
        if self._running is None:
            return
        (keys, future), self._running = self._running, None
        output = future.result()
        version = self.snapshot.version + self._shape[0]
        self.metrics = {name: float(value) for name, value in output.metrics.items()}
        if not all(map(math.isfinite, self.metrics.values())):
            raise self._diverged(version)
        self._table.update_priorities(keys, np.asarray(output.priorities))
        self.snapshot = Snapshot(version, output.params)

    def save(self) -> LearnerState:
        """The state after every call so far, on the host. The pipeline is left as it is."""
        state = self._thread.submit(lambda: jax.tree.map(np.array, self._state)).result()
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
            raise self._diverged(int(state.steps))
        return state

    def restore(self, state: LearnerState) -> None:
        self.finish()
        # Through the host, so that no two leaves share a buffer that is then donated.
        self._state, params = jax.device_put(jax.tree.map(np.array, (state, state.params)))
        self.snapshot = Snapshot(int(state.steps), params)

    def close(self) -> None:
        self._thread.shutdown()

    def _draw(self) -> _Batches:
        sample = self._table.sample(math.prod(self._shape))
        arrays = jax.tree.map(
            lambda x: x.reshape(*self._shape, *x.shape[1:]),
            (Transitions.of(sample.data), sample.probabilities.astype(np.float32)),
        )
        is_cpu = jax.default_backend() == "cpu"  # There the call reads NumPy arrays in place.
        return _Batches(sample.keys, *(arrays if is_cpu else jax.device_put(arrays)))

    def _compute(self, batches: _Batches, exponent: float) -> CallOutput:
        started = time.perf_counter()
        self._state, output = self._call(
            self._state, batches.transitions, batches.probabilities, exponent
        )
        output.priorities.block_until_ready()
        self._computing_seconds += time.perf_counter() - started
        return output

    def _diverged(self, learner_steps: int) -> RunError:
        self.has_diverged = True
        return RunError(
            f"Learning diverged: the loss is NaN or infinite by learner step {learner_steps}. "
            "The last checkpoint is from before that. Lower learning_rate, or scale the "
            "observations and rewards (normalize_observations, reward_scale)."
        )
