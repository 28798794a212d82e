"""From the command to the first update."""

import json
import os
import shutil
import subprocess
import time

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite

# With the command's own setting for the collector, which makes these imports faster too.
IMPORTS = "import gc, os; gc.set_threshold(100_000); import jax, haiku, optax; os._exit(0)"
CACHE = harness.RUNS / "cache"
VARIABLES = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("JAX_", "PYTHONDONTWRITEBYTECODE"))
} | {"XDG_CACHE_HOME": str(CACHE)}


def seconds_to_first_update(seed: int) -> float:
    run_dir = harness.RUNS / "startup"
    shutil.rmtree(run_dir, ignore_errors=True)
    command = [harness.PYTHON, "-m", "qfleet", "train", "cartpole", "--seed", str(seed)]
    command += ["--run-dir", run_dir, "--on-metrics", "benchmarks.probes.first_update:report"]
    started = time.time()
    done = subprocess.run(command, env=VARIABLES, cwd=harness.ROOT, capture_output=True, check=True)
    return json.loads(done.stdout) - started


def measure(seed: int) -> Figures:
    shutil.rmtree(CACHE, ignore_errors=True)
    first, repeated = seconds_to_first_update(seed), seconds_to_first_update(seed + 100)
    started = time.time()
    subprocess.run([harness.PYTHON, "-c", IMPORTS], env=VARIABLES, check=True)
    imports = time.time() - started
    figures = {"first": first, "repeated": repeated, "imports": imports, "own": repeated - imports}
    return figures | {"versions": harness.versions_in(harness.PYTHON)}


def table(results: Results) -> str:
    header = ["First run", "Repeated run", "Of that, JAX, Haiku and Optax", "The rest"]
    names = ("first", "repeated", "imports", "own")
    return tables.markdown(header, [[tables.spread(results["cartpole"][name]) for name in names]])


SUITE = Suite({"cartpole": Contender(measure, "cartpole")}, 5, table)
