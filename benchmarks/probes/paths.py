"""The CPU time of what users do at the defaults, each beside its floor. Prints JSON.

A figure leaves out the start, which commands.py times apart.
"""

import argparse
import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow.csv

import qfleet
from benchmarks.probes import floors
from benchmarks.probes.floors import cpu_seconds
from benchmarks.simulators import sized
from examples.shop import dispatching
from qfleet.cli.compilation_cache import keep_compilations

Pair = tuple[float, float]  # Microseconds, and their floor.
_SETTLING, _WINDOW = 1.5, 2.5  # CPU seconds.
_CALLS = 1000


def _game(size: int) -> Any:
    from pettingzoo.classic import connect_four_v3, tictactoe_v3

    return {9: tictactoe_v3, 42: connect_four_v3}[size].env()


def _shop(size: int) -> Any:
    return dispatching(jobs=size)


ENVIRONMENTS: dict[str, Callable[[int], Any]] = {
    "vector": sized.Vector,
    "states": sized.States,
    "image": sized.Image,
    "candidates": sized.Candidates,
    "simulation": _shop,
    "game": _game,
}


class Window:
    """Takes a run's rows of metrics, and stops it after a few seconds of its steady state."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self.span: np.ndarray | None = None  # CPU seconds, steps and updates.

    def __call__(self, row: dict[str, float]) -> None:
        if not row["learner_steps"]:
            return
        self._rows.append(np.array([time.process_time(), row["env_steps"], row["learner_steps"]]))
        settled = [x for x in self._rows if x[0] > self._rows[0][0] + _SETTLING] or self._rows
        if self.span is None or self.span[0] < _WINDOW:
            self.span = settled[-1] - settled[0]
        if self.span[0] >= _WINDOW:
            raise qfleet.StopTraining


def training(train: Callable[..., Any], step: float, updates_before: int = 0) -> tuple[Any, Pair]:
    """The result, and what a step costs. Its floor is the simulator's and the updates'."""
    window = Window()
    with floors.counted_updates() as in_all:
        result = train(on_metrics=window, progress=False)
    assert window.span is not None
    seconds, steps, updates = window.span
    per_update = in_all() / (result.summary["learner_steps"] - updates_before)
    floor = steps * step + updates * per_update * floors.seconds_per_multiplication()
    return result, (1e6 * seconds / steps, 1e6 * floor / steps)


def per_episode(play: Callable[[int], object], floor: float) -> Pair:
    """What further episodes add to a call, once it has been made before."""
    few, many = 50, max(200, min(2000, round(0.2 / floor)))
    play(few)
    added = cpu_seconds(lambda: play(many)) - cpu_seconds(lambda: play(few))
    return 1e6 * added / (many - few), 1e6 * floor


def calling(result: Any, env: Any) -> Pair:
    """A loaded policy's call, beside that of its ONNX file."""
    first = env.reset(seed=0)
    observation = first[0] if first else env.last()[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(qfleet.export(result), options)
    inputs = {}
    for port in session.get_inputs():
        key = port.name.removeprefix("observation/")
        value = observation[key] if isinstance(observation, dict) else observation
        kind = {"tensor(float)": "float32"}.get(port.type, port.type[len("tensor(") : -1])
        inputs[port.name] = np.asarray(value, kind)[None]
    policy = qfleet.load(result.run_dir)
    policy(observation)
    calls = (lambda: policy(observation), lambda: session.run(["action"], inputs))
    ours, theirs = (cpu_seconds(lambda x=x: [x() for _ in range(_CALLS)]) for x in calls)
    return 1e6 * ours / _CALLS, 1e6 * theirs / _CALLS


def on_environment(make: Callable[[], Any], agent: str | None, **common: Any) -> dict[str, Pair]:
    """With an `agent`, only its training is timed."""
    with contextlib.closing(make()) as env:
        bare = floors.bare_play(env)
    settings = common | ({"agent": agent} if agent else {})
    result, train = training(functools.partial(qfleet.train, env=make, **settings), bare.step)
    if agent:
        return {"train": train}
    again = functools.partial(qfleet.resume, result)
    result, resume = training(again, bare.step, result.summary["learner_steps"])
    with contextlib.closing(make()) as env:
        return {
            "train": train,
            "resume": resume,
            "eval": per_episode(lambda x: qfleet.evaluate(result, episodes=x), bare.episode),
            "compare": per_episode(
                lambda x: qfleet.compare(result, "random", episodes=x), 2 * bare.episode
            ),
            "call": calling(result, env),
        }


def on_log(rows: int, agent: str | None, run_dir: Path, seed: int) -> dict[str, Pair]:
    sized.write_log(log := run_dir.with_suffix(".csv"), rows)
    settings = {"data": log, "run_dir": run_dir, "seed": seed} | ({"agent": agent} if agent else {})
    result, train = training(functools.partial(qfleet.train, **settings), 0)
    if agent:
        return {"train": train}
    reading = 1e6 * cpu_seconds(lambda: pyarrow.csv.read_csv(log)) / rows
    paths = {
        "read": lambda: qfleet.train(data=log, dry_run=True),
        "eval": lambda: qfleet.evaluate(result, data=log),
    }
    return {"train": train} | {x: (1e6 * cpu_seconds(f) / rows, reading) for x, f in paths.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=[*ENVIRONMENTS, "log"])
    parser.add_argument("size", type=int)
    parser.add_argument("--agent")
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    keep_compilations()  # As the command does.
    with tempfile.TemporaryDirectory() as folder:
        common = {"run_dir": Path(folder, "run"), "seed": options.seed}
        if options.kind == "log":
            figures = on_log(options.size, options.agent, **common)
        else:
            make = functools.partial(ENVIRONMENTS[options.kind], options.size)
            figures = on_environment(make, options.agent, **common)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
