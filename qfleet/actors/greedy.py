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

from qfleet.actors.carry import Arrays, Tally
from qfleet.actors.exploration import exploration_noise, for_each_choice
from qfleet.actors.forward import Behaviour, Choose, HostChoice
from qfleet.actors.loop import ActingLoop, Move
from qfleet.actors.scores import EpisodeSample, Score, ScoredEpisode, are_same, limits_of, traced
from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.games import Rule, illegal_move, opponent_rule
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.workers import EpisodesLost
from qfleet.messages import Horizon, Params
from qfleet.seeds import derive_seed

# Two greedy policies would repeat one game, so each opens with up to this many random moves.
LONGEST_OPENING = 3

_PRECISION = 0.01  # Of the score, for half its interval.
_EPISODES_TO_BE_SURE = 100  # Fewer may all be alike, and hide a rare outcome.
_MOST_EPISODES = 5000
_CHANCE = 0.01
_STEPS_TO_BE_STUCK = 40
_LONGEST_CYCLE = 8


class GreedyForward(Protocol):
    """A `Forward` with no noise, or something that stands in for one."""

    behaviour: Behaviour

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


def search_for_end(envs: BatchedEnv, spec: Spec, seed: int, most_steps: int) -> Horizon:
    """Finds out whether episodes end, by playing at random until one does."""
    random, observation = np.random.default_rng(seed), None
    for time in range(1, most_steps + 1):
        try:
            observation = observation or envs.reset(seed)
            actions = spec.random_actions(observation, random)
            step = envs.step(np.resize(actions, (envs.count, *actions.shape[1:])))
        except EpisodesLost:
            observation = None
            continue
        if step.ended.any():
            return Horizon(longest=time)
        observation = step.observation
    return Horizon(waited=most_steps)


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
    spare_steps: float = 0,
    match: Match | None = None,
    listener: MoveListener | None = None,
) -> EpisodeSample:
    """Plays `least_eval_episodes`, and more while steps are spare and the score is unsure.

    Each round takes the first episode of every environment. Taking whichever episodes end first
    would favour short ones.
    """
    rounds: list[list[ScoredEpisode]] = []
    episodes: list[ScoredEpisode] = []  # Those that count.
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
        if listener is not None:
            listener.restart(first)
        is_traced = is_final and (are_alike or len(rounds) < 2)
        latest = _Round(config, horizon, is_final, is_traced, envs.count, wanted)
        try:
            for move in moves:
                if listener is not None:
                    listener.add(*move)
                steps += envs.count
                if not latest.add(move.step):
                    break
        except EpisodesLost:
            if listener is not None:  # It has heard a part of a round that would be played again.
                raise
            continue
        horizon = latest.horizon
        if is_per_step and not latest.limits.is_per_step:  # The earlier rounds are no returns.
            rounds, episodes, is_per_step = [], [], False
        rounds.append(latest.episodes())
        episodes += rounds[-1]
        are_alike = are_alike and are_same(rounds[-1])
        if are_alike and wanted > 1 and not are_same([rounds[0][0], rounds[-1][0]]):
            horizon = horizon._replace(in_lockstep=True)
            episodes = [each[0] for each in rounds]
        elif not are_alike and len(rounds) == 2 and wanted > 1 and _is_repeat(*rounds):
            horizon = horizon._replace(repeats=True)
            episodes = rounds[0]
    if not spare_steps:
        del episodes[config.least_eval_episodes :]
    return EpisodeSample.of(episodes, horizon, steps, is_per_step, horizon.repeats)


def _is_repeat(first: list[ScoredEpisode], second: list[ScoredEpisode]) -> bool:
    """Whether each copy has played its episode again, and that is too much to be chance."""
    if not all(map(are_same, zip(first, second, strict=False))):
        return False
    counts = collections.Counter(episode.fingerprint for episode in first)
    return math.prod(counts[episode.fingerprint] / len(first) for episode in second) < _CHANCE


def _wanted(
    episodes: list[ScoredEpisode], least: int, width: int, steps: int, spare_steps: float
) -> int:
    """How many episodes the next round should have."""
    count = len(episodes)
    if count < least:
        return min(width, least - count)
    if count >= _MOST_EPISODES or steps * (1 + width / count) > spare_steps:
        return 0
    if count < _EPISODES_TO_BE_SURE:
        return width
    score = Score.of([episode.earned for episode in episodes])
    return 0 if score.margin <= _PRECISION * abs(score.mean) else width


class _Round:
    """Follows one episode in each of the first `wanted` of `count` environments."""

    def __init__(
        self,
        config: Config,
        horizon: Horizon,
        is_final: bool,
        is_traced: bool,
        count: int,
        wanted: int,
    ) -> None:
        self._config = config
        self._is_final = is_final
        self._is_traced = is_traced
        self._wanted = wanted
        self.horizon = horizon
        self.limits = limits_of(config, horizon, is_final)
        self._rewards: list[np.ndarray] = []
        self._is_playing = np.arange(count) < wanted
        self._lengths = np.zeros(count, int)  # Of the episodes that have ended.
        self._recent: collections.deque[Step] = collections.deque(maxlen=_STEPS_TO_BE_STUCK)
        self._fingerprints = [0] * count
        self._is_stuck = np.zeros(count, bool)

    def episodes(self) -> list[ScoredEpisode]:
        rewards, episodes = np.array(self._rewards), []
        for index in range(self._wanted):
            has_ended = not self._is_playing[index]
            length = self._lengths[index] if has_ended else len(rewards)
            episode = ScoredEpisode.of(
                rewards[:length, index],
                has_ended,
                self.limits,
                self._fingerprints[index] if self._is_traced else None,
                bool(self._is_stuck[index]),
            )
            episodes.append(episode)
        return episodes

    def add(self, step: Step) -> bool:
        """Counts a step, and says whether another is needed."""
        self._rewards.append(step.reward)
        time = len(self._rewards)
        if self._is_traced:
            self._trace(step)
        if step.final_observation is not None:
            self._end(self._is_playing & step.ended, step, time)
            if not self._is_playing.any():
                return False
        self._recent.append(step)
        if time == self.limits.cut_at:
            self._note_stuck(self._is_playing)
            return time < self.limits.wait and not self._is_stuck[self._is_playing].all()
        if time == self.limits.wait:
            self.horizon = self.horizon._replace(waited=time)
            return False
        return True

    def _end(self, ends: np.ndarray, step: Step, time: int) -> None:
        if not ends.any():
            return
        if self._is_final:
            self._note_stuck(ends & (step.discount != 0))
        self._is_playing &= ~ends
        self._lengths[ends] = time
        self.horizon = self.horizon.joined(Horizon(longest=time))
        if self.limits.is_per_step:  # The task has an end after all.
            self.limits = limits_of(self._config, self.horizon, self._is_final)

    def _trace(self, step: Step) -> None:
        rewards, ends = step.reward.tolist(), step.ended.tolist()
        for index in self._is_playing.nonzero()[0].tolist():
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
