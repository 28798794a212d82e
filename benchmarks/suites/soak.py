"""A long run on each engine: its memory throughout, and its speed beside a fresh run's.

It lasts an hour, or `SOAK_MINUTES` if the environment has that variable.

The machine's speed drifts by more than a run's might, so the aged run is not compared with its own
past. It and a fresh one are stopped and continued in turn, with everything else stopped.
"""

import contextlib
import os
import re
import shutil
import signal
import statistics
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks import curves, harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from benchmarks.suites import w1

SETTLED_MINUTE = 10  # Or half-way through a shorter run.
TURNS, SECONDS_PER_TURN = 12, 2.5
_ENDLESS = "--steps 1e10 --eval-every 200000 --eval-episodes 4"
# Ray is timed first, since its nodes take a long stop for a death.
ENGINES = {
    "Ray": (harness.PYTHON, f"{w1.RAY} --step-timeout none"),
    "Launchpad": (harness.LAUNCHPAD_PYTHON, f"{w1.LAUNCHPAD} --step-timeout none"),
    "Local": (harness.PYTHON, w1.LOCAL),
}


class Run:
    def __init__(self, engine: str, age: str, seed: int) -> None:
        python, arguments = ENGINES[engine]
        self._folder = harness.RUNS / "soak" / f"{engine}-{age}"
        shutil.rmtree(self._folder, ignore_errors=True)
        command = [python, "-m", "qfleet", "train", *f"{arguments} {_ENDLESS}".split()]
        command += ["--seed", str(seed), "--run-dir", self._folder, "--progress", "false"]
        self._process = harness.start(command, stdout=subprocess.DEVNULL)

    def last_row(self) -> dict[str, float]:
        if self._process.poll() is not None:
            raise SystemExit(f"The run in {self._folder} has ended by itself.")
        return curves.last_row(self._folder)

    def megabytes(self) -> float:
        """Of all its processes, without mapped files, which come and go with other programs.

        A page that several share, after a fork or in Ray's object store, counts once.
        """
        total = 0
        for process in self._family():
            with contextlib.suppress(OSError):
                sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", sizes)))
        return total * 1024 / 1e6

    def signal_all(self, kind: signal.Signals) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(kind)

    def close(self) -> None:
        if self._process.poll() is None:
            self.signal_all(signal.SIGCONT)
            self._process.terminate()
            self._process.wait()

    def _family(self) -> list[psutil.Process]:
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]


def speeds_in_turn(runs: list[Run]) -> list[float]:
    def take_turns(count: int) -> list[float]:
        for run in runs * count:
            run.signal_all(signal.SIGCONT)
            time.sleep(SECONDS_PER_TURN)
            run.signal_all(signal.SIGSTOP)
        return [run.last_row()["env_steps"] for run in runs]

    runs[-1].signal_all(signal.SIGSTOP)
    before, after = take_turns(1), take_turns(TURNS)
    return [(b - a) / (TURNS * SECONDS_PER_TURN) for a, b in zip(before, after, strict=True)]


def measure(seed: int) -> Figures:
    minutes = os.environ.get("SOAK_MINUTES", "60")
    if not minutes.isdigit() or int(minutes) < 2:
        raise SystemExit(f"SOAK_MINUTES must be a whole number from 2 up, not {minutes!r}.")
    figures: Figures = {engine: {"megabytes": []} for engine in ENGINES}
    with contextlib.ExitStack() as stack:
        aged = {x: stack.enter_context(contextlib.closing(Run(x, "aged", seed))) for x in ENGINES}
        for _ in range(int(minutes)):
            time.sleep(60)
            for engine, run in aged.items():
                figures[engine]["megabytes"].append(round(run.megabytes(), 1))
            print({engine: x["megabytes"][-1] for engine, x in figures.items()}, flush=True)
        for engine, run in aged.items():
            run.signal_all(signal.SIGSTOP)
            figures[engine] |= {x: run.last_row()[x] for x in ("env_steps", "actor_restarts")}
        for engine, run in aged.items():
            with contextlib.closing(Run(engine, "fresh", seed)) as fresh:
                while fresh.last_row().get("learner_steps", 0) < 1000:
                    time.sleep(0.5)
                figures[engine]["speeds"] = speeds_in_turn([run, fresh])
            run.close()
    return figures | {"versions": harness.versions_in(harness.PYTHON)}


def table(results: Results) -> str:
    rows, minutes = [], len(results["all"]["Local"][0]["megabytes"])
    settled = min(SETTLED_MINUTE, minutes // 2)
    window = min(5, (settled + 1) // 2)  # A reading may fall in the middle of a save.
    for engine in reversed(ENGINES):
        [figures] = results["all"][engine]
        sizes, (aged, fresh) = figures["megabytes"], figures["speeds"]
        early, late = (statistics.median(sizes[x - window : x]) for x in (settled, minutes))
        steps = tables.rounded(figures["env_steps"] / 1e6)
        speeds = map(tables.rounded, (fresh, aged, aged / fresh))
        rows.append((engine, steps, f"{early:,.0f}", f"{late:,.0f}", *speeds))
    header = ["Engine", "Million steps", f"MB at minute {settled}", f"At the end, minute {minutes}"]
    return tables.markdown([*header, "Steps/s, fresh", "Aged", "Ratio"], rows)


SUITE = Suite({"all": Contender(measure, "all")}, 1, table)
