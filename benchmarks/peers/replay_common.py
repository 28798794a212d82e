"""One round of prioritised replay, and how it is timed on a full table."""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import numpy as np

ADDED, DRAWN, OBSERVATION_SIZE = 32, 256, 4
PRIORITY_EXPONENT, IMPORTANCE_EXPONENT = 0.6, 0.4
FILLED_AT_ONCE = 2**15
SECONDS = 2.0


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--items", type=int, default=2**20, help=f"a multiple of {FILLED_AT_ONCE}")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def observations(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.random((*shape, OBSERVATION_SIZE), np.float32)


def importance_weights(probabilities: Any) -> Any:
    return (probabilities.min() / probabilities) ** IMPORTANCE_EXPONENT


def time_and_report(run_round: Callable[[], object], packages: Sequence[str]) -> None:
    for _ in range(100):
        run_round()
    rounds, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SECONDS:
        run_round()
        rounds += 1
    versions = {package: metadata.version(package) for package in packages}
    print(json.dumps({"microseconds": 1e6 * elapsed / rounds, "versions": versions}))
