"""The CPU seconds of each command on little work, and of its Python function. Prints JSON."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import qfleet
from benchmarks.probes.floors import cpu_seconds
from qfleet.cli.compilation_cache import keep_compilations

_TASK = {"env": "CartPole-v1", "steps": 4000}


def calls(folder: Path) -> dict[str, tuple[list[Any], dict[str, Any]]]:
    run = folder / "run"
    return {
        "train": ([], _TASK | {"run_dir": run}),
        "resume": ([run], {"steps": 2 * _TASK["steps"]}),
        "eval": ([run], {}),
        "compare": ([run, "random"], {}),
        "export": ([run], {}),
        "report": ([run], {}),
        "tune": ([], _TASK | {"run_dir": folder / "search", "trials": 2}),
    }


def as_command(name: str, arguments: list[Any], keywords: dict[str, Any]) -> float:
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in keywords.items()]
    before = sum(os.times()[2:4])
    command = [sys.executable, "-m", "qfleet", name, *arguments, *flags]
    subprocess.run(command, check=True, capture_output=True)
    return sum(os.times()[2:4]) - before


def as_function(name: str, arguments: list[Any], keywords: dict[str, Any]) -> float:
    function = getattr(qfleet, "evaluate" if name == "eval" else name)
    return cpu_seconds(functools.partial(function, *arguments, **keywords))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    _TASK["seed"] = parser.parse_args().seed
    keep_compilations()
    rounds = []
    for way in (as_function, as_command, as_function):  # The first imports, and fills the cache.
        with tempfile.TemporaryDirectory() as folder:
            rounds.append({x: way(x, *call) for x, call in calls(Path(folder)).items()})
    print(json.dumps({name: [rounds[1][name], rounds[2][name]] for name in rounds[0]}))


if __name__ == "__main__":
    main()
