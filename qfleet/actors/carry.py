"""All that is kept through an episode, and what an agent is shown of it.

An `Input` is an array that an agent is shown beside the environment's observation, and `Inputs`
lists those of one algorithm. A `Carry` holds their values, the frame stack and the agent's state
for a batch of environments. A `Tally` holds the return so far and the side to move.

Everything here is pure, and runs in NumPy or, with `xp=jax.numpy`, in a compiled program. So
actors, the compiled loop, logs, loaded policies and ONNX all show an agent the same thing.

To add an input, write a subclass of `Input` and list it in `Inputs.of`.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from qfleet.config.measures import Watched
from qfleet.config.settings import Config
from qfleet.envs.batched import Step
from qfleet.envs.rules import NOT_ASKED, RULE_ACTION
from qfleet.envs.spec import Spec
from qfleet.envs.timing import UNTIMED

Array = Any  # Of NumPy or of JAX, which have no type in common.
Arrays = dict[str, Array]  # Each has an axis for the environments first.

GAMMA = "gamma"
LAST_ACTION = "last_action"
LAST_REWARD = "last_reward"
VISITED = "visited"
TOTALS = "totals"
STATE = "state"  # The agent's state travels to the forward pass beside the frames.


class Lookback(enum.Enum):
    """How much of an episode an input depends on. The less, the cheaper it is in logs and ONNX."""

    NONE = enum.auto()  # It is the same at every step.
    LAST_STEP = enum.auto()  # The last action, its reward and the observation that followed.
    EPISODE = enum.auto()


class Input:
    """An array that an agent is shown beside each observation, under `name`.

    An input keeps arrays of its own through an episode, and the one under its name is shown. They
    start as `initial`, and each other method gives those that change. An episode's final
    observation is shown what `after_action` left. Agents read only an input's newest frame.
    """

    name: str
    dtype = "float32"
    shape: tuple[int, ...] = ()  # For one environment.
    lookback = Lookback.EPISODE
    is_per_agent = False  # In a team, `shape` begins with the agents. Otherwise they share it.
    is_reward = False  # It has the reward's units, and is 0 where rewards are hidden.
    only_trains = False  # Only exploration and the loss read it, so greedy play does without.

    def initial(self, count: int, xp: ModuleType) -> Arrays:
        return {self.name: xp.zeros((count, *self.shape), self.dtype)}

    def after_action(self, kept: Arrays, action: Array, reward: Array, xp: ModuleType) -> Arrays:
        return {}

    def after_observation(self, kept: Arrays, observation: Arrays, xp: ModuleType) -> Arrays:
        """Is called for an episode's first observation too."""
        return {}

    def features(self, shown: Array) -> Array | None:
        """What every network gets after its torso's features, [batch, size], if anything."""
        return None


class Gamma(Input):
    """Which of a run's several discounts an environment has: by default the largest."""

    name = GAMMA
    lookback = Lookback.NONE

    def __init__(self, discounts: Sequence[float], gammas: Array | float | None = None) -> None:
        self.discounts = discounts
        self._gammas = max(discounts) if gammas is None else gammas

    def initial(self, count: int, xp: ModuleType) -> Arrays:
        return {GAMMA: xp.full(count, self._gammas, np.float32)}

    def features(self, shown: Array) -> Array:
        return shown[:, None] == np.array(self.discounts, np.float32)


class LastAction(Input):
    """The action that led to this observation. It is -1 at first, which clears an agent's state."""

    name = LAST_ACTION
    dtype = "int32"
    lookback = Lookback.LAST_STEP
    is_per_agent = True

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def initial(self, count: int, xp: ModuleType) -> Arrays:
        return {LAST_ACTION: xp.full((count, *self.shape), -1, np.int32)}

    def after_action(self, kept: Arrays, action: Array, reward: Array, xp: ModuleType) -> Arrays:
        return {LAST_ACTION: action.astype(np.int32)}


class LastReward(Input):
    """The reward that came with this observation."""

    name = LAST_REWARD
    lookback = Lookback.LAST_STEP
    is_reward = True

    def after_action(self, kept: Arrays, action: Array, reward: Array, xp: ModuleType) -> Arrays:
        return {LAST_REWARD: reward.astype(np.float32)}


class Visits(Input):
    """How many of the episode's observations after the first were not among its latest 256.

    The count is stored with each observation, so any n-step item knows its first visits.
    """

    name = VISITED
    dtype = "int32"
    only_trains = True

    _RECENT = "recent_hashes"
    _REMEMBERED_STEPS = 256

    def initial(self, count: int, xp: ModuleType) -> Arrays:
        return {
            VISITED: xp.full(count, -1, np.int32),  # The first observation makes it 0.
            self._RECENT: xp.zeros((count, self._REMEMBERED_STEPS), np.uint32),
        }

    def after_observation(self, kept: Arrays, observation: Arrays, xp: ModuleType) -> Arrays:
        # The lowest bit is set, so that no hash is the 0 of an empty place.
        hashes, recent = _hashes(observation, xp) | 1, kept[self._RECENT]
        return {
            VISITED: kept[VISITED] + (recent != hashes).all(axis=1),
            self._RECENT: xp.concatenate([hashes, recent[:, :-1]], axis=1),
        }


class RuleAction(Input):
    """The action of the run's rule, which comes with an observation if the rule was asked."""

    name = RULE_ACTION
    dtype = "int32"
    lookback = Lookback.LAST_STEP
    is_per_agent = True
    only_trains = True

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def initial(self, count: int, xp: ModuleType) -> Arrays:
        return {RULE_ACTION: xp.full((count, *self.shape), NOT_ASKED, np.int32)}

    def after_action(self, kept: Arrays, action: Array, reward: Array, xp: ModuleType) -> Arrays:
        return self.initial(len(action), xp)

    def after_observation(self, kept: Arrays, observation: Arrays, xp: ModuleType) -> Arrays:
        return {RULE_ACTION: observation.get(RULE_ACTION, kept[RULE_ACTION])}


class Totals(Input):
    """Running sums of the amounts that limits need, and then of episodes, steps and time.

    They are stored with each observation, so any item knows what came between its two. Each has a
    second float32 for what the first has rounded away (Kahan, 1965).
    """

    name = TOTALS
    lookback = Lookback.NONE  # An episode's end does not clear it.
    only_trains = True
    ENDS, STEPS, TIME = -3, -2, -1

    def __init__(self, keys: int) -> None:
        self.shape = (2, keys + 3)

    @staticmethod
    def between(earlier: Array, later: Array) -> Array:
        """The sums from one stack of frames to another."""
        change = later[..., -1, :, :] - earlier[..., -1, :, :]
        return change[..., 0, :] + change[..., 1, :]

    @staticmethod
    def added(totals: Array, amounts: Array, ended: Array, time: Array, xp: ModuleType) -> Array:
        high, low = totals[:, 0], totals[:, 1]
        named = xp.nan_to_num(amounts[:, : high.shape[1] - 3])
        added = low + xp.column_stack([named, ended, xp.ones_like(time), time]).astype(np.float32)
        total = high + added
        return xp.stack([total, added - (total - high)], axis=1)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What an algorithm is shown: its inputs, the depth of its stack and the shape of its state."""

    each: tuple[Input, ...] = ()
    frame_stack: int = 1
    state_shape: tuple[int, ...] | None = None  # For one environment, in float32.

    @classmethod
    def of(
        cls, settings: Config, spec: Spec, frame_stack: int, state_shape: tuple[int, ...] | None
    ) -> "Inputs":
        """The inputs that an agent's settings call for."""
        each: list[Input] = []
        if settings.discounts:
            each.append(Gamma(settings.discounts))
        if state_shape:
            each += [LastAction(spec.choices[:-1]), LastReward()]
        if settings.novelty_bonus:
            each.append(Visits())
        if settings.start_from_rule:
            each.append(RuleAction(spec.choices[:-1]))
        if settings.limits:
            each.append(Totals(len(Watched.parse((), settings.limits).keys)))
        return cls(tuple(each), frame_stack, state_shape)

    def with_gammas(self, gammas: Array | float | None) -> "Inputs":
        """With this discount, or one for each environment, in place of the largest."""
        each = [Gamma(x.discounts, gammas) if isinstance(x, Gamma) else x for x in self.each]
        return dataclasses.replace(self, each=tuple(each))

    def for_greedy_play(self) -> "Inputs":
        return dataclasses.replace(self, each=tuple(x for x in self.each if not x.only_trains))

    def with_lookback(self, *kinds: Lookback) -> "Inputs":
        """Only the inputs of these kinds."""
        return dataclasses.replace(self, each=tuple(x for x in self.each if x.lookback in kinds))

    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each input, in the form of `Spec.arrays`."""
        return {x.name: (x.dtype, x.shape) for x in self.each}

    @property
    def shared_by_team(self) -> frozenset[str]:
        """The names of those that have no axis for a team's agents."""
        return frozenset(x.name for x in self.each if not x.is_per_agent)

    @property
    def rewards(self) -> frozenset[str]:
        """The names of those that have the reward's units."""
        return frozenset(x.name for x in self.each if x.is_reward)

    @functools.cached_property
    def follow_steps(self) -> bool:
        """Whether any input, or the agent's state, depends on the earlier steps of an episode."""
        return bool(self.state_shape) or any(x.lookback is not Lookback.NONE for x in self.each)

    def features(self, frames: Arrays) -> list[Array]:
        """What is added to the torso's features, for frames of shape [batch, stack, ...]."""
        found = [x.features(frames[x.name][:, -1]) for x in self.each if x.name in frames]
        return [features for features in found if features is not None]

    def initial(self, count: int, xp: ModuleType = np) -> Arrays:
        kept: Arrays = {}
        for each in self.each:
            kept.update(each.initial(count, xp))
        return kept

    def after_action(
        self, kept: Arrays, action: Array, reward: Array, xp: ModuleType = np
    ) -> Arrays:
        after = dict(kept)
        for each in self.each:
            after.update(each.after_action(kept, action, reward, xp))
        return after

    def after_observation(
        self, kept: Arrays, observation: Arrays, first: Array | None, xp: ModuleType = np
    ) -> Arrays:
        """`first` marks the observations that begin an episode, if any do."""
        after = dict(kept)
        for each in self.each:
            if first is not None and each.lookback is not Lookback.NONE:
                for name, initial in each.initial(len(first), xp).items():
                    after[name] = where_rows(first, initial, after[name], xp)
            after.update(each.after_observation(after, observation, xp))
        return after

    def shown(self, kept: Arrays) -> Arrays:
        return {x.name: kept[x.name] for x in self.each}

    def along_episodes(
        self, observations: Arrays, actions: np.ndarray, rewards: np.ndarray, starts: np.ndarray
    ) -> Arrays:
        """Each input at every row of episodes that are laid end to end, as a log's are.

        A row holds an observation, the action taken on it and that action's reward. `starts` has
        each episode's first row, and then the number of rows.
        """
        if not self.each:
            return {}
        count = int(starts[-1])
        first = np.zeros(count, bool)
        first[starts[:-1]] = True
        # Those that look back one step at most are found for all rows at once.
        brief = self.with_lookback(Lookback.NONE, Lookback.LAST_STEP)
        last_actions, last_rewards = np.roll(actions, 1, axis=0), np.roll(rewards, 1)
        kept = brief.after_action(brief.initial(count), last_actions, last_rewards)
        found = brief.shown(brief.after_observation(kept, observations, first))

        lasting = self.with_lookback(Lookback.EPISODE)
        if not lasting.each:
            return found
        for name, (dtype, shape) in lasting.arrays().items():
            found[name] = np.zeros((count, *shape), dtype)
        rows, ends = starts[:-1], starts[1:]
        kept = lasting.initial(len(rows))
        while len(rows):
            kept = lasting.after_observation(kept, _rows_of(observations, rows), None)
            for name, shown in lasting.shown(kept).items():
                found[name][rows] = shown
            kept = lasting.after_action(kept, actions[rows], rewards[rows])
            goes_on = rows + 1 < ends
            rows, ends, kept = rows[goes_on] + 1, ends[goes_on], _rows_of(kept, goes_on)
        return found


class Carry(NamedTuple):
    """What a batch of environments keeps from one step of their episodes to the next."""

    frames: Arrays  # The observations and the inputs: [environments, stack, ...], oldest first.
    state: Array | None  # The agent's, before it has seen the newest frame.
    kept: Arrays  # By the inputs.
    hides_rewards: Array | None  # In each environment's present episode.

    @classmethod
    def begin(
        cls, inputs: Inputs, observation: Arrays, hides_rewards: bool = False, xp: ModuleType = np
    ) -> "Carry":
        """The carry at the first observation of each environment's episode.

        With `hides_rewards`, every other episode shows 0 for each reward, so that a policy learns
        to act also for a caller who passes none.
        """
        count = len(next(iter(observation.values())))
        kept = inputs.after_observation(inputs.initial(count, xp), observation, None, xp)
        newest = observation | inputs.shown(kept)
        frames = {name: first_stack(x, inputs.frame_stack) for name, x in newest.items()}
        state, hidden = None, None
        if inputs.state_shape:
            state = xp.zeros((count, *inputs.state_shape), np.float32)
        if hides_rewards and inputs.rewards:
            hidden = xp.arange(count) % 2 == 1
        return cls(frames, state, kept, hidden)

    @property
    def shown(self) -> Arrays:
        """What the agent's forward pass is given."""
        return self.frames if self.state is None else self.frames | {STATE: self.state}

    @property
    def newest(self) -> Arrays:
        """The newest observation with its inputs, and no axis for the stack."""
        return {name: x[:, -1] for name, x in self.frames.items()}

    def advance(
        self,
        inputs: Inputs,
        action: Array,
        reward: Array,
        observation: Arrays,
        first: Array | None,
        state: Array | None,
        xp: ModuleType = np,
    ) -> tuple["Carry", Arrays]:
        """The carry after a step, and the inputs of a final observation, for any that ended.

        `first` marks the observations that begin an episode, if any do. `state` is the one that
        the agent gave with its action. Arrays given out earlier are left as they were.
        """
        kept, hidden, at_end = self.kept, self.hides_rewards, {}
        if inputs.each:
            if hidden is not None:
                reward = xp.where(hidden, 0, reward)
                hidden = hidden if first is None else hidden ^ first
            kept = inputs.after_action(kept, action, reward, xp)
            at_end = inputs.shown(kept)
            kept = inputs.after_observation(kept, observation, first, xp)
            observation = observation | inputs.shown(kept)
        if inputs.frame_stack == 1:  # As `pushed` would, without a call for each array.
            frames = {name: x[:, None] for name, x in observation.items()}
        else:
            frames = {n: pushed(self.frames[n], x, first, xp) for n, x in observation.items()}
        return Carry(frames, state, kept, hidden), at_end

    def counting(
        self, amounts: Array, ended: Array, duration: Array | None = None, xp: ModuleType = np
    ) -> "Carry":
        """The carry with a step's amounts in any `Totals`. It comes before `advance`."""
        if TOTALS not in self.kept:
            return self
        time = xp.ones(len(ended))
        if duration is not None:
            time = xp.where(duration > UNTIMED, duration, time)
        totals = Totals.added(self.kept[TOTALS], amounts, ended, time, xp)
        return self._replace(kept=self.kept | {TOTALS: totals})

    def after_step(
        self, inputs: Inputs, action: np.ndarray, step: Step, state: np.ndarray | None
    ) -> tuple["Carry", Step]:
        """`advance` for a step of batched environments, which comes back with the inputs added."""
        if not inputs.each and inputs.frame_stack == 1:  # The usual case, and the hottest path.
            frames = {name: x[:, None] for name, x in step.observation.items()}
            return Carry(frames, state, self.kept, None), step
        first = step.first if np.count_nonzero(step.first) else None
        carry = self.counting(step.amounts, step.ended, step.duration)
        carry, at_end = carry.advance(inputs, action, step.reward, step.observation, first, state)
        if not inputs.each:
            return carry, step
        final = step.final_observation
        if final:
            final = final | _rows_of(at_end, step.ended)
        observation = step.observation | inputs.shown(carry.kept)
        return carry, step._replace(observation=observation, final_observation=final)


class Tally(NamedTuple):
    """The return of each environment's episode so far, and whose turn it is.

    In self-play a reward is the mover's, and a negative discount passes the turn.
    """

    earned: Array  # By the first player.
    side: Array  # 1 while the first player is to move, and -1 for the second.

    @classmethod
    def begin(cls, count: int, xp: ModuleType = np) -> "Tally":
        return cls(xp.zeros(count), xp.ones(count))

    def after(self, reward: Array, discount: Array, xp: ModuleType = np) -> "Tally":
        return Tally(self.earned + self.side * reward, self.side * xp.copysign(1.0, discount))

    def restarted(self, ended: Array, xp: ModuleType = np) -> "Tally":
        return Tally(xp.where(ended, 0, self.earned), xp.where(ended, 1, self.side))


def first_stack(frame: Array, depth: int) -> Array:
    """An episode's first frame fills the whole stack, so no stack reaches into another episode."""
    return frame[:, None].repeat(depth, axis=1)


def pushed(stack: Array, frame: Array, first: Array | None = None, xp: ModuleType = np) -> Array:
    """A stack of shape [environments, depth, ...], moved on by one frame, or begun if `first`."""
    if stack.shape[1] == 1:
        return frame[:, None]
    stack = xp.concatenate([stack[:, 1:], frame[:, None]], axis=1)
    if first is None:
        return stack
    if xp is not np:
        return where_rows(first, frame[:, None], stack, xp)
    stack[first] = frame[first, None]  # Images are too large to copy twice.
    return stack


def where_rows(rows: Array, chosen: Array, others: Array, xp: ModuleType = np) -> Array:
    """`where`, with the condition along the first axis."""
    if others.ndim > 1:
        rows = rows.reshape((-1,) + (1,) * (others.ndim - 1))
    return xp.where(rows, chosen, others)


def _rows_of(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: x[rows] for name, x in arrays.items()}


def _hashes(observation: Arrays, xp: ModuleType) -> Array:
    """A hash of each observation's bits, so that a large number hides no change in a small one."""
    parts = [_words(x.reshape(len(x), -1), xp) for _, x in sorted(observation.items())]
    words = xp.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
    products = words * _odd_weights(words.shape[1])
    return _folded(products).sum(axis=1, keepdims=True, dtype=np.uint32)


def _words(numbers: Array, xp: ModuleType) -> Array:
    if numbers.dtype.kind != "f":
        return numbers.astype(np.uint32)
    numbers = xp.where(numbers == 0, 0, numbers)  # -0.0 has other bits.
    return _folded(numbers.astype(np.float32).view(np.uint32))


def _folded(words: Array) -> Array:
    """Mixes high bits into low ones.

    A product carries bits only upwards, and a round float has none but high ones.
    """
    return words ^ (words >> 16)


@functools.cache
def _odd_weights(size: int) -> np.ndarray:
    """Random weights, which are odd so that different words have different products."""
    return np.random.default_rng(0).integers(2**32, size=size, dtype=np.uint32) | 1
