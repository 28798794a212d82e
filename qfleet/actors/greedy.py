"""Plays a sample of greedy episodes, and notes what would make their mean misleading."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qfleet.actors.context import Context
from qfleet.actors.exploration import exploration_noise
from qfleet.actors.forward import Forward
from qfleet.actors.horizon import limits_of, warm_up_steps
from qfleet.actors.loop import ActingLoop, Move
from qfleet.actors.matches import Match
from qfleet.actors.scores import Score
from qfleet.config.settings import Config
from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.spec import Observation
from qfleet.envs.worker_link import EpisodesLost
from qfleet.messages import Horizon, Measure, Params
from qfleet.seeds import derive_seed

_PRECISION = 0.01  # Of the score, for half its interval.
_EPISODES_TO_BE_SURE = 100  # Fewer may all be alike, and hide a rare outcome.
_MOST_EPISODES = 5000
_CHANCE = 0.01
_STEPS_TO_BE_STUCK, _LONGEST_CYCLE = 40, 8


class Sample(NamedTuple):
    """The returns of some episodes or, if `measure` says so, their rewards per step."""

    returns: list[float]
    measure: Measure
    horizon: Horizon  # With what these episodes have added to it.
    steps: int


class _Episode(NamedTuple):
    earned: float
    cut_at: int | None  # None if it has ended.
    is_stuck: bool
    fingerprint: int | None  # Of what it showed and paid, if that was traced.


def play_greedily(
    forward: Forward,
    params: Params,
    envs: BatchedEnv,
    config: Config,
    seed: int,
    match: Match | None = None,
    first_game: int = 0,
) -> tuple[Observation, Iterator[Move]]:
    """The first observation, and moves without end, each made when it is asked for."""
    choose = functools.partial(forward, params)
    context = Context(forward.behaviour.last_action_shape)
    loop = ActingLoop(envs, choose, context, config.frame_stack, seed, "the evaluator")
    epsilon, shape = config.eval_epsilon, loop.scores_shape
    random = np.random.default_rng(seed)
    if match:
        return loop.first_observation, match.moves(loop, config, random, first_game)
    return loop.first_observation, (
        loop.step(exploration_noise(epsilon, shape, random) if epsilon else None)
        for _ in itertools.count()
    )


def greedy_sample(
    forward: Forward,
    params: Params,
    envs: BatchedEnv,
    config: Config,
    seed: int,
    horizon: Horizon = Horizon(),  # noqa: B008
    *,
    is_final: bool = True,
    spare_steps: float = 0,
    match: Match | None = None,
    listener: Any = None,
) -> Sample:
    """`config.least_eval_episodes` episodes, and more while steps are spare and the score unsure.

    Each round takes the first episode of every environment. Taking whichever episodes end first
    would favour short ones. A `listener` is told of each round and move, as an adder is.
    """
    rounds: list[list[_Episode]] = []
    episodes: list[_Episode] = []  # Those that count.
    steps, is_per_step = 0, limits_of(config, horizon).is_per_step
    are_alike = is_final  # In each round so far, every copy has played the same episode.
    while not (horizon.repeats and rounds):
        width = 1 if horizon.in_lockstep else envs.count
        wanted = _wanted(episodes, config.least_eval_episodes, width, steps, spare_steps)
        if not wanted and are_alike and len(rounds) == 1 and len(episodes) > 1:
            wanted = len(episodes)  # A second round tells lockstep from a task with no luck.
        if not wanted:
            break
        round_seed = derive_seed(seed, "round", len(episodes))
        first, moves = play_greedily(
            forward, params, envs, config, round_seed, match, len(episodes)
        )
        if listener:
            listener.restart(first)
        is_traced = is_final and (are_alike or len(rounds) < 2)
        latest = _Round(config, horizon, is_final, is_traced, envs.count, wanted)
        try:
            for move in moves:
                if listener:
                    listener.add(*move)
                steps += envs.count
                if not latest.add(move.step):
                    break
        except EpisodesLost:
            if listener:  # It has heard a part of this round, which is now played again.
                raise
            continue
        horizon = latest.horizon
        if is_per_step and not latest.limits.is_per_step:  # The earlier rounds are no returns.
            rounds, episodes, is_per_step = [], [], False
        rounds.append(latest.episodes)
        episodes += rounds[-1]
        are_alike = are_alike and _are_same(rounds[-1])
        if are_alike and wanted > 1 and not _are_same([rounds[0][0], rounds[-1][0]]):
            horizon = horizon._replace(in_lockstep=True)
            episodes = [each[0] for each in rounds]
        elif not are_alike and len(rounds) == 2 and wanted > 1 and _is_repeat(*rounds):
            horizon = horizon._replace(repeats=True)
            episodes = rounds[0]
    if not spare_steps:
        del episodes[config.least_eval_episodes :]
    cuts = [episode.cut_at for episode in episodes if episode.cut_at]
    measure = Measure(
        is_per_step=is_per_step,
        cut=len(cuts),
        cut_at=min(cuts, default=None),
        stuck=sum(episode.is_stuck for episode in episodes),
        are_identical=len(episodes) > 1 and _are_same(episodes),
        are_repeats=horizon.repeats,
    )
    return Sample([episode.earned for episode in episodes], measure, horizon, steps)


def _are_same(episodes: Sequence[_Episode]) -> bool:
    fingerprints = {episode.fingerprint for episode in episodes}
    return len(fingerprints) == 1 and None not in fingerprints


def _is_repeat(first: list[_Episode], second: list[_Episode]) -> bool:
    """Whether each copy has played its episode again, and that is too much to be chance."""
    if not all(map(_are_same, zip(first, second, strict=False))):
        return False
    counts = collections.Counter(episode.fingerprint for episode in first)
    return math.prod(counts[episode.fingerprint] / len(first) for episode in second) < _CHANCE


def _wanted(
    episodes: list[_Episode], least: int, width: int, steps: int, spare_steps: float
) -> int:
    """How many episodes the next round should have."""
    if (count := len(episodes)) < least:
        return min(width, least - count)
    if count >= _MOST_EPISODES or steps * (1 + width / count) > spare_steps:
        return 0
    if count < _EPISODES_TO_BE_SURE:
        return width
    score = Score.of([episode.earned for episode in episodes])
    return 0 if score.margin <= _PRECISION * abs(score.mean) else width


class _Round:
    """One episode in each of the first `wanted` environments."""

    def __init__(
        self,
        config: Config,
        horizon: Horizon,
        is_final: bool,
        is_traced: bool,
        count: int,
        wanted: int,
    ) -> None:
        self._limits_of = functools.partial(limits_of, config, is_final=is_final)
        self.horizon, self.limits, self._wanted = horizon, self._limits_of(horizon), wanted
        self._time = 0
        self._is_playing = np.arange(count) < wanted
        self._totals = np.zeros(count)
        self._totals_at_warm_up, self._totals_at_cut = np.zeros(count), np.zeros(count)
        self._recent: collections.deque[Step] = collections.deque(maxlen=_STEPS_TO_BE_STUCK)
        self._fingerprints: list[int | None] = [0 if is_traced else None] * count
        self._is_traced = is_traced
        self._is_final = is_final
        self._is_stuck = np.zeros(count, bool)

    @property
    def episodes(self) -> list[_Episode]:
        cut_at = self.limits.cut_at
        totals = np.where(self._is_playing, self._totals_at_cut, self._totals)
        if self.limits.is_per_step:
            totals = (totals - self._totals_at_warm_up) / (cut_at - warm_up_steps(cut_at))
        return [
            _Episode(
                earned=float(totals[index]),
                cut_at=cut_at if self._is_playing[index] else None,
                is_stuck=bool(self._is_stuck[index]),
                fingerprint=self._fingerprints[index],
            )
            for index in range(self._wanted)
        ]

    def add(self, step: Step) -> bool:
        """Counts a step, and says whether another is needed."""
        self._time += 1
        self._totals += step.reward * self._is_playing
        if self._is_traced:
            self._trace(step)
        if step.final_observation is not None and (ends := self._is_playing & step.ended).any():
            if self._is_final:
                self._note_stuck(ends & (step.discount != 0))
            self._is_playing &= ~ends
            self.horizon = self.horizon.joined(Horizon(longest=self._time))
            if self.limits.is_per_step:  # The task has an end after all.
                self.limits = self._limits_of(self.horizon)
            if not self._is_playing.any():
                return False
        self._recent.append(step)
        if self._time == warm_up_steps(self.limits.cut_at):
            self._totals_at_warm_up = self._totals.copy()
        if self._time == self.limits.cut_at:
            self._totals_at_cut = self._totals.copy()
            self._note_stuck(self._is_playing)
            return self._time < self.limits.wait and not self._is_stuck[self._is_playing].all()
        if self._time == self.limits.wait:
            self.horizon = self.horizon._replace(waited=self._time)
            return False
        return True

    def _trace(self, step: Step) -> None:
        rewards, ends = step.reward.tolist(), step.ended.tolist()
        for index in self._is_playing.nonzero()[0].tolist():
            # A step that ends an episode may already show the start of the next.
            shown = [] if ends[index] else [x[index].tobytes() for x in step.observation.values()]
            paid = str(rewards[index])  # As numbers, -1 and -2 have one hash.
            self._fingerprints[index] = hash((self._fingerprints[index], paid, *shown))

    def _note_stuck(self, is_unfinished: np.ndarray) -> None:
        for index in is_unfinished.nonzero()[0]:
            self._is_stuck[index] = _goes_in_circles(self._recent, index)


def _goes_in_circles(steps: Sequence[Step], index: int) -> bool:
    """Whether an environment has shown the same few observations in turn, and paid nothing."""
    if len(steps) < _STEPS_TO_BE_STUCK or sum(step.reward[index] for step in steps) > 0:
        return False
    seen = [[x[index].tobytes() for x in step.observation.values()] for step in steps]
    return any(seen[period:] == seen[:-period] for period in range(1, _LONGEST_CYCLE + 1))
