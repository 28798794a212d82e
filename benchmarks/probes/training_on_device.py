"""One row of `gpu_check`: a whole run on Pong, beside a bare loop of its updates. Prints JSON."""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from typing import Any

import jax

import qfleet
from benchmarks.probes.bare_updates import updates_per_second
from qfleet.config.layers import new_config
from qfleet.runs.task import Task
from qfleet.system.backends import start_without_async_dispatch

RUNS = {
    "atari-rainbow": ("atari-rainbow", {}),
    "atari-btr": ("atari-btr", {}),
    "r2d2": ("atari-dqn", {"agent": "r2d2", "double": True, "n_step": 5, "priority_exponent": 0.9}),
}
QUICK_START = {"min_replay_size": 5000, "eval_every": 0, "checkpoint_replay": False}
BRIEF = {"min_replay_size": 200, "envs_per_actor": 4, "batch_size": 2, "samples_per_insert": 1}
BRIEF |= {"torso": "data-efficient", "hidden_sizes": (16,), "max_replay_size": 10_000}
UTILISATION = [
    "--id=0",
    "--query-gpu=utilization.gpu",
    "--format=csv,noheader,nounits",
    "-lms",
    "250",
]


class Measured(Exception):
    pass


class Window:
    """Takes a run's rows. It lets learning settle for half its `seconds`, and ends the run."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._learning_since = seconds, 0.0
        self._first: dict[str, float] = {}
        self._monitor: Any = None
        self.figures: dict[str, Any] = {}

    def take(self, row: dict[str, float]) -> None:
        now = time.perf_counter()
        if self.figures or not row["learner_steps"]:
            return
        self._learning_since = self._learning_since or now
        if not self._first and now > self._learning_since + self._seconds / 2:
            self._first = row | {"time": now}
            if program := shutil.which("nvidia-smi"):
                self._monitor = subprocess.Popen([program, *UTILISATION], stdout=subprocess.PIPE)
        elif self._first and (span := now - self._first["time"]) > self._seconds:
            rates = {x: (row[x] - self._first[x]) / span for x in ("env_steps", "learner_steps")}
            self.figures = rates | {"busy": self._busy_share()}
            raise Measured

    def _busy_share(self) -> float | None:
        if not self._monitor:
            return None
        self._monitor.terminate()
        percents = [int(word) for word in self._monitor.communicate()[0].split() if word.isdigit()]
        return statistics.fmean(percents) / 100 if percents else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--brief", action="store_true", help="Small enough for a CPU.")
    options = parser.parse_args()
    preset, settings = RUNS[options.run]
    settings = settings | QUICK_START | (BRIEF if options.brief else {})
    start_without_async_dispatch()
    task, window = Task.of(new_config(preset, settings)), Window(1 if options.brief else 12)
    bare = updates_per_second(task, *((1, 0.5) if options.brief else (8, 3)))
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Measured):
        qfleet.train(preset, **settings, run_dir=folder, progress=False, on_metrics=window.take)
    print(json.dumps(window.figures | {"bare": bare, "device": jax.devices()[0].device_kind}))


if __name__ == "__main__":
    main()
