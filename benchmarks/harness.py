"""Runs the `qfleet` command for a benchmark, and stores what was measured."""

import json
import os
import platform
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PYTHON = ROOT / ".venv/bin/python"
LAUNCHPAD_PYTHON = ROOT / ".venvs/launchpad/bin/python"


def train(python: Path, arguments: str, eval_episodes: int = 0) -> dict[str, Any]:
    """A run's summary, with the whole command's time and, if asked, a separate evaluation."""
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = Path(scratch) / "run"
        command = [python, "-m", "qfleet"]
        started = time.perf_counter()
        output_of([*command, "train", *arguments.split(), "--run-dir", run_dir, "--no-progress"])
        seconds = time.perf_counter() - started
        result = json.loads((run_dir / "summary.json").read_text()) | {"command_seconds": seconds}
        if eval_episodes:
            evaluate = [*command, "eval", run_dir, "--json", "--episodes", str(eval_episodes)]
            result["mean_return"] = json.loads(output_of(evaluate))["mean_return"]
        return result


def output_of(command: list[Any]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def versions_in(python: Path) -> dict[str, str]:
    script = (
        "import json, platform; from importlib.metadata import version; "
        "print(json.dumps({'python': platform.python_version()}"
        " | {name: version(name) for name in ('jax', 'gymnasium', 'numpy')}))"
    )
    return json.loads(output_of([python, "-c", script]))


def store(name: str, results: dict[str, Any]) -> None:
    """Replaces these entries in results/NAME.json, and keeps the others."""
    path = ROOT / "benchmarks/results" / f"{name}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    machine = {"system": platform.system(), "arch": platform.machine(), "cores": os.cpu_count()}
    text = json.dumps(stored | {"machine": machine} | results, indent=1)
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")
