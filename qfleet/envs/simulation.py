"""A simulator that owns its loop and calls the agent, as an environment.

The user's function runs in a greenlet, which hands over at each decision. So it needs no thread,
its exceptions reach the caller as they are, and nothing of it runs between two steps.
"""

import contextlib
import enum
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import greenlet
import gymnasium
import numpy as np
from gymnasium import spaces

from qfleet.config.references import name_of
from qfleet.envs.games import Rule
from qfleet.envs.rows import MOST_ROWS
from qfleet.envs.spaces import Label
from qfleet.envs.spec import NO_TURN
from qfleet.envs.timing import DURATION, EVENTS, EVERYONE, Events, Payment
from qfleet.errors import InputError, display_name, display_value

OPTIONS = "options"
_MOST_EPISODES_WITHOUT_DECISION = 100

Decision = dict[str, Any]  # What a policy or a rule is shown.


def simulation(function: Callable[..., Any]) -> "Simulation":
    """Makes an `env` of `function(agent, seed)`, which runs one episode of your simulator.

    It calls `agent.choose(options)` at each decision, and `agent.reward(amount)` for what it earns.
    Called as `(policy, seed)`, the result plays one episode by a policy or a rule, and gives its
    return. `env_kwargs`, or further keywords, go to the function.
    """
    if not callable(function):
        raise InputError(f"simulation takes a function, not {display_value(function)}.")
    return Simulation(function)


class Simulation:
    """What `qfleet.simulation` gives. Called with no policy, it makes a Gymnasium environment."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):  # For a decorator.
            if hasattr(function, name):
                setattr(self, name, getattr(function, name))

    def __call__(self, policy: Any = None, seed: int = 0, **keywords: Any) -> Any:
        if policy is None:
            return SimulationEnv(self.function, keywords)
        policy = getattr(policy, "policy", policy) if not callable(policy) else policy
        if hasattr(policy, "q_values"):
            policy.reset()
        rule = Rule(display_name(policy), policy)
        agent = DecisionMaker(lambda decision: rule(decision, {}), keeps_payments=False)
        self.function(agent, seed, **keywords)
        return agent.earned

    def __reduce__(self) -> Any:
        name = name_of(self)
        return name.partition(":")[2] if name else (Simulation, (self.function,))


class DecisionMaker:
    """The `agent` that a simulation calls, through one episode."""

    def __init__(self, decide: Callable[[Decision], Any], keeps_payments: bool = True) -> None:
        self._decide = decide
        self._keeps_payments = keeps_payments
        self._streams: dict[Hashable, int] = {}
        self._record: np.dtype[Any] | None = None  # Of rows that are dicts.
        self._gives_counts: bool | None = None
        self._is_timed: bool | None = None
        self._stream = 0
        self._now = -math.inf  # The latest time that it has been told.
        self._decided_at = 0.0
        self._duration = 0.0
        self._payments: list[Payment] = []
        self._unreported = 0.0
        self._amounts: dict[str, float] = {}  # Since the last report.
        self.earned = 0.0

    def choose(
        self, options: Any, observation: Any = None, time: Any = None, who: Hashable = None
    ) -> int:
        """The index of one of `options`, which is a count, or rows of numbers or of dicts.

        `observation` is whatever else bears on the choice, `time` the simulator's clock, and `who`
        names the decision maker if there are several.
        """
        rows = self._as_rows(options)
        if self._is_timed not in (None, time is not None):
            raise InputError("Give time to every call of agent.choose, or to none.")
        if self._streams and (who is None) != (None in self._streams):
            raise InputError("Give who to every call of agent.choose, or to none.")
        self._is_timed = time is not None
        if self._is_timed:
            self._advance(time)
            self._duration, self._decided_at = self._now - self._decided_at, self._now
        self._stream = self._streams.setdefault(who, len(self._streams))
        answer = self._decide({OPTIONS: rows, "observation": observation})
        if not (np.ndim(answer) == 0 and answer in range(len(rows))):
            raise InputError(
                f"The answer was {display_value(answer)}, but it must be the index of one of the "
                f"{len(rows):,} options."
            )
        return int(answer)

    def reward(self, amount: Any, time: Any = None, who: Hashable = None) -> None:
        """Pays `who`, or else everyone. Without `time`, it is paid at the latest time given."""
        amount = _number(amount, "The amount of agent.reward")
        self.earned += amount
        self._unreported += amount
        if time is not None:
            self._advance(time)
        is_shared = who is None or None in self._streams
        # What comes before a first decision is no result of one.
        if self._keeps_payments and (self._streams if is_shared else who in self._streams):
            delay = self._now - self._decided_at if self._is_timed else 0.0
            self._payments.append(
                Payment(EVERYONE if is_shared else self._streams[who], amount, delay)
            )

    def measure(self, **amounts: Any) -> None:
        """Adds to the numbers that `measures` and `limits` can name, as in `measure(late=1)`."""
        for name, amount in amounts.items():
            if name == DURATION:
                raise InputError(f"{DURATION} is the time between decisions. Choose another name.")
            amount = _number(amount, f"{name} in agent.measure")
            self._amounts[name] = self._amounts.get(name, 0.0) + amount

    def _advance(self, time: Any) -> None:
        time = _number(time, "time")
        if time < self._now:
            raise InputError(f"time went back, from {self._now:g} to {time:g}.")
        self._now = time

    def _as_rows(self, options: Any) -> Any:
        is_count = isinstance(options, numbers.Integral)
        if self._gives_counts not in (None, is_count):
            raise InputError("options must be a count in every call of agent.choose, or in none.")
        self._gives_counts = is_count
        if not is_count and (isinstance(options, str | Mapping) or not hasattr(options, "__len__")):
            raise InputError(
                f"options must be a count, or a list of rows, not {display_value(options)}."
            )
        count = int(options) if is_count else len(options)
        if not 0 < count <= MOST_ROWS:
            raise InputError(f"There are {count:,} options, and a choice takes 1 to {MOST_ROWS:,}.")
        if is_count:
            return np.arange(count)[:, None]
        first = next(iter(options))
        if isinstance(first, Mapping):
            return self._as_records(options, first)
        if _has_text(first):
            return list(options)
        try:
            rows = np.array(options, np.float64)
        except (TypeError, ValueError):
            raise InputError(
                "Each of options must be a row of as many numbers, or a dict, but they are "
                f"{display_value(options)}. For objects, try [vars(x) for x in options]."
            ) from None
        return rows[:, None] if rows.ndim == 1 else rows

    def _as_records(self, options: Any, first: Mapping[str, Any]) -> np.ndarray:
        """Dicts as an array, which can be read by row or by key."""
        try:
            if self._record is None:
                kinds = {key: object if _has_text(x) else np.float64 for key, x in first.items()}
                self._record = np.dtype([(x, kinds[x], np.shape(first[x])) for x in sorted(first)])
            keys = self._record.names or ()
            if any(len(row) != len(keys) for row in options):
                raise KeyError
            values = map(operator.itemgetter(*keys), options)
            return np.array(list(values if keys[1:] else zip(values)), self._record)
        except (KeyError, TypeError, ValueError):
            raise InputError(
                "All options must be dicts with the same names, each of which always holds a "
                f"number, a list of numbers or a text, but they are {display_value(options)}."
            ) from None

    def _report(self, has_ended: bool) -> tuple[float, dict[str, Any]]:
        """The reward and the info of the step since the last decision."""
        info: dict[str, Any] = {**self._amounts, EVENTS: Events(self._payments, self._stream)}
        self._amounts.clear()
        if self._is_timed:
            info[DURATION] = self._now - self._decided_at if has_ended else self._duration
        reward, self._unreported, self._payments = self._unreported, 0.0, []
        return reward, info


class SimulationEnv(gymnasium.Env[Decision, int]):
    """A simulation in which each step is one decision. Its spaces are those of the first."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        self._function = function
        self._keywords = keywords
        self._episode: greenlet.greenlet | None = None
        self._count: int | None = None  # Of the options, if it must never change.
        for seed in range(_MOST_EPISODES_WITHOUT_DECISION):
            if first := self._begin(seed):
                break
        else:
            raise InputError(f"{display_name(function)} never called agent.choose.")
        self.gives_counts = bool(self._agent._gives_counts)
        self.has_streams = None not in self._agent._streams
        self._spaces: dict[str, spaces.Space[Any]] = {}
        self._spaces[OPTIONS] = spaces.Sequence(_space_of(first[OPTIONS][0], OPTIONS))
        if first["observation"] is not None:
            self._spaces["observation"] = _space_of(first["observation"], "observation")
        self.observation_space = spaces.Dict(self._spaces)
        self.action_space: spaces.Space[Any] = spaces.Discrete(MOST_ROWS)
        # An episode's end has no observation, and none is learned from, so any will do.
        self._example = {name: _copied(x) for name, x in first.items()}
        self.close()

    def fix_count(self) -> None:
        """Makes the options plain actions, whose number is that of the first decision."""
        rows, shown = self._example[OPTIONS], dict(self._spaces)
        del shown[OPTIONS]
        if getattr(rows, "dtype", None) not in (np.float64, np.int64):
            raise InputError("With candidates=none, options must be a count, or rows of numbers.")
        if not (self.gives_counts and shown):
            shown[OPTIONS] = _space_of(rows, OPTIONS)
        self._count = len(rows)
        self.observation_space, self.action_space = spaces.Dict(shown), spaces.Discrete(len(rows))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        decision = self._begin(int(self.np_random.integers(2**31)) if seed is None else seed)
        if decision is None:
            return self._example, {NO_TURN: True}
        return self._checked(decision), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode = self._episode
        assert episode is not None
        if episode.dead:
            reward, info = self._agent._report(True)
            info.pop(DURATION, None)
            return self._example, reward, True, False, info | {NO_TURN: True}
        decision = episode.switch(action)
        reward, info = self._agent._report(episode.dead)
        shown = self._example if episode.dead else self._checked(decision)
        return shown, reward, episode.dead, False, info

    def close(self) -> None:
        """Ends the function as `GeneratorExit` ends a generator, so that its `finally` runs."""
        episode, self._episode = self._episode, None
        if episode:
            with contextlib.suppress(greenlet.error):  # Its thread has gone, and it with that.
                episode.throw()

    def _begin(self, seed: int) -> Decision | None:
        """Runs a new episode up to its first decision, if it has one."""
        self.close()
        self._agent = agent = DecisionMaker(_hand_over)
        function, keywords = self._function, self._keywords
        self._episode = greenlet.greenlet(lambda: function(agent, seed, **keywords))
        decision = self._episode.switch()
        return None if self._episode.dead else decision

    def _checked(self, decision: Decision) -> Decision:
        if self._count not in (None, len(decision[OPTIONS])):
            raise InputError(
                f"The number of options changed from {self._count} to {len(decision[OPTIONS])}. "
                f"Train with candidates={OPTIONS}, which takes any number."
            )
        if (decision["observation"] is None) != (self._example["observation"] is None):
            raise InputError("Give observation to every call of agent.choose, or to none.")
        return decision


def _hand_over(decision: Decision) -> Any:
    parent = greenlet.getcurrent().parent
    if parent is None:
        raise InputError("Call agent.choose from the simulation's own thread.")
    return parent.switch(decision)


def _number(value: Any, name: str) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise InputError(f"{name} must be a finite number, not {display_value(value)}.")


def _has_text(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_text, value))
    return isinstance(value, str | enum.Enum) and not isinstance(value, numbers.Number)


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _space_of(value: Any, name: str) -> spaces.Space[Any]:
    """The space of values like this one. A list of dicts may have any length."""
    if isinstance(value, np.void):
        value = {key: value[key] for key in value.dtype.names or ()}
    if isinstance(value, Mapping):
        return spaces.Dict({key: _space_of(x, f"{name}[{key!r}]") for key, x in value.items()})
    is_list = isinstance(value, tuple | list)
    if is_list and value and isinstance(value[0], Mapping):
        return spaces.Sequence(_space_of(value[0], f"{name}[0]"))
    if _has_text(value):
        return spaces.Tuple([_space_of(x, name) for x in value]) if is_list else Label()
    with contextlib.suppress(TypeError, ValueError):
        if value is not None and (array := np.asarray(value, np.float64)).size:
            return spaces.Box(-np.inf, np.inf, array.shape, np.float64)
    raise InputError(
        f"At the first decision, {name} is {display_value(value)}, whose form cannot be read. It "
        "must be numbers, texts, dicts of those, or a list of at least one such dict."
    )
