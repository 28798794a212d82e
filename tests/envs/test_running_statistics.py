"""Wrappers whose statistics no policy could take along."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import qfleet
from tests.envs.quirky import Alternating, Cue, doubled, planned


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
    ],
)
def test_they_are_refused_by_name(env, wrapper):
    with pytest.raises(qfleet.InputError, match=f"^{wrapper} keeps running statistics"):
        planned(env)


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeReward, Centred])
def test_so_they_are_around_an_id(wrapper):
    with pytest.raises(qfleet.InputError, match=f"^{wrapper.__name__} keeps"):
        planned("CartPole-v1", wrappers=[wrapper])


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
    ],
)
def test_other_wrappers_are_accepted(env):
    assert planned(env).task.spec.actions.count == 3
