"""A job shop in SimPy, its dispatching rule, and the ten lines with which qfleet learns a policy.

Two machines share a queue of jobs from three families. A change of family takes a setup, and a job
costs its weight for each unit of time that it is late.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import simpy

import qfleet

MEAN_WORK, SETUP, MACHINES, LOAD = 10.0, 4.0, 2, 0.9


@dataclass
class Job:
    """An order."""

    work: float
    due: float
    weight: int
    family: int


class Shop:
    """The model. A free machine calls `pick(queue, family, now)` if several jobs wait."""

    def __init__(self, pick: Callable[..., int], seed: int, jobs: int, backlog: int) -> None:
        self.pick, self.sim, self.cost = pick, simpy.Environment(), 0.0
        self.queue: list[Job] = []
        self.running: list[Job] = []
        self.waiting = simpy.Container(self.sim)
        self.sim.process(self.source(random.Random(seed), jobs, backlog))
        for _ in range(MACHINES):
            self.sim.process(self.machine())

    def source(self, rng: random.Random, jobs: int, backlog: int) -> Iterator[simpy.Event]:
        for number in range(jobs):
            if number >= backlog:
                yield self.sim.timeout(rng.expovariate(LOAD * MACHINES / MEAN_WORK))
            work = rng.uniform(1, 19)
            due = self.sim.now + work + rng.uniform(0, 60)
            self.queue.append(Job(work, due, rng.choice([1, 1, 2, 4]), rng.randrange(3)))
            self.waiting.put(1)

    def machine(self) -> Iterator[simpy.Event]:
        family = 0
        while True:
            yield self.waiting.get(1)
            place = self.pick(self.queue, family, self.sim.now) if len(self.queue) > 1 else 0
            self.running.append(job := self.queue.pop(place))
            yield self.sim.timeout(job.work + SETUP * (job.family != family))
            self.running.remove(job)
            family = job.family
            self.cost += job.weight * max(0.0, self.sim.now - job.due)


@qfleet.simulation
def dispatching(agent: Any, seed: int, jobs: int = 60, backlog: int = 8) -> None:
    """One run of the shop, in which the agent picks each job."""

    def pick(queue: list[Job], family: int, now: float) -> int:
        late = sum(job.weight * max(0, now - job.due) for job in shop.queue + shop.running)
        agent.reward(-(shop.cost + late) - agent.earned, time=now)  # Costs, as they accrue.
        rows = [(x.work, x.due - x.work - now, x.weight, x.family != family) for x in queue]
        return agent.choose(rows, time=now)

    shop = Shop(pick, seed, jobs, backlog)
    shop.sim.run()
    agent.reward(-shop.cost - agent.earned, time=shop.sim.now)


def atcs(decision: dict[str, Any]) -> int:
    """Apparent tardiness cost with setups (Lee, Bhaskaran and Pinedo, 1997)."""
    work, slack, weight, needs_setup = decision["options"].T
    return int(np.argmax(weight / work * np.exp(-slack.clip(0) / (2 * MEAN_WORK) - needs_setup)))
