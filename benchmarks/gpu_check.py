"""Checks the learner on an accelerator against the CPU, and times both. Takes a few minutes.

It needs no network and no installed qfleet: what the machine lacks can be brought along in
.wheels/ (`make gpu-wheels`).
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TOLERANCE = 0.02  # Accelerators multiply at reduced precision by default.
SOLVED = 475


def measure(search_path: list[str], arguments: list[str], **variables: str) -> dict[str, Any]:
    """In a process of its own, since JAX chooses its platform once."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)} | variables
    command = [sys.executable, "-m", "benchmarks.probes.learner_on_device", *arguments]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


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
    with tempfile.TemporaryDirectory() as site:
        if wheels := sorted(ROOT.glob(".wheels/*.whl")):
            install = ["install", "--quiet", "--no-index", "--no-deps", "--target", site]
            subprocess.run([sys.executable, "-m", "pip", *install, *wheels], check=True)
        options = ["--brief"] if rehearse else []
        device = measure([str(ROOT), site], options or ["--train"])
        if device["default_platform"] == "cpu" and not rehearse:
            raise SystemExit(
                'JAX sees no accelerator. Install one\'s plugin: pip install ".[cuda]"'
            )
        cpu = measure([str(ROOT), site], options, JAX_PLATFORMS="cpu")

    print(f"Samples/s through table and learner on {device['device']}, and on the CPU:")
    for name, speed in device["speeds"].items():
        reference = cpu["speeds"][name]
        print(f"  {name:42}{speed:12,.0f}{reference:12,.0f}{speed / reference:8.1f}x")
    print(json.dumps({"device": device, "cpu": cpu}))
    if found := faults(device, cpu):
        raise SystemExit("FAILED: " + "; ".join(found))
    print("Passed.")


if __name__ == "__main__":
    main()
