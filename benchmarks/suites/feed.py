"""The host's CPU time per update, beside the first release's, with a wait in place of a device."""

import statistics
import subprocess
from functools import partial

from benchmarks import tables
from benchmarks.harness import PYTHON, ROOT, RUNS, probe
from benchmarks.suite import Contender, Figures, Results, Suite

RELEASE = "8616263"
PRESETS = ("atari-rainbow", "atari-btr", "atari-apex")
CORES = 16


def of_release(preset: str, seed: int) -> Figures:
    (source := RUNS / RELEASE).mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE, "qfleet"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    return probe(PYTHON, f"host_cost {preset} --source {source.relative_to(ROOT)}", seed)


CONTENDERS = {}
for preset in PRESETS:
    CONTENDERS[f"{preset}/release"] = Contender(partial(of_release, preset), f"At {RELEASE}")
    for place in ("host", "device"):
        measure = partial(probe, PYTHON, f"host_cost {preset} --frames {place}")
        CONTENDERS[f"{preset}/{place}"] = Contender(measure, f"Frames on the {place}")


def table(results: Results) -> str:
    rows = []
    for key, contender in CONTENDERS.items():
        preset = key.partition("/")[0]
        host, before = (
            statistics.median(results[x]["host_ms"]) for x in (key, f"{preset}/release")
        )
        emulator = statistics.median(results[f"{preset}/release"]["emulator_ms"])
        shares = (f"{(host + extra) / (before + extra):.2f}" for extra in (0, emulator))
        rate = tables.rounded(1000 / (host + emulator / CORES))
        rows.append(
            (f"`{preset}`", contender.label, tables.spread(results[key]["host_ms"]), *shares, rate)
        )
    header = ["Preset", "Version", "CPU ms per update", "Share", "With the emulator"]
    return tables.markdown([*header, f"Updates/s on {CORES} cores (estimate)"], rows)


SUITE = Suite(CONTENDERS, 3, table)
