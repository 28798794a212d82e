"""Trains on a log to the budget. There are no actors, so a step is one update."""

import contextlib
import math
import time
from typing import Any

from qfleet.agents.assemble import make_layout
from qfleet.launch.log.plan import OfflinePlan
from qfleet.launch.log.selection import ByEstimate, ByPlay, Selection
from qfleet.learners.learner import Learner
from qfleet.logs.batches import LogBatches
from qfleet.messages import Listener
from qfleet.runs.checkpoints import save_checkpoint
from qfleet.runs.counters import Counters
from qfleet.runs.metrics import MetricsLog, Row, is_row_due
from qfleet.runs.plan import starting_point
from qfleet.runs.policy_file import describe_policy
from qfleet.seeds import derive_seed, own_global_generators
from qfleet.system import interrupts

_MOST_UPDATES_PER_CALL, _MOST_BYTES_PER_CALL = 50, 2**25
_EVALUATIONS = 5


def run(plan: OfflinePlan, listener: Listener) -> None:
    with contextlib.ExitStack() as stack:
        plan.keep_inputs()
        stack.enter_context(plan.directory.claimed(plan.config_toml, plan.is_resumed))
        stack.enter_context(own_global_generators(derive_seed(plan.config.seed, "offline")))
        _Run(plan, listener, stack).train()


class _Run:
    def __init__(self, plan: OfflinePlan, listener: Listener, stack: contextlib.ExitStack) -> None:
        self._plan, self._listener, config, algorithm = plan, listener, plan.config, plan.algorithm
        layout = make_layout(algorithm)
        size = config.batch_size * layout.sampled_bytes
        most = max(1, min(_MOST_UPDATES_PER_CALL, _MOST_BYTES_PER_CALL // size, config.steps // 10))
        samples = (config.updates_per_call or most) * config.batch_size * layout.length
        batches = LogBatches(plan.log, plan.training, algorithm)
        self._learner = learner = Learner(algorithm, batches, config, samples, layout.length)
        stack.callback(learner.close)
        learner.devices.announce(config.progress)
        state, counters = starting_point(config, algorithm, plan.checkpoint, learner.save())
        learner.restore(state)
        batches.seed(derive_seed(config.seed, "batches", counters.env_steps))
        self._origin = plan.started - counters.wall_seconds
        self._about = describe_policy(config, plan.log.spec) | {"log": plan.log.checksum}
        self._log = stack.enter_context(contextlib.closing(MetricsLog(plan.directory, counters)))
        with interrupts.allowed():
            kind = ByPlay if plan.task else ByEstimate
            self._selection: Selection = kind(plan, self._about, learner.snapshot)
        stack.callback(self._selection.close)
        self._first = self._last_row = time.monotonic(), self._steps

    def train(self) -> None:
        try:
            self._checkpoint()
            summary = self._conclude(self._learn())
        finally:
            if not self._learner.has_failed:
                self._checkpoint()
        self._plan.directory.write_summary(summary)

    @property
    def _steps(self) -> int:
        return self._learner.snapshot.version

    def _learn(self) -> str | None:
        """Gives the setting that has ended the run early, if any."""
        config, learner = self._plan.config, self._learner
        period = (
            -(-config.steps // _EVALUATIONS) if config.eval_every is None else config.eval_every
        )
        while learner.steps_begun < config.steps:
            interrupts.check()
            before, score = self._steps, None
            learner.step(learner.steps_begun)
            if period and self._steps // period > before // period:
                score = self._selection.judge(learner.snapshot)
            seconds, steps = time.monotonic() - self._last_row[0], self._steps - self._last_row[1]
            if steps and (score is not None or is_row_due(seconds, steps, config.steps)):
                self._log_row(score)
            if self._selection.has_reached_goal:
                return "stop_at_return"
            if self._plan.directory.stop_request.exists():
                return "on_metrics"
            if 0 < config.checkpoint_every <= time.monotonic() - self._last_checkpoint:
                self._checkpoint()
        return None

    def _conclude(self, stopped_by: str | None) -> dict[str, Any]:
        self._learner.finish()
        speed = self._speed_since(self._first)
        score, verdict = self._selection.conclude(self._learner.snapshot)
        self._log_row(score)
        logged = self._plan.log.score
        return {
            **self._totals(),
            "steps_per_second": speed,
            **verdict,
            "logged_return": logged.mean if logged else None,
            "logged_interval": logged.interval if logged else None,
            "diagnoses": [],
            "stopped_by": stopped_by,
            "learner_device": self._learner.devices.platform,
            "learner_restarts": 0,
        }

    def _log_row(self, score: float | None) -> None:
        if self._steps <= self._log.last_env_steps:
            return
        row = self._totals() | {"steps_per_second": self._speed_since(self._last_row)}
        row |= {name: x for name, x in self._learner.metrics.items() if math.isfinite(x)}
        row |= {} if score is None else {"eval_return": score}
        self._last_row = time.monotonic(), self._steps
        self._log.write(row)
        self._listener(row)

    def _checkpoint(self) -> None:
        self._learner.finish()
        counters = Counters(
            self._steps, wall_seconds=time.time() - self._origin, **self._log.durable_position()
        )
        save_checkpoint(self._plan.directory, self._learner.save(), counters, self._about)
        self._selection.offer(self._learner.snapshot)
        self._last_checkpoint = time.monotonic()

    def _speed_since(self, earlier: tuple[float, int]) -> float:
        return (self._steps - earlier[1]) / max(time.monotonic() - earlier[0], 1e-9)

    def _totals(self) -> Row:
        steps = dict.fromkeys(["env_steps", "learner_steps"], self._steps)
        return {**steps, "wall_seconds": time.time() - self._origin}
