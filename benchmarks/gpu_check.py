"""Checks the learner on an accelerator against the CPU, and times whole runs, in eight minutes.

It needs no network and no installed qfleet: what the machine lacks can be brought along in
.wheels/ (`make gpu-wheels`).
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TOLERANCE = 0.02  # Accelerators multiply at reduced precision by default.
SOLVED = 475
PATIENCE = 470  # Seconds, for everything.
RUNS = ("atari-rainbow", "atari-btr", "r2d2")
STEPS_IN_200M_FRAMES = 50_000_000


def measure(
    site: str, deadline: float, probe: str, *arguments: str, **variables: str
) -> dict[str, Any]:
    """In a process of its own, since JAX chooses its platform once."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), site])} | variables
    command = [sys.executable, "-m", f"benchmarks.probes.{probe}", *arguments]
    try:
        output = subprocess.check_output(command, env=env, timeout=deadline - time.monotonic())
    except subprocess.SubprocessError as error:
        raise SystemExit(f"FAILED: {error}") from None
    return json.loads(output.splitlines()[-1])


def describe(name: str, run: dict[str, Any]) -> str:
    busy = "unknown" if run["busy"] is None else f"{run['busy']:.0%}"
    return (
        f"{name} on {run['device']}: {run['env_steps']:,.0f} steps/s, and "
        f"{run['learner_steps']:,.1f} updates/s, which is {run['learner_steps'] / run['bare']:.0%} "
        f"of the bare loop's {run['bare']:,.1f}. The device's busy share is {busy}. "
        f"200M frames would take {STEPS_IN_200M_FRAMES / run['env_steps'] / 3600:.1f} h."
    )


def faults(device: dict[str, Any], cpu: dict[str, Any]) -> list[str]:
    found = []
    if device["learner_platform"] != device["default_platform"]:
        found.append("the learner's parameters are not on the accelerator")
    if device["actor_platform"] != "cpu":
        found.append("an actor's parameters are not on the CPU")
    for agent, losses in device["losses"].items():
        pairs = zip(losses, cpu["losses"][agent], strict=True)
        tolerance = TOLERANCE * (3 if "bfloat16" in agent else 1)
        if not all(abs(ours / reference - 1) <= tolerance for ours, reference in pairs):
            found.append(f"{agent}'s losses are {losses}, but on the CPU {cpu['losses'][agent]}")
    if "not_checked" in device:
        found.append(f"could not check {device['not_checked']}")
    found += [
        f"{agent} scored {score:.0f} on CartPole"
        for agent, score in device["scores"].items()
        if score < SOLVED
    ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="Runs briefly, even on a CPU.")
    rehearse = parser.parse_args().rehearse
    deadline = time.monotonic() + PATIENCE
    with tempfile.TemporaryDirectory() as site:
        if wheels := sorted(ROOT.glob(".wheels/*.whl")):
            install = ["install", "--quiet", "--no-index", "--no-deps", "--target", site]
            subprocess.run([sys.executable, "-m", "pip", *install, *wheels], check=True)
        is_cpu = "import jax; raise SystemExit(jax.default_backend() == 'cpu')"
        if not rehearse and subprocess.run([sys.executable, "-c", is_cpu]).returncode:
            raise SystemExit(
                'JAX sees no accelerator. Install one\'s plugin: pip install ".[cuda]"'
            )
        probe, runs = functools.partial(measure, site, deadline), {}
        options = ["--brief"] if rehearse else []
        for name in RUNS:
            runs[name] = probe("training_on_device", name, *options)
            print(describe(name, runs[name]), flush=True)
        device = probe("learner_on_device", *options or ["--train"])
        cpu = probe("learner_on_device", *options, JAX_PLATFORMS="cpu")

    print(f"Samples/s through table and learner on {device['device']}, and on the CPU:")
    for name, speed in device["speeds"].items():
        reference = cpu["speeds"][name]
        print(f"  {name:42}{speed:12,.0f}{reference:12,.0f}{speed / reference:8.1f}x")
    print(json.dumps({"runs": runs, "device": device, "cpu": cpu}))
    if found := faults(device, cpu):
        raise SystemExit("FAILED: " + "; ".join(found))
    print("Passed.")


if __name__ == "__main__":
    main()
