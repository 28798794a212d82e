"""The most that one table and one variable server can take, at Atari's sizes."""

import argparse
import contextlib
import itertools
import json
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qfleet.actors.variables import pack
from qfleet.agents.assemble import make_algorithm, make_layout
from qfleet.config.settings import Config, LearningSettings
from qfleet.envs.actions import Actions
from qfleet.envs.spec import Field, Spec
from qfleet.launch.isolation import private_folder
from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.transport import UNIX, ManyHosts, OneHost
from qfleet.launch.tables import open_table
from qfleet.learners.variable_server import VariableServer
from qfleet.messages import Snapshot
from qfleet.replay.table import Block, Layout, Table

STACK, N_STEP, BLOCK, BATCH, CAPACITY = 4, 3, 100, 512, 20_000
PARAMS = {"weights": np.ones(3_300_000, np.float32)}  # A dueling Nature CNN has about as many.
EXPONENT, SECONDS = 0.6, 4


def per_second(work: Callable[[], Any], items: int = 1) -> float:
    work()
    started = time.perf_counter()
    for count in itertools.count(1):
        work()
        if (elapsed := time.perf_counter() - started) >= SECONDS:
            return count * items / elapsed
    raise AssertionError


def blocks() -> Iterator[Block]:
    """One endless episode of noise, which nothing on the way can compress."""
    frames = {
        "observation": np.random.default_rng(0).integers(256, size=(BLOCK, 84, 84), dtype="u1")
    }
    fields = {name: np.zeros(BLOCK, np.float32) for name in ("a_tm1", "r_t", "discount_t")}
    for start in itertools.count(0, BLOCK):
        s_t = start + np.arange(BLOCK)[:, None] + np.arange(1 - STACK, 1)
        pointers = {"s_tm1": (s_t - N_STEP).clip(0), "s_t": s_t.clip(0)}
        keep_from = start + BLOCK - STACK - N_STEP
        yield Block(0, start, keep_from, frames, pointers, fields, np.ones(BLOCK))


def layout() -> Layout:
    spec = Spec((Field((), (84, 84), "uint8"),), Actions((), (6,), (0,), "int64"))
    return make_layout(make_algorithm(Config(env="unused", frame_stack=STACK), spec))


def embedded_table() -> Table:
    settings = LearningSettings(max_replay_size=CAPACITY, priority_exponent=EXPONENT)
    return open_table(settings, layout())


def table_rates(table: Table) -> dict[str, float]:
    with contextlib.closing(table):
        stream = blocks()
        return {
            "inserts": per_second(lambda: table.insert(next(stream)), BLOCK),
            "samples": per_second(
                lambda: table.update_priorities(table.sample(BATCH).keys, np.ones(BATCH)), BATCH
            ),
        }


class EverNew:
    def fetch(self, held_version: int) -> Snapshot:
        return Snapshot(held_version + 1, PARAMS)


def on_ray() -> dict[str, float]:
    import ray

    @ray.remote(num_cpus=0, max_concurrency=2)
    class Server:
        def __init__(self) -> None:
            self.table, self.variables = embedded_table(), VariableServer(EverNew(), ray.put)

        def insert(self, block: Block) -> None:
            self.table.insert(block)

        def newest(self) -> Any:
            return self.variables.fetch(-1)

    rates = table_rates(embedded_table())
    ray.init(num_cpus=1, include_dashboard=False)
    server, stream = Server.remote(), blocks()
    return rates | {
        "inserts": per_second(lambda: ray.get(server.insert.remote(next(stream))), BLOCK),
        "fetches": per_second(lambda: ray.get(ray.get(server.newest.remote()).params)),
    }


def on_launchpad(over_tls: bool) -> dict[str, float]:
    from qfleet.launch.launchpad.reverb.server import ReverbTable

    courier = import_launchpad_module("courier")

    def serve(start: Callable[[int], Any], port: int, shares_port: bool) -> tuple[Any, str]:
        folder = stack.enter_context(private_folder())
        network = ManyHosts(folder, b"the benchmark's secret") if over_tls else OneHost(folder)
        address = f"127.0.0.1:{port}" if over_tls else f"{UNIX}{folder}/server"
        return network.serve(start, address, shares_port)[0], network.reach(address)

    def start_courier(port: int) -> Any:
        server = courier.Server(port=port)
        server.Start()
        return server

    with contextlib.ExitStack() as stack:
        table = ReverbTable(layout(), CAPACITY, EXPONENT, serve=lambda x: serve(x, 7701, True))
        rates = table_rates(table)
        server, address = serve(start_courier, 7700, False)
        server.Bind("fetch", VariableServer(EverNew(), pack).fetch)
        client = courier.Client(address)
        return rates | {"fetches": per_second(lambda: pickle.loads(client.fetch(-1).params))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("ray", "launchpad", "tls"))
    parser.add_argument("--seed", help="Unused: every trial does the same.")
    engine = parser.parse_args().engine
    print(json.dumps(on_ray() if engine == "ray" else on_launchpad(engine == "tls")))


if __name__ == "__main__":
    main()
