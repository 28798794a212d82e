"""Every agent and every command at its defaults, on each kind of task, beside its floor."""

from functools import partial

from benchmarks import harness, tables
from benchmarks.suite import Contender, Results, Suite
from qfleet.agents.registry import AGENTS, FOR_SINGLE_DECISIONS, OFFLINE

_SIZES = {
    "vector": ("{:,} numbers", 20, 200),
    "states": ("One of {:,} states", 10_000, 100_000),
    "image": ("An image of {:,} numbers", 400, 4096),
    "candidates": ("{:,} candidates", 10, 100),
    "simulation": ("The shop, with {:,} jobs", 60, 600),
    "game": ("A game on {:,} squares", 9, 42),
    "log": ("A log of {:,} rows", 20_000, 200_000),
}
_PATHS = {
    "train": "`train`, a step",
    "resume": "`resume`, a step",
    "eval": "`eval`, an episode or a row",
    "compare": "`compare`, an episode",
    "call": "A call",
    "read": "Reading, a row",
}
_UNTIMED = ("dqfd", FOR_SINGLE_DECISIONS)  # One is dqn with demonstrations; one has no updates.


def _probe(arguments: str, label: str) -> Contender:
    return Contender(partial(harness.probe, harness.PYTHON, arguments), label)


def _beside_floor(cost: float, floor: float) -> str:
    return f"{tables.rounded(cost)} ({cost / floor:.1f}x)"


def table(results: Results) -> str:
    rows = [
        [
            x.label,
            *(_beside_floor(*results[key][p][0]) if p in results[key] else "" for p in _PATHS),
        ]
        for key, x in BY_TASK.contenders.items()
    ]
    return tables.markdown(["CPU microseconds", *_PATHS.values()], rows)


def agents_table(results: Results) -> str:
    rows = []
    for agent, contender in BY_AGENT.contenders.items():
        [(cost, floor)] = results[agent]["train"]
        [(usual, _)] = results[OFFLINE[0] if agent in OFFLINE else "dqn"]["train"]
        rows.append([contender.label, _beside_floor(cost, floor), f"{cost / usual:.1f}x"])
    return tables.markdown(["Agent", "CPU microseconds a step", "Of the default agent's"], rows)


def commands_table(results: Results) -> str:
    figures = {x: each[0] for x, each in results["commands"].items() if isinstance(each, list)}
    rows = [[f"`{name}`", *map(tables.rounded, pair)] for name, pair in figures.items()]
    return tables.markdown(["CPU seconds", "The command", "Its function, called again"], rows)


BY_TASK = Suite(
    {
        f"{kind}-{size}": _probe(f"paths {kind} {size}", label.format(size))
        for kind, (label, *sizes) in _SIZES.items()
        for size in sizes
    },
    1,
    table,
)
BY_AGENT = Suite(
    {
        x: _probe(f"paths {'log 20000' if x in OFFLINE else 'vector 3'} --agent {x}", f"`{x}`")
        for x in AGENTS
        if x not in _UNTIMED
    },
    1,
    agents_table,
)
COMMANDS = Suite({"commands": _probe("commands", "")}, 1, commands_table)
