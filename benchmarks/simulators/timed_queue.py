"""A queue whose decisions come at uneven times, and whose best rate is known exactly."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

import qfleet

ARRIVAL_RATE, ROOM, FEE, HOLDING_COST = 1.0, 12, 10.0, 1.0  # A day.
SPEEDS, SPEED_COSTS = np.array([0.6, 1.2, 2.0, 3.5]), np.array([0.0, 1.5, 5.0, 14.0])


@qfleet.simulation
def timed_queue(agent: Any, seed: int, day: float = 1.0) -> None:
    """At each arrival and departure, picks the server's speed. `day` is a day in units of time."""
    rng, jobs, now = random.Random(seed), 0, 0.0
    while True:
        speed = agent.choose(len(SPEEDS), jobs, time=now * day)
        arrivals, departures = _rates(jobs, speed)
        lasted = rng.expovariate(arrivals + departures)
        now += lasted
        agent.reward(-lasted * (HOLDING_COST * jobs + SPEED_COSTS[speed]), time=now * day)
        if rng.random() < arrivals / (arrivals + departures):
            jobs += 1
        else:
            jobs -= 1
            agent.reward(FEE)


def _rates(jobs: int, speed: int) -> tuple[float, float]:
    return ARRIVAL_RATE * (jobs < ROOM), SPEEDS[speed] * (jobs > 0)


def _reward_rate(jobs: int, speed: int) -> float:
    return FEE * _rates(jobs, speed)[1] - HOLDING_COST * jobs - SPEED_COSTS[speed]


def rate_of(policy: Callable[[Any], int]) -> float:
    """The reward per day, by the balance of a birth-and-death chain."""
    options = np.arange(len(SPEEDS))[:, None]
    speeds = [policy({"options": options, "observation": jobs}) for jobs in range(ROOM + 1)]
    shares = np.cumprod([1, *(ARRIVAL_RATE / SPEEDS[speeds[1:]])])
    return float(shares @ list(map(_reward_rate, range(ROOM + 1), speeds)) / shares.sum())


def best_rate() -> float:
    """By the linear program over the shares of time spent in each state at each speed."""
    pairs = list(np.ndindex(ROOM + 1, len(SPEEDS)))
    flows = np.zeros((ROOM + 1, len(pairs)))  # Across the cut above each number of jobs.
    for column, (jobs, speed) in enumerate(pairs):
        arrivals, departures = _rates(jobs, speed)
        flows[jobs, column] += arrivals
        flows[jobs - 1, column] -= departures
    flows[ROOM] = 1  # No cut lies above the last, so that row makes the shares sum to 1.
    costs = [-_reward_rate(*pair) for pair in pairs]
    return float(-optimize.linprog(costs, A_eq=flows, b_eq=np.eye(ROOM + 1)[ROOM]).fun)
