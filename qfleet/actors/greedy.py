"""Greedy play in a batch of environments: the samples of episodes behind every evaluation.

A sample also notes what would make its mean misleading: copies that all play one episode, copies
that repeat their own, and a policy that goes in circles.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from qfleet.actors.carry import Arrays, Inputs, Tally
from qfleet.actors.exploration import exploration_noise, for_each_choice
from qfleet.actors.forward import Choose, HostChoice
from qfleet.actors.loop import ActingLoop, Move
from qfleet.actors.scores import (
    EpisodeSample,
    PlayLimits,
    Score,
    ScoredEpisode,
    are_same,
    limits_of,
    traced,
)
from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.games import Rule, illegal_move, opponent_rule
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.timing import UNTIMED
from qfleet.envs.workers import EpisodesLost
from qfleet.messages import Horizon, Params, Quota
from qfleet.seeds import derive_seed, own_global_generators

# Two greedy policies would repeat one game, so each opens with up to this many random moves.
LONGEST_OPENING = 3

_PRECISION = 0.01  # Of the score, for half its interval.
_EPISODES_TO_BE_SURE = 100  # Fewer may all be alike, and hide a rare outcome.
_MOST_EPISODES = 5000
_CHANCE = 0.01
_STEPS_TO_BE_STUCK = 40
_LONGEST_CYCLE = 8


class _HasInputs(Protocol):
    @property
    def inputs(self) -> Inputs: ...


class GreedyForward(Protocol):
    """A `Forward` with no noise, or something that stands in for one."""

    @property
    def behaviour(self) -> _HasInputs: ...

    def __call__(self, params: Params, observation: Arrays, /) -> HostChoice: ...


class MoveListener(Protocol):
    """What is told of each round's first observation and of each move, as an adder is."""

    def restart(self, first: Observation, /) -> None: ...

    def add(
        self,
        actions: np.ndarray,
        step: Step,
        state: np.ndarray | None,
        extras: np.ndarray | None,
        /,
    ) -> None: ...


class Match(NamedTuple):
    """The opponent that takes the other side when a self-play policy is evaluated.

    It is a user's `rule`, a `rival` policy, or else random play. Its moves override the policy's
    as exploration would.
    """

    spec: Spec
    rule: Callable[..., Any] | None = None
    rival: Choose | None = None

    @classmethod
    def of(cls, config: Config, spec: Spec) -> "Match | None":
        """The match against the run's `opponent`. None if there is no self-play."""
        return cls(spec, opponent_rule(config)) if spec.players else None

    def moves(
        self, loop: ActingLoop, config: Config, random: np.random.Generator, first_game: int
    ) -> Iterator[Move]:
        """One game in each environment, with the policy's rewards. It begins the even games."""
        shape = loop.scores_shape
        count = shape[0]
        policys_side = np.where((first_game + np.arange(count)) % 2 == 0, 1, -1)
        tally, is_playing = Tally.begin(count), np.ones(count, bool)
        opening = random.integers(LONGEST_OPENING + 1, size=count)
        if not self.rival:
            opening[:] = 0
        rules = [Rule("opponent", self.rule) for _ in range(count)] if self.rule else []
        for time in itertools.count():
            is_policys, is_open = tally.side == policys_side, time >= opening
            epsilon = np.where(is_policys & is_open, config.eval_epsilon, 1)
            noise = exploration_noise(for_each_choice(epsilon, shape), shape, random)
            rows = np.flatnonzero(is_playing & ~is_policys & is_open)
            if len(rows) and (rules or self.rival):
                chosen = self._choose(loop, rows, rules)
                noise[rows] = 1e100 * (chosen[..., None] == np.arange(shape[-1]))
            move = loop.step(noise)
            step = move.step
            reward = np.where(is_policys, step.reward, -step.reward)
            yield move._replace(step=step._replace(reward=reward))
            is_playing &= ~step.ended
            tally = tally.after(step.reward, step.discount)

    def _choose(self, loop: ActingLoop, rows: np.ndarray, rules: list[Rule]) -> np.ndarray:
        if self.rival:
            return self.rival(loop.carry.shown).scores[rows].argmax(-1)
        observation, actions = loop.carry.newest, []
        for row in rows:
            own = {name: x[row] for name, x in observation.items()}
            actions.append(self._ask(rules[row], own))
        return np.array(actions)

    def _ask(self, rule: Rule, flat: Observation) -> np.ndarray:
        """A rule's move. It is shown the observation in the environment's own form."""
        spec = self.spec
        allowed = flat.get(MASK, spec.actions.exists)
        nest, masks = spec.nest(flat), {spec.mask_key: allowed.astype(np.int8)}
        if spec.mask_source == "observation":
            nest = nest | masks
        action = rule(nest, masks if spec.mask_source == "info" else {})
        try:
            [index] = spec.encode(np.asarray(spec.actions.unnested([action])))
        except SpecError:
            raise illegal_move(action) from None
        if not np.take_along_axis(allowed, np.asarray(index)[..., None], axis=-1).all():
            raise illegal_move(action)
        return index


def search_for_end(envs: BatchedEnv, spec: Spec, seed: int, wait: int) -> Horizon:
    """Finds out whether episodes end, by playing at random until one does, in the last copy."""
    random, observation = np.random.default_rng(seed), None
    horizon = Horizon(copies_in_step=max(1, envs.count - 1)) if envs.can_rest else Horizon()
    for time in range(1, wait + 1):
        try:
            if observation is None:
                observation = envs.reset(seed)
                envs.rest(np.arange(envs.count) < envs.count - 1)
            actions = spec.random_actions(observation, random)
            step = envs.step(np.resize(actions, (envs.count, *actions.shape[1:])))
        except EpisodesLost:
            observation = None
            continue
        if step.ended.any():
            return horizon._replace(longest=time)
        observation = step.observation
    return horizon._replace(waited=max(1, wait))


def play_greedily(
    forward: GreedyForward,
    params: Params,
    envs: BatchedEnv,
    config: Config,
    seed: int,
    match: Match | None = None,
    first_game: int = 0,
) -> tuple[Observation, Iterator[Move]]:
    """The first observation, and moves without end, each made when it is asked for."""
    inputs = forward.behaviour.inputs.for_greedy_play()
    loop = ActingLoop(envs, functools.partial(forward, params), inputs, seed, "the evaluator")
    random = np.random.default_rng(seed)
    if match:
        return loop.first_observation, match.moves(loop, config, random, first_game)
    return loop.first_observation, _own_moves(loop, config.eval_epsilon, random)


def _own_moves(loop: ActingLoop, epsilon: float, random: np.random.Generator) -> Iterator[Move]:
    while True:
        yield loop.step(exploration_noise(epsilon, loop.scores_shape, random) if epsilon else None)


def greedy_sample(
    forward: GreedyForward,
    params: Params,
    envs: BatchedEnv,
    config: Config,
    seed: int,
    horizon: Horizon = Horizon(),  # noqa: B008
    *,
    is_final: bool = True,
    quota: Quota | None = None,
    match: Match | None = None,
    listener: MoveListener | None = None,
) -> EpisodeSample:
    """Plays as many episodes as the `quota` allows, which by default is `least_eval_episodes`."""
    quota = quota or Quota(config.least_eval_episodes)

    def begin(round_seed: int, first_game: int) -> tuple[Observation, Iterator[Move]]:
        return play_greedily(forward, params, envs, config, round_seed, match, first_game)

    return _Sampler(begin, envs, config, horizon, is_final, quota, listener).sample(seed)


class _Sampler:
    """Plays rounds of episodes, each as wide as there are steps for.

    A round takes the first episode of each of its copies. Taking whichever episodes end first would
    favour short ones. Where steps run short it keeps episodes in the order of the copies, as if
    they had been played one after another until the steps were gone. Such a mean has no bias, as
    long as the first episode is always finished.
    """

    def __init__(
        self,
        begin: Callable[[int, int], tuple[Observation, Iterator[Move]]],
        envs: BatchedEnv,
        config: Config,
        horizon: Horizon,
        is_final: bool,
        quota: Quota,
        listener: MoveListener | None,
    ) -> None:
        self._begin = begin
        self._envs = envs
        self._config = config
        self._horizon = horizon
        self._is_final = is_final
        self._quota = quota
        self._listener = listener
        self._can_rest = envs.can_rest and listener is None  # A listener hears every copy.
        self._first_count = envs.meter.count
        self._rounds: list[list[ScoredEpisode]] = []
        self._episodes: dict[int, ScoredEpisode] = {}  # Those that count, by their places.
        self._are_alike = True  # In each round so far, every copy has played the same episode.
        self._is_out_of_steps = self._ran_out = False

    def sample(self, seed: int) -> EpisodeSample:
        is_per_step = self._limits(self._horizon).is_per_step
        while width := self._next_width():
            round_seed = derive_seed(seed, "round", len(self._rounds) * self._envs.count)
            try:
                with own_global_generators(round_seed):  # Or what draws from them has no pairs.
                    latest = self._play(round_seed, width)
            except EpisodesLost:
                if self._listener is not None:  # It has heard a part of the round.
                    raise
                continue
            self._horizon = latest.horizon
            if is_per_step and not latest.limits.is_per_step:  # The earlier rounds are no returns.
                self._rounds, self._episodes, is_per_step = [], {}, False
            self._add(latest.episodes(), width)
        most = None if self._quota.spare_steps else self._quota.episodes
        places, horizon = list(self._episodes)[:most], self._horizon
        episodes = [self._episodes[place] for place in places]
        sample = EpisodeSample.of(episodes, horizon, self._steps, is_per_step, horizon.repeats)
        return sample._replace(places=places, ran_out=self._ran_out or not places)

    @property
    def _steps(self) -> int:
        return self._envs.meter.count - self._first_count

    def _limits(self, horizon: Horizon) -> PlayLimits:
        return limits_of(self._config, horizon, self._is_final, self._quota.window)

    def _length(self) -> int:
        """The steps that the next episode is not expected to pass."""
        limits = self._limits(self._horizon)
        seen = max((x.steps for each in self._rounds for x in each), default=self._horizon.longest)
        return (
            limits.cut_at if limits.is_per_step or not seen else min(math.ceil(seen), limits.wait)
        )

    def _owed(self) -> int:
        """The episodes that are still to be played whether steps are spare or not."""
        owed = self._quota.episodes - len(self._episodes)
        is_in_doubt = self._is_final and self._are_alike and len(self._rounds) == 1
        if owed <= 0 and is_in_doubt and self._quota.episodes > 1:
            return len(self._episodes)  # A second round tells lockstep from a task with no luck.
        return max(0, owed)

    @property
    def _is_owed(self) -> bool:
        """Whether the next round is for a number of episodes that somebody has asked for."""
        return self._quota.episodes > 1 and self._owed() > 0

    def _steps_allowed(self) -> float:
        """The steps by which the next round should end."""
        quota = self._quota
        if self._is_owed:
            return quota.most_steps
        return min(quota.spare_steps, quota.most_steps)

    def _next_width(self) -> int:
        """How many episodes the next round should have."""
        horizon, count, owed = self._horizon, self._envs.count, self._owed()
        if self._is_out_of_steps or (horizon.repeats and self._rounds):
            return 0
        width: float = 1 if horizon.in_lockstep else count
        if self._can_rest and not horizon.is_lockstep_ruled_out:
            width = min(width, horizon.copies_in_step)
        if self._is_owed:
            width = min(width, owed)
        elif not self._quota.spare_steps:
            width = owed
        elif self._quota.places:
            width = min(width, sum(x // count == len(self._rounds) for x in self._quota.places))
        elif self._has_enough():
            return 0
        fitting = (self._steps_allowed() - self._steps) / self._length()
        if not self._can_rest:
            fitting = count if fitting >= count or not self._rounds else 0
        elif not self._rounds:  # This policy's episodes may be far longer than any so far.
            fitting = max(fitting / 3, min(fitting, 2), 1)
        return max(0, int(min(width, fitting)))

    def _has_enough(self) -> bool:
        count = len(self._episodes)
        if count >= _MOST_EPISODES:
            return True
        if count < _EPISODES_TO_BE_SURE:
            return False
        score = Score.of([episode.earned for episode in self._episodes.values()])
        precision = _PRECISION if self._quota.stops_when_sure else 0
        return score.margin <= precision * abs(score.mean)

    def _play(self, seed: int, width: int) -> "_Round":
        envs, length, allowed = self._envs, self._length(), self._steps_allowed()
        halfway = (self._steps + allowed) / 2
        first, moves = self._begin(seed, len(self._episodes))
        if self._listener is not None:
            self._listener.restart(first)
        keys = self._config.watched.keys
        latest = _Round(self._limits, self._horizon, self._is_final, envs.count, width, keys)
        stepped = envs.count
        while playing := latest.playing:
            if self._can_rest and playing > 1 and latest.time >= length and self._steps > halfway:
                latest.keep(latest.finished + 1)
                continue
            if self._can_rest and playing < stepped:
                envs.rest(~latest.is_playing)
                stepped = playing
            has_any = self._episodes or latest.finished
            if self._steps + stepped > (allowed if has_any else self._quota.most_steps):
                self._is_out_of_steps, self._ran_out = True, not has_any
                latest.keep(latest.finished if has_any else min(latest.time, 1))
                break
            move = next(moves)
            if self._listener is not None:
                self._listener.add(*move)
            latest.add(move.step)
        return latest

    def _add(self, episodes: list[ScoredEpisode], width: int) -> None:
        """Takes in a round, and notes whether its episodes were as different as they should be."""
        if not episodes:
            return
        rounds, count = self._rounds, self._envs.count
        self._episodes |= dict(enumerate(episodes, len(rounds) * count))
        rounds.append(episodes)
        self._are_alike = self._are_alike and are_same(episodes)
        shown = Horizon(copies_in_step=width, is_lockstep_ruled_out=not self._are_alike)
        if len(rounds) > 1 and len(rounds[0]) > 1:
            if self._are_alike and are_same([rounds[0][0], episodes[0]]):
                shown = Horizon(is_lockstep_ruled_out=True)  # Or there is no luck to share.
            elif self._are_alike and self._is_final:
                shown = Horizon(in_lockstep=True)
                self._episodes = {index * count: each[0] for index, each in enumerate(rounds)}
            elif self._is_final and len(rounds) <= 3 and _is_repeat(*rounds[-2:]):
                shown = Horizon(repeats=True, is_lockstep_ruled_out=True)
                self._episodes = dict(enumerate(sorted(rounds, key=len)[-1]))
        self._horizon = self._horizon.joined(shown)


def _is_repeat(first: list[ScoredEpisode], second: list[ScoredEpisode]) -> bool:
    """Whether each copy has played its episode again, and that is too much to be chance."""
    pairs = list(zip(first, second, strict=False))
    if not all(map(are_same, pairs)):
        return False
    wider = max(first, second, key=len)
    counts = collections.Counter(episode.fingerprint for episode in wider)
    return math.prod(counts[episode.fingerprint] / len(wider) for episode, _ in pairs) < _CHANCE


class _Round:
    """Follows one episode in each of the first `width` of `count` environments."""

    def __init__(
        self,
        limits_by: Callable[[Horizon], PlayLimits],
        horizon: Horizon,
        is_final: bool,
        count: int,
        width: int,
        measured: Sequence[str] = (),
    ) -> None:
        self._measured = measured
        self._amounts: list[np.ndarray | None] = []
        self._limits_by = limits_by
        self._is_final = is_final
        self._width = width
        self.horizon = horizon
        self.limits = limits_by(horizon)
        self._rewards: list[np.ndarray] = []
        self._durations: list[np.ndarray] = []
        self._untimed = np.full(count, UNTIMED)
        self.is_playing = np.arange(count) < width
        self._lengths = np.zeros(count, int)  # Of the episodes that have ended.
        self._recent: collections.deque[Step] = collections.deque(maxlen=_STEPS_TO_BE_STUCK)
        self._fingerprints = [0] * count
        self._is_stuck = np.zeros(count, bool)

    @property
    def time(self) -> int:
        return len(self._rewards)

    @property
    def playing(self) -> int:
        return int(np.count_nonzero(self.is_playing))

    @property
    def finished(self) -> int:
        """How many episodes come before the first that is still being played."""
        return int(self.is_playing.argmax())

    def keep(self, width: int) -> None:
        """Gives up all but so many episodes."""
        self._width = width
        self.is_playing[width:] = False

    def episodes(self) -> list[ScoredEpisode]:
        """Those that have not ended count up to the cut, or as far as they were played."""
        rewards, durations, episodes = np.array(self._rewards), np.array(self._durations), []
        limits = self.limits._replace(cut_at=min(self.limits.cut_at, self.time))
        amounts = np.array(self._amounts if self._measured else ()).T
        by_key = dict(zip(self._measured, amounts, strict=False))  # Empty before the first step.
        for index, length in enumerate(self._lengths[: self._width].tolist()):
            episode = ScoredEpisode.of(
                rewards[: length or self.time, index],
                length > 0,
                limits,
                self._fingerprints[index],
                bool(self._is_stuck[index]),
                durations[:, index],
                {key: x[index, : length or self.time] for key, x in by_key.items()},
            )
            episodes.append(episode)
        return episodes

    def add(self, step: Step) -> None:
        self._rewards.append(step.reward)
        self._amounts.append(step.amounts)
        self._durations.append(self._untimed if step.duration is None else step.duration)
        time = self.time
        self._trace(step)
        if step.final_observation is not None:
            self._end(self.is_playing & step.ended, step, time)
            if not self.playing:
                return
        self._recent.append(step)
        if time == self.limits.cut_at:
            self._note_stuck(self.is_playing)
            if time >= self.limits.wait or self._is_stuck[self.is_playing].all():
                self.is_playing[:] = False
        elif time == self.limits.wait:
            self.horizon = self.horizon._replace(waited=time)
            self.is_playing[:] = False

    def _end(self, ends: np.ndarray, step: Step, time: int) -> None:
        if not ends.any():
            return
        if self._is_final:
            self._note_stuck(ends & (step.discount != 0))
        self.is_playing &= ~ends
        self._lengths[ends] = time
        self.horizon = self.horizon.joined(Horizon(longest=time))
        if self.limits.is_per_step:  # The task has an end after all.
            self.limits = self._limits_by(self.horizon)

    def _trace(self, step: Step) -> None:
        rewards, ends = step.reward.tolist(), step.ended.tolist()
        for index in self.is_playing.nonzero()[0].tolist():
            # A step that ends an episode may already show the start of the next.
            shown = [] if ends[index] else [x[index] for x in step.observation.values()]
            self._fingerprints[index] = traced(self._fingerprints[index], rewards[index], shown)

    def _note_stuck(self, is_unfinished: np.ndarray) -> None:
        for index in is_unfinished.nonzero()[0]:
            self._is_stuck[index] = _goes_in_circles(self._recent, index)


def _goes_in_circles(steps: Sequence[Step], index: int) -> bool:
    """Whether an environment has shown the same few observations in turn, and paid nothing."""
    if len(steps) < _STEPS_TO_BE_STUCK or sum(step.reward[index] for step in steps) > 0:
        return False
    seen = [[x[index].tobytes() for x in step.observation.values()] for step in steps]
    return any(seen[period:] == seen[:-period] for period in range(1, _LONGEST_CYCLE + 1))
