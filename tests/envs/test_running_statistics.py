"""Wrappers whose statistics no policy could take along."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import qfleet
from tests.envs.quirky import Alternating, Cue, Guarded, doubled, planned
from tests.envs.stepping import tried


class Centred(gymnasium.ObservationWrapper):
    total = count = 0

    def observation(self, observation):
        self.total, self.count = self.total + observation, self.count + 1
        return observation - self.total / self.count


class Scaled(gymnasium.RewardWrapper):
    total = 1

    def reward(self, reward):
        self.total += reward
        return (reward + 1) / self.total


class Noisy(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.default_rng().random(3, np.float32)


class Tariffs(gymnasium.RewardWrapper):
    """Takes them in turn, one for each episode."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return self.env.reset(**options)

    def reward(self, reward):
        return reward - self.episodes % 30


class Days(Cue):
    """Each episode is of the next day, whatever its seed."""

    day = 0

    def show(self):
        self.day += not self.time
        return super().show() / np.float32(self.day)


def normalised():
    return wrappers.NormalizeObservation(Cue())


def frozen():
    env = normalised()
    env.update_running_mean = False
    return env


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("env", "wrapper"),
    [
        (lambda: doubled(normalised()), "NormalizeObservation"),
        (lambda: wrappers.NormalizeReward(Cue()), "NormalizeReward"),
        (lambda: SyncVectorEnv([normalised] * 2), "NormalizeObservation"),
        (lambda: AsyncVectorEnv([normalised]), "NormalizeObservation"),
        (
            lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Cue])),
            "NormalizeObservation",
        ),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Cue])), "NormalizeReward"),
        (lambda: doubled(Centred(doubled(Cue()))), "Centred"),
        (lambda: Scaled(Cue()), "Scaled"),
        (lambda: Centred(Days()), "Centred"),
        (lambda: SyncVectorEnv([lambda: Centred(Cue())] * 2), "Centred"),
        (lambda: SyncVectorEnv([lambda: Scaled(Days())] * 2), "Scaled"),
    ],
)
def test_they_are_refused_by_name(env, wrapper):
    with pytest.raises(qfleet.InputError, match=f"^{wrapper} keeps running statistics"):
        tried(env)


def test_so_they_are_over_a_wrapper_that_draws_from_the_simulators_generator():
    class Drawing(gymnasium.RewardWrapper):
        def reward(self, reward):
            return reward + self.np_random.random()

    with pytest.raises(qfleet.InputError, match=r"^Scaled keeps"):  # `Guarded` allows no slip.
        tried(lambda: Scaled(Drawing(Guarded("info/action_mask"))))


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeReward, Centred])
def test_so_they_are_around_an_id(wrapper):
    with pytest.raises(qfleet.InputError, match=f"^{wrapper.__name__} keeps"):
        tried("CartPole-v1", wrappers=[wrapper])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "env",
    [
        frozen,
        lambda: AsyncVectorEnv([frozen]),
        lambda: wrappers.FrameStackObservation(Cue(), 3),
        lambda: wrappers.RecordEpisodeStatistics(Cue()),
        lambda: doubled(Alternating()),
        lambda: Noisy(Cue()),
        lambda: Noisy(Days()),
        lambda: Tariffs(Days()),
        lambda: Tariffs(gymnasium.make("CartPole-v1")),
        lambda: SyncVectorEnv([lambda: Tariffs(Cue())] * 2),
        lambda: wrappers.FrameStackObservation(doubled(Days()), 3),
        lambda: wrappers.StickyAction(Days(), 0.25),
        lambda: SyncVectorEnv([lambda: doubled(Days())] * 2),
        lambda: SyncVectorEnv([lambda: Noisy(Cue())] * 2),
        lambda: wrappers.vector.ClipReward(SyncVectorEnv([Cue, Days]), 0, 0.5),
    ],
)
def test_other_wrappers_are_accepted(env):
    assert tried(env).actions.count in (2, 3)


def test_a_new_run_makes_that_trial():
    with pytest.raises(qfleet.InputError, match=r"^Centred keeps"):
        planned(Cue, wrappers=[Centred])
