"""A little random play before a new run, which shows how episodes end and how rewards come.

The automatic discount rests on the first, and the way of learning on the second.
"""

import contextlib

import numpy as np

from qfleet.config.resolve import Survey
from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.make import EnvFactory
from qfleet.envs.metering import StepMeter
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.timing import UNTIMED
from qfleet.errors import InputError, spell_setting
from qfleet.seeds import own_global_generators

_FEWEST_STEPS, _MOST_USUAL_STEPS = 40, 2000
_MOST_STEPS = 10_000  # Enough for a year of hours.
_ENOUGH_STEPS, _ENOUGH_EPISODES = 300, 10
# So many steps, or so many episodes, must agree. Fewer might do so by chance.
_TELLING_STEPS, _TELLING_EPISODES = 20, 3
_TICK_TOLERANCE = 0.01  # A clock that counts in fractions is rounded to float32.
_DENSE_SHARE = 0.05  # Of the steps, whose reward is not the commonest one.
_MOST_EVENTS = 3  # So few different rewards mark events, such as a goal and a fault.


def take_survey(factory: EnvFactory, spec: Spec, config: Config) -> tuple[Survey, int]:
    """What random play shows, and the steps that it took. The run's seed has no part in it.

    It takes up to a thirtieth of `steps`, or a tenth to see where a clock runs out. A counter may
    never run out, so on any budget there is a limit.
    """
    copies = factory.fixed_count or 1
    most = min(_MOST_STEPS, config.steps // 10, config.steps_beside_training() // 2) // copies
    usual = min(most, min(_MOST_USUAL_STEPS, config.steps // 30) // copies)
    if usual < _FEWEST_STEPS:
        return Survey(), 0
    vectorization = config.vectorization if factory.has_workers(config.vectorization) else "sync"
    play, meter = _RandomPlay(spec), StepMeter()
    # The run will meet any fault too, and explain it.
    with own_global_generators(0), contextlib.suppress(Exception):
        envs = factory.make_batched(spec, 1, vectorization, 0)
        meter = envs.meter
        with contextlib.closing(envs):
            play.run(envs, usual, most)
    return play.survey(), meter.count


def require_measured(factory: EnvFactory, spec: Spec, config: Config) -> int:
    """Refuses a measured name that random play never meets, and gives the steps that this took.

    A name may be absent from most steps, so a misspelt one would seem to keep any upper limit.
    """
    keys = factory.blueprint.measured
    if not keys:
        return 0
    if spec.players:
        raise InputError(f"Measures are one player's. Name the player by {spell_setting('seat')}.")
    most = min(_MOST_STEPS, config.steps_beside_training() // 4) // (factory.fixed_count or 1)
    vectorization = config.vectorization if factory.has_workers(config.vectorization) else "sync"
    random, is_absent = np.random.default_rng(0), np.ones(len(keys), bool)
    with (
        own_global_generators(0),
        contextlib.closing(factory.make_batched(spec, 1, vectorization, 0)) as envs,
    ):
        observation = envs.reset(0)
        for _ in range(max(1, most if config.max_simulator_steps else _MOST_STEPS)):
            actions = spec.random_actions(observation, random)
            try:
                step = envs.step(np.resize(actions, (envs.count, *actions.shape[1:])))
            except SpecError as error:
                raise InputError(str(error)) from None
            assert step.amounts is not None
            observation, is_absent = step.observation, is_absent & np.isnan(step.amounts).all(0)
            if not is_absent.any():
                return envs.meter.count
        source = "agent.measure" if spec.has_events and not spec.deciders else "info"
        raise InputError(
            f"{keys[is_absent.argmax()]!r} is measured, but {source} had no such name in "
            f"{envs.meter.count:,} steps of random play. Check its spelling. If it is rare, give "
            "it as 0 in the other steps."
        )


class _RandomPlay:
    """The record of one copy's random play. In a vector, that is the first copy."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._lengths: list[int] = []  # Of the episodes that terminated.
        self._has_time_limit = False
        self._last_rewards: list[float] = []  # Of the steps that ended an episode.
        self._rewards: list[float] = []  # Of the other steps.
        self._durations: list[float] = []  # Negative where a step gave none.
        self._last_turns = {0: 0}  # The step of each stream's latest decision in this episode.
        self._waits: list[int] = []  # The steps from one decision of a stream to its next.
        self._candidates_dwindle = bool(spec.candidates)
        # Which numbers may be clocks: they begin each episode alike, and move by a steady tick.
        self._start = self._tick = np.empty(0)
        self._may_be_clock = np.empty(0, bool)

    def run(self, envs: BatchedEnv, usual: int, most: int) -> None:
        random, observation, length = np.random.default_rng(0), envs.reset(0), 0
        self._start = self._numbers(observation)
        self._may_be_clock = np.ones(len(self._start), bool)
        for time in range(most):
            if self._has_seen_enough(time, usual):
                return
            before, mask = self._numbers(observation), observation.get(MASK, 0)
            actions = self._spec.random_actions(observation, random)  # One row, unless masked.
            step = envs.step(np.resize(actions, (envs.count, *actions.shape[1:])))
            observation = step.observation
            if step.first[0]:
                self._may_be_clock &= self._numbers(observation) == self._start
            length += step.taken[0]
            if step.taken[0]:
                self._durations.append(UNTIMED if step.duration is None else step.duration[0])
            if step.events:
                self._note_turn(step.events[0].stream, time + 1, step.ended[0])
            if self._candidates_dwindle and not step.ended[0]:
                self._candidates_dwindle = observation[MASK].sum() < np.sum(mask)
            if step.ended[0]:
                self._note_end(step.reward[0], length, is_truncated=bool(step.discount[0]))
                length = 0
            elif step.taken[0]:
                self._note_step(step.reward[0], self._numbers(observation) - before)

    def survey(self) -> Survey:
        rewards = self._rewards + self._last_rewards
        if len(rewards) < _TELLING_STEPS:
            return Survey()
        timed = [duration for duration in self._durations if duration >= 0]
        is_timed = 2 * len(timed) > len(self._durations)  # Not if it only tells of whole episodes.
        counts = np.unique(rewards, return_counts=True)[1]
        are_often_paid = counts.max() <= (1 - _DENSE_SHARE) * len(rewards)
        are_amounts = are_often_paid and len(counts) > _MOST_EVENTS
        is_a_rate = is_timed and np.count_nonzero(rewards) >= _DENSE_SHARE * len(rewards)
        return Survey(
            has_dense_rewards=bool(are_amounts or is_a_rate),
            shows_time=self._has_clock and bool(self._last_rewards),
            why_it_ends=None if self._has_time_limit else self._why_it_ends(),
            seems_endless=not (self._lengths or self._has_clock),
            mean_duration=float(np.mean(timed) * np.mean(self._waits or 1)) if is_timed else 0,
        )

    @property
    def _has_clock(self) -> bool:
        return len(self._rewards) >= _TELLING_STEPS and bool(self._may_be_clock.any())

    def _has_seen_enough(self, time: int, usual: int) -> bool:
        if time >= usual:
            return bool(self._last_rewards) or not self._has_clock
        has_seen_ends = self._has_time_limit or len(self._lengths) >= _ENOUGH_EPISODES
        return has_seen_ends and time >= _ENOUGH_STEPS

    def _note_step(self, reward: float, change: np.ndarray) -> None:
        if not self._rewards:
            self._tick = change
        self._may_be_clock &= abs(change - self._tick) < _TICK_TOLERANCE * abs(self._tick)
        self._rewards.append(reward)

    def _note_turn(self, stream: int, time: int, has_ended: bool) -> None:
        if has_ended:
            self._last_turns = {0: time}
            return
        if stream in self._last_turns:
            self._waits.append(time - self._last_turns[stream])
        self._last_turns[stream] = time

    def _note_end(self, reward: float, length: int, is_truncated: bool) -> None:
        self._last_rewards.append(reward)
        if is_truncated:
            self._has_time_limit = True
        else:
            self._lengths.append(int(length))

    def _why_it_ends(self) -> str | None:
        if len(self._rewards) < _TELLING_STEPS or len(self._lengths) < _TELLING_EPISODES:
            return None
        if len(set(self._lengths)) == 1:
            return f"as every episode ends after {self._lengths[0]:,} steps"
        if self._candidates_dwindle:
            return "as every step leaves fewer candidates"
        if max(self._rewards) < 0 and not self._spec.has_events:
            return "as episodes end, and every step until then costs"
        return None

    def _numbers(self, observation: Observation) -> np.ndarray:
        """All that the copy shows, but for images and lists."""
        parts = [observation[x.name][0] for x in self._spec.fields if not (x.is_image or x.row)]
        return np.concatenate([np.empty(0), *parts], axis=None)
