"""Writes a large log with its rows shuffled, and measures loading it and training on it."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

NUMBERS, LENGTH, ROWS_AT_ONCE = 8, 50, 500_000


def write(path: Path, rows: int, seed: int) -> None:
    import pyarrow as pa
    import pyarrow.csv

    random = np.random.default_rng(seed)
    with path.open("wb") as file:
        for places in np.array_split(random.permutation(rows), rows // ROWS_AT_ONCE):
            count = len(places)
            columns = {"episode": places // LENGTH, "step": places % LENGTH}
            columns |= {f"x{index}": random.normal(size=count) for index in range(NUMBERS)}
            columns["plan"] = random.choice(["free", "silver", "gold"], count)
            columns["action"] = random.choice(["wait", "mail", "call"], count)
            options = pyarrow.csv.WriteOptions(include_header=not file.tell())
            table = pa.table(columns | {"reward": random.normal(size=count)})
            pyarrow.csv.write_csv(table, file, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder) / "log.csv", options.rows, options.seed)
        command = [sys.executable, "-m", "qfleet", "train", "--data", path, "--steps", "2000"]
        started = time.perf_counter()
        with subprocess.Popen(
            [*command, "--run-dir", f"{folder}/run"], stderr=subprocess.PIPE, text=True
        ) as process:
            assert process.stderr
            next(line for line in process.stderr if "The log has" in line)
            seconds = time.perf_counter() - started
            errors = process.stderr.read()
        assert process.returncode == 0, errors
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        print(json.dumps({"seconds": seconds, "gb": peak / 1e9, "file": path.stat().st_size / 1e9}))


if __name__ == "__main__":
    main()
