"""Light clients that fetch Ape-X's parameters at Ape-X's rate, as actors of `qfleet node` do.

A host is a process with a cache of its own and a thread for each client. It reaches the learner
over TCP, with a secret.
"""

import argparse
import json
import multiprocessing
import pickle
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.actors.variables import VariableCache, pack
from qfleet.launch.isolation import private_folder
from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.transport import ManyHosts
from qfleet.messages import Snapshot

courier = import_launchpad_module("courier")

ADDRESS, SECRET = "127.0.0.1:7700", b"the benchmark's secret"
SECONDS_PER_BLOCK = 360 / 130  # Ape-X's 360 actors make 130 blocks a second.
VERSIONS_PER_SECOND = 20
WARM_UP, SECONDS = 8, 5 * SECONDS_PER_BLOCK


def version_now() -> int:
    return int(time.time() * VERSIONS_PER_SECOND)


class Learner:
    def __init__(self) -> None:
        self._params = {"weights": np.ones(3_300_000, np.float32)}

    def fetch(self, held_version: int) -> Snapshot | None:
        return None if (now := version_now()) == held_version else Snapshot(now, self._params)


class Uncached:
    def __init__(self, server: Any) -> None:
        self._server = server

    def fetch(self, held_version: int) -> Snapshot | None:
        packed = self._server.fetch(held_version)
        return packed and Snapshot(packed.version, pickle.loads(packed.params))


def fetch_on_schedule(source: Any, start: float) -> list[float]:
    """For each fetch that ended within the timed span, the age of what it gave, in seconds."""
    ages, held = [], -1
    due = start - WARM_UP + random.uniform(0, SECONDS_PER_BLOCK)
    while max(due, time.time()) < start + SECONDS:
        time.sleep(max(0, due - time.time()))
        held, due = source.fetch(held).version, due + SECONDS_PER_BLOCK
        if start <= time.time() < start + SECONDS:
            ages.append((version_now() - held) / VERSIONS_PER_SECOND)
    return ages


def host(clients: int, is_cached: bool, start: float) -> list[float]:
    with private_folder() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as cache:
        server = courier.Client(ManyHosts(folder, SECRET).reach(ADDRESS))
        sources = [
            VariableCache(server, "boot", Path(cache)) if is_cached else Uncached(server)
            for _ in range(clients)
        ]
        with ThreadPoolExecutor(clients) as pool:
            ages = pool.map(fetch_on_schedule, sources, [start] * clients)
            return [age for own in ages for age in own]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", type=int)
    parser.add_argument("clients", type=int)
    parser.add_argument("--uncached", action="store_true")
    parser.add_argument("--seed", help="Unused.")
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(options.hosts) as hosts, private_folder() as own:
        from qfleet.learners.variable_server import VariableServer  # Hosts need no JAX.

        variables, sent = VariableServer(Learner(), pack), []

        def fetch(held_version: int) -> Snapshot | None:
            if packed := variables.fetch(held_version):
                sent.append(time.time())
            return packed

        def serve(port: int) -> Any:
            server = courier.Server(port=port)
            server.Start()
            return server

        server = ManyHosts(own, SECRET).serve(serve, ADDRESS)[0]
        server.Bind("fetch", fetch)
        start = time.time() + WARM_UP
        work = [(options.clients // options.hosts, not options.uncached, start)] * options.hosts
        pending = hosts.starmap_async(host, work, chunksize=1)
        time.sleep(start - time.time())
        before = time.process_time()
        time.sleep(SECONDS)
        cores = (time.process_time() - before) / SECONDS
        ages = [age for own_ages in pending.get() for age in own_ages]
        server.Stop()
    figures = {
        "fetches": len(ages) / SECONDS,
        "sent": sum(start <= when < start + SECONDS for when in sent) / SECONDS,
        "cores": cores,
        "age": statistics.fmean(ages),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
