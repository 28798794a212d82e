"""The learner: takes batches, updates the network, and writes priorities back."""

import collections
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, cast

import jax
import numpy as np

from qfleet.config.settings import LearningSettings
from qfleet.errors import Diverged, RunError
from qfleet.learners.devices import Devices, compile_call
from qfleet.learners.update import (
    Annealed,
    CallOutput,
    LearnerState,
    Metrics,
    Objective,
    RolloutObjective,
    RolloutUpdate,
    Update,
    annealed_at,
)
from qfleet.messages import Snapshot
from qfleet.networks.network import Frames
from qfleet.replay.items import Rollouts, Sequences, Steps, Transitions
from qfleet.replay.limiter import RateLimiter, TakingTurns
from qfleet.replay.table import ItemKind, Layout, Sample, TableSampler
from qfleet.seeds import derive_seed
from qfleet.system.xla import call_once

_MOST_UPDATES_PER_CALL = 64
_MOST_BYTES_COPIED_AHEAD = 2**20  # Larger parameters leave the device only when they are fetched.


class BatchSource(Protocol):
    """Where the learner's batches come from: a table, a log, or a mixture."""

    def sample(self, count: int) -> Sample:
        """A sample whose `data` is that many of the agent's items."""

    def update_priorities(self, keys: Any, priorities: np.ndarray) -> None: ...


class ReplayBatches:
    """A table as a source of batches. It makes items of the columns that the table holds."""

    def __init__(self, table: TableSampler, layout: Layout, frame_stack: int = 1) -> None:
        self._table = table
        self._layout = layout
        self._frame_stack = frame_stack

    def sample(self, count: int) -> Sample:
        sample = self._table.sample(count)
        return sample._replace(data=self._items(sample.data))

    def update_priorities(self, keys: Any, priorities: np.ndarray) -> None:
        self._table.update_priorities(keys, priorities)

    def _items(self, columns: dict[str, Any]) -> Transitions | Sequences | Rollouts:
        if self._layout.kind is ItemKind.SEQUENCE:
            columns["s"] = self._by_step(columns["s"])
            return Sequences(**columns)
        if self._layout.kind is ItemKind.ROLLOUT:
            columns["s_tm1"] = self._by_step(columns["s_tm1"])
            columns["s_t"] = self._by_step(columns["s_t"])
            return Rollouts(**columns)
        if self._layout.single_steps:
            steps = Steps._make(columns.pop(f"steps_{name}") for name in Steps._fields)
            columns["steps"] = steps._replace(s_t=self._by_step(steps.s_t))
        return Transitions(**columns)

    def _by_step(self, frames: Frames) -> Frames:
        """From [batch, steps * frame stack, ...] to [batch, steps, frame stack, ...]."""
        depth = self._frame_stack
        return {name: x.reshape(len(x), -1, depth, *x.shape[2:]) for name, x in frames.items()}


def make_limiter(
    settings: LearningSettings, layout: Layout, envs: int, blocks_at_once: int = 1
) -> RateLimiter:
    """Sizes the learner's calls to the actors' blocks, so that the two can run side by side.

    Actors that start together deliver together. Without slack for a block of each, they would all
    wait for the learner to catch up, and then start together again.
    """
    ratio, per_update = settings.samples_per_insert, settings.batch_size * layout.length
    earned = envs * settings.block_steps * (ratio or 1)
    if layout.kind is ItemKind.ROLLOUT:
        return TakingTurns(ratio, max(1, round(earned / per_update)) * per_update)
    updates = min(_MOST_UPDATES_PER_CALL, max(1, int(earned / per_update)))
    per_call = (settings.updates_per_call or updates) * per_update
    # Sequences end in all environments at once.
    burst = max(1, layout.period / settings.block_steps)
    slack = max(per_call, earned * burst * blocks_at_once)
    return RateLimiter(ratio, settings.min_replay_size, per_call, slack)


def first_state(update: Update, seed: int) -> LearnerState:
    """The learner's first state. It is made on the CPU, so that any device gets the same one."""
    with jax.default_device("cpu"):
        return call_once(lambda x: update.init(jax.random.key(x)), derive_seed(seed, "learner"))


def is_finite(nest: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(nest))


def has_diverged(metrics: Metrics) -> bool:
    """Whether the loss or the priority is not finite. An agent's own metrics train nothing."""
    return not (math.isfinite(metrics["loss"]) and math.isfinite(metrics["priority"]))


def divergence(learner_steps: int) -> RunError:
    return Diverged(
        f"Learning diverged: the loss is NaN or infinite by learner step {learner_steps}. "
        "The last checkpoint is from before that. Lower learning_rate, or scale the "
        "observations and rewards (normalize_observations, normalize_rewards, reward_scale)."
    )


class Learner:
    """Takes batches from a source, updates the network, and writes priorities back.

    It is a pipeline with a fixed lag, so that timing changes nothing: `step` starts one call and
    then finishes the one before. Calls run on a thread of their own, which alone touches the
    state. JAX's asynchronous dispatch would not do: on a CPU it runs one thread's computations in
    order, so acting would wait for learning.
    """

    def __init__(
        self,
        objective: Objective,
        source: BatchSource,
        settings: LearningSettings,
        samples_per_call: int,
        length: int = 1,
        shares_device: bool = False,
        rollouts: int = 0,
    ) -> None:
        """`samples_per_call` counts transitions, of which an item holds `length`.

        With `shares_device`, acting needs the learner's device during a call. An agent without
        replay learns from so many `rollouts` in each call.
        """
        self._source = source
        self._settings = settings
        self._updates = samples_per_call // (settings.batch_size * length)
        self._shape = (1, rollouts) if rollouts else (self._updates, settings.batch_size)
        self._prefetch_size = 0 if rollouts else settings.prefetch_size
        update: Update
        if rollouts:
            update = RolloutUpdate(cast(RolloutObjective, objective), settings, self._updates)
        else:
            update = Update(objective, settings)
        self.devices = Devices(settings)
        self._thread = ThreadPoolExecutor(1, "learner")
        self._feeder = ThreadPoolExecutor(1, "feeder")
        self._prefetched: collections.deque[tuple[Any, Callable[[], Sample]]] = collections.deque()
        self._running: tuple[Any, Future[CallOutput]] | None = None
        self._computing_seconds = self._feeding_seconds = 0.0
        self.metrics: dict[str, float] = {}
        self.has_failed = False
        self.snapshot: Snapshot
        self.restore(first_state(update, settings.seed))
        shares_device = shares_device and self.devices.is_accelerator and self._updates > 1
        self._call = compile_call(
            update, self.snapshot.params, settings.batch_size * length, self.devices, shares_device
        )

    @property
    def busy_seconds(self) -> float:
        """The time spent computing or feeding. The two overlap, so the longer counts."""
        return max(self._computing_seconds, self._feeding_seconds)

    @property
    def steps_begun(self) -> int:
        """The learner steps that have been made, with those of the running call."""
        running = 0 if self._running is None else self._updates
        return self.snapshot.version + running

    def step(self, env_steps: int) -> None:
        """Starts a call, finishes the one before, and draws batches ahead."""
        started = time.perf_counter()
        keys, batches = self._prefetched.popleft() if self._prefetched else self._draw()
        annealed = annealed_at(self._settings, env_steps)
        future = self._thread.submit(lambda: self._compute(batches(), annealed))
        self.finish()
        self._running = (keys, future)
        while len(self._prefetched) < self._prefetch_size:
            self._prefetched.append(self._draw())
        self._feeding_seconds += time.perf_counter() - started

    def finish(self) -> None:
        """Waits for the running call, writes its priorities back and takes its parameters."""
        if self._running is None:
            return
        (keys, future), self._running = self._running, None
        if future.exception():
            self.has_failed = True  # The call took the state's buffers, so none can be saved.
        output = future.result()
        version = self.snapshot.version + self._updates
        self.metrics = {name: float(value) for name, value in output.metrics.items()}
        if has_diverged(self.metrics):
            self.has_failed = True
            raise divergence(version)
        self._source.update_priorities(keys, np.asarray(output.priorities))
        self.snapshot = Snapshot(version, output.params)

    def save(self) -> LearnerState:
        """The state after every call so far, on the host. The pipeline is left as it is."""
        state = self._thread.submit(lambda: jax.tree.map(np.array, self._state)).result()
        if not is_finite(state):
            self.has_failed = True
            raise divergence(int(state.steps))
        return state

    def restore(self, state: LearnerState) -> None:
        self.finish()
        # Through the host, so that no two leaves share a buffer that is then donated.
        self._state, params = self.devices.put_whole(jax.tree.map(np.array, (state, state.params)))
        self.snapshot = Snapshot(int(state.steps), self.devices.one_copy(params))

    def close(self) -> None:
        self._thread.shutdown()
        self._feeder.shutdown()

    def _draw(self) -> tuple[Any, Callable[[], Sample]]:
        """The keys of a call's batches, and a function that waits for the batches."""
        sample = self._source.sample(math.prod(self._shape))
        if sample.reads:
            return sample.keys, self._feeder.submit(self._deliver, sample).result
        batches = self._deliver(sample)
        return sample.keys, lambda: batches

    def _deliver(self, sample: Sample) -> Sample:
        for read in sample.reads:
            read.result()
        arrays = (sample.probabilities.astype(np.float32), sample.data)
        arrays = jax.tree.map(lambda x: x.reshape(*self._shape, *x.shape[1:]), arrays)
        return Sample(sample.keys, *self.devices.put_batches(arrays))

    def _compute(self, batches: Sample, annealed: Annealed) -> CallOutput:
        """Makes a call. On an accelerator it only queues the work, so the next can follow it."""
        started, devices = time.perf_counter(), self.devices
        annealed = annealed if devices.is_host else devices.put_whole(annealed)
        self._state, output = self._call(
            self._state, batches.data, cast(jax.Array, batches.probabilities), annealed
        )
        output = output._replace(params=devices.one_copy(output.params))
        if devices.is_host:
            output.priorities.block_until_ready()
        else:
            for array in jax.tree.leaves(output):
                if array.nbytes <= _MOST_BYTES_COPIED_AHEAD:
                    array.copy_to_host_async()
        self._computing_seconds += time.perf_counter() - started
        return output
