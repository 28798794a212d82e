"""Runs the `qfleet` command for a benchmark, and stores what was measured."""

import json
import os
import platform
import secrets
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RUNS = ROOT / "runs/benchmarks"
PYTHON = ROOT / ".venv/bin/python"
LAUNCHPAD_PYTHON = ROOT / ".venvs/launchpad/bin/python"


def train(python: Path, arguments: str, run_dir: Path) -> dict[str, Any]:
    """Replaces the run in `run_dir`. Gives its summary, and the whole command's time."""
    shutil.rmtree(run_dir, ignore_errors=True)
    command = [python, "-m", "qfleet", "train", *arguments.split(), "--run-dir", run_dir]
    started = time.perf_counter()
    output_of(command)
    seconds = time.perf_counter() - started
    return json.loads((run_dir / "summary.json").read_text()) | {"command_seconds": seconds}


def output_of(command: list[Any]) -> str:
    """Runs it with no network but a loopback, and with no token left in ~/.ray."""
    variables = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    offline = [ROOT / "scripts/offline", *command]
    done = subprocess.run(offline, capture_output=True, text=True, cwd=ROOT, env=variables)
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
