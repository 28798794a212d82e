"""Four problems with limits, and their exact constrained optima. Defaults follow the first two."""

import abc
import functools
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from scipy import optimize, sparse

from benchmarks.operations.exact import Model
from benchmarks.operations.problem import Problem, State, binomial, jointly, poisson
from qfleet.config.measures import Limit

Event = tuple[float, State | None, float, dict[str, float]]  # An outcome, and its info.


class LimitedProblem(Problem):
    """A problem whose steps give an info, on which it has `limits`. Its rule keeps them."""

    limits: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def events(self, state: State, action: int) -> Iterator[Event]: ...

    def outcomes(self, state: State, action: int) -> Iterator[Any]:
        return self.events(state, action)


class ServiceLevel(LimitedProblem):
    """The least stock on the shelf that loses 2% of demand, where orders take two days."""

    label, limits = "Stock, with a service level", ("lost/demand<=0.02",)
    rule_grid: ClassVar = {"level": range(18, 28), "cap": range(5, 16)}
    start, highest, actions, is_endless = (5, 5), (60, 15), 16, True

    def events(self, state: State, action: int) -> Iterator[Event]:
        stock, arriving = state
        for demand, chance in enumerate(poisson(5, 22)):
            left, lost = max(stock - demand, 0), max(demand - stock, 0)
            yield (
                chance,
                (min(left + arriving, 60), action),
                -left,
                {"lost": lost, "demand": demand},
            )

    @classmethod
    def rule(cls, observation: Any, level: int = 21, cap: int = 7) -> int:
        return int(min(max(level - sum(observation), 0), cap))


class Staffing(LimitedProblem):
    """The cheapest crews that keep two callers waiting, through quiet and busy spells.

    It shows the queue and the spell. The action is the servers, each dearer than the last.
    """

    label, limits = "Staffing, with a mean queue", ("waiting<=2",)
    rule_grid: ClassVar = {
        "base": [x / 4 for x in range(-4, 9)],
        "per_caller": [x / 10 for x in range(1, 11)],
        "per_spell": [x / 4 for x in range(7)],
    }
    arrival_rates, service_chance, room = (0.6, 1.2, 2.0), 0.5, 30
    start, highest, actions, is_endless = (0, 1), (room, 2), 9, True

    def events(self, state: State, action: int) -> Iterator[Event]:
        queue, spell = state
        draws = poisson(self.arrival_rates[spell], 7), binomial(action, self.service_chance)
        for chance, (arrivals, served, turn) in jointly(*map(tuple, draws), (0.05, 0.9, 0.05)):
            waiting = min(max(queue + arrivals - served, 0), self.room)
            following = waiting, min(max(spell + turn - 1, 0), 2)
            yield chance, following, -action * (1 + action / 8), {"waiting": waiting}

    @classmethod
    def rule(
        cls, observation: Any, base: float = 0.25, per_caller: float = 0.7, per_spell: float = 1
    ) -> int:
        queue, spell = observation
        return min(max(round(base + per_caller * queue + per_spell * spell), 0), cls.actions - 1)


class Upkeep(LimitedProblem):
    """The least spent on three wearing parts, with few failures and few visits of the crew.

    It shows each part's wear. The action's bits say which parts to replace.
    """

    label, limits = "Upkeep, with two limits", ("failed<=0.02", "visits<=0.18")
    rule_grid: ClassVar = {
        "must": range(5, 11),
        "may": range(2, 9),
        "ahead": (0, 0.5, 1, 1.5, 2, 3),
    }
    rates, part_costs, failed = (0.4, 0.6, 0.9), (20, 15, 10), 8
    start, highest, actions, is_endless = (0, 0, 0), (failed,) * 3, 8, True
    _wear = jointly(*(binomial(2, rate / 2) for rate in rates))

    def events(self, state: State, action: int) -> Iterator[Event]:
        replaced = [part for part in range(3) if action >> part & 1]
        cost = sum(self.part_costs[part] for part in replaced)
        kept = [0 if part in replaced else wear for part, wear in enumerate(state)]
        for chance, added in self._wear:
            worn = tuple([min(x + more, self.failed) for x, more in zip(kept, added, strict=True)])
            yield chance, worn, -cost, {"failed": worn.count(self.failed), "visits": action > 0}

    @classmethod
    def rule(cls, observation: Any, must: int = 7, may: int = 5, ahead: float = 1.5) -> int:
        expected = [x + ahead * rate for x, rate in zip(observation, cls.rates, strict=True)]
        if max(expected) < must:
            return 0
        return sum(1 << part for part, wear in enumerate(expected) if wear >= may)


class Deadline(LimitedProblem):
    """The cheapest shifts that finish an order of 30 within 12 days, nine times in ten.

    It shows the days and the units left. The action is the units begun, of which 60% come out well.
    """

    label, limits = "An order, with a deadline", ("late<=0.1",)
    rule_grid: ClassVar = {
        "pace": [x / 20 for x in range(24, 45)],
        "spare": [x / 2 for x in range(7)],
    }
    start, highest, actions = (12, 30), (12, 30), 10

    def events(self, state: State, action: int) -> Iterator[Event]:
        days, units = state
        for made, chance in enumerate(binomial(action, 0.6)):
            left = max(units - made, 0)
            following = (days - 1, left) if left and days > 1 else None
            yield chance, following, -(action**2), {"late": bool(left and days == 1)}

    @classmethod
    def rule(cls, observation: Any, pace: float = 1.85, spare: float = 0.5) -> int:
        days, units = observation
        return min(round(pace * (units + spare) / days), cls.actions - 1)


LIMITED: dict[str, type[LimitedProblem]] = {
    "service": ServiceLevel,
    "staffing": Staffing,
    "upkeep": Upkeep,
    "deadline": Deadline,
}


class LimitedModel(Model):
    """Adds each action's mean amounts, and so any policy's exact measures."""

    problem: LimitedProblem

    def __init__(self, kind: type[LimitedProblem]) -> None:
        super().__init__(kind)
        self.limits = list(map(Limit.parse, kind.limits))
        keys = {key for limit in self.limits for key in limit.quantity.keys}
        self.amounts = {key: np.zeros(self.rewards.shape) for key in keys}
        for (number, state), action in itertools.product(
            enumerate(self.states), range(kind.actions)
        ):
            for chance, _, _, info in self.problem.events(state, action):
                for key in keys:
                    self.amounts[key][number, action] += chance * info[key]

    @functools.cached_property
    def optimum(self) -> float:
        """By the linear program over how often each action is taken in each state (Altman, 1999).

        Its policy may draw lots in one state for each limit, which no saved policy does.
        """
        states, actions = self.rewards.shape
        flows = sparse.kron(sparse.eye_array(states), np.ones((1, actions))) - self.moves.T
        sources = np.eye(1, states)[0]
        if self.problem.is_endless:  # The shares sum to 1, in place of one redundant balance.
            flows = sparse.vstack([np.ones((1, states * actions)), flows.tocsr()[1:]])
        costs, bounds = [], []
        for (key, per), sign, bound in self.limits:
            costs.append(sign * (self.amounts[key] - (bound * self.amounts[per] if per else 0)))
            bounds.append(0 if per else sign * bound)
        costs = np.reshape(costs, (len(bounds), -1))
        return -optimize.linprog(-self.rewards.ravel(), costs, bounds, flows, sources).fun

    def measures(self, choices: Any) -> list[float]:
        """What each limit bounds."""
        means = {key: self.worth(choices, amounts) for key, amounts in self.amounts.items()}
        return [means[key] / means.get(per, 1) for (key, per), _, _ in self.limits]

    def keeps_limits(self, choices: Any) -> bool:
        pairs = zip(self.limits, self.measures(choices), strict=True)
        return all(limit.excess(value) <= 0 for limit, value in pairs)

    def merit(self, choices: Any) -> float:
        return self.worth(choices) if self.keeps_limits(choices) else -np.inf


@functools.cache
def limited_model_of(kind: type[LimitedProblem]) -> LimitedModel:
    return LimitedModel(kind)
