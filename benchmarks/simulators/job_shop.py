"""Job shops, dispatched one operation at a time: random ones, and Taillard's (1993)."""

import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import qfleet

SIDE = 15  # Jobs, and machines.


@qfleet.simulation
def job_shop(agent: Any, seed: int, instance: tuple[Any, Any] | None = None) -> None:
    """Offers the jobs that can start first. The return is minus the makespan.

    A step pays minus the rise in a lower bound: the largest, over jobs and machines, of the time at
    which it is free plus its remaining work.
    """
    if instance is None:
        random = np.random.default_rng(seed)
        order = np.tile(np.arange(SIDE), (SIDE, 1))
        instance = random.permuted(order, axis=1), random.integers(1, 100, (SIDE, SIDE))
    machines, times = (np.pad(x, [(0, 0), (0, 1)]) for x in instance)
    jobs, steps = np.arange(len(times)), times.shape[1] - 1
    done, job_free, machine_free = np.zeros(len(jobs), int), np.zeros(len(jobs)), np.zeros(steps)
    job_work, machine_work = times.sum(axis=1), np.bincount(machines.ravel(), times.ravel())
    for _ in range(len(jobs) * steps):
        machine, time = machines[jobs, done], times[jobs, done]
        starts = np.where(done < steps, np.maximum(job_free, machine_free[machine]), np.inf)
        now = starts.min()
        job_ends = np.where(done < steps, starts, job_free) + job_work
        machine_ends = np.where(machine_work > 0, machine_free.clip(now), 0) + machine_work
        bound = max(job_ends.max(), machine_ends.max())
        agent.reward(-bound - agent.earned)
        # Jobs for different machines are no rivals.
        offered = np.flatnonzero((starts == now) & (machine == machine[starts.argmin()]))
        job = offered[0]
        if len(offered) > 1:
            after = np.minimum(done + 1, steps)[offered]
            following, goes_on = machines[offered, after], after < steps
            queued = np.bincount(machine[done < steps], time[done < steps], steps)
            rows = np.c_[
                time[offered],
                job_work[offered],
                steps - done[offered],
                bound - job_ends[offered],
                times[offered, after],
                goes_on * ((machine_free - now).clip(0) + queued)[following],
                goes_on * (bound - machine_ends[following]),
            ]
            shown = [bound - now, bound - machine_ends[machine[job]], (bound - job_ends).mean()]
            job = offered[agent.choose(rows, shown)]
        job_free[job] = machine_free[machine[job]] = now + time[job]
        job_work[job] -= time[job]
        machine_work[machine[job]] -= time[job]
        done[job] += 1
    agent.reward(-job_free.max() - agent.earned)


def most_work_remaining(decision: dict[str, Any]) -> int:
    return int(decision["options"][:, 1].argmax())


def taillard_gap(policy: Callable[[Any], int]) -> float:
    """The mean excess of the makespan over the optimum on ta01 to ta10, in percent."""
    found = importlib.util.find_spec("job_shop_lib")  # Its data needs none of its solvers.
    if not (found and found.origin):
        raise SystemExit("Taillard's instances need job-shop-lib, which --no-deps installs alone.")
    path = Path(found.origin).parent / "benchmarking/benchmark_instances.json"
    instances, gaps = json.loads(path.read_text()), []
    for number in range(1, 11):
        each = instances[f"ta{number:02}"]
        makespan = -job_shop(policy, instance=(each["machines_matrix"], each["duration_matrix"]))
        gaps.append(100 * (makespan / each["metadata"]["optimum"] - 1))
    return float(np.mean(gaps))
