"""Every way of stepping copies together gives what the environment alone would."""

import multiprocessing
import os

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

import qfleet
from tests.envs.stepping import inspected, random_play, steps_of


class Quirky(gymnasium.Env):
    """Pays 1 for each step, and has habits that Gymnasium's vectors dislike."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.MultiDiscrete([2, 2])

    def __init__(self, habits):
        self.habits = habits
        if "has a child" in habits:
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start()
            child.join()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), self.info()

    def step(self, action):
        if "dies" in self.habits:
            os._exit(3)
        reward = np.ones(1) if "reward in an array" in self.habits else 1
        return np.zeros(1, np.float32), reward, self.np_random.random() < 0.3, False, self.info()

    def info(self):
        info = {}
        if "ragged info" in self.habits:
            info["contacts"] = np.zeros(self.np_random.integers(2, 6))
        if "mask as a list" in self.habits:
            info["action_mask"] = [1, 1, 0, 1]
        return info


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_subprocess_takes_what_works_without_one():
    habits = ["ragged info", "reward in an array", "has a child", "mask as a list"]
    found = inspected(Quirky, env_kwargs={"habits": habits})
    *_, steps = played = random_play(found, "subprocess", copies=1)
    assert any(step.ended.any() for step in steps)
    assert all(step.reward.tolist() == [1] for step in steps)
    np.testing.assert_equal(played, random_play(found, "sync", copies=1))


def test_a_dead_subprocess_is_named_and_the_others_are_ended():
    found = inspected(Quirky, env_kwargs={"habits": ["dies"]}, max_restarts=0)
    before = set(psutil.Process().children())
    with pytest.raises(qfleet.RunError, match=r"(?s)worker 0 \(environments 0\).*status 3"):
        random_play(found, "subprocess", copies=2)
    assert set(psutil.Process().children()) <= before


def test_masks_as_lists_survive_a_partial_reset():
    def make():
        makers = [lambda: Quirky(["mask as a list"])] * 3
        return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="Disabled")

    steps = steps_of(make)
    assert any(step.ended.sum() == 1 for step in steps)
    assert all((step.observation["action_mask"] == [1, 1, 0, 1]).all() for step in steps)


@pytest.mark.parametrize("limit", [-1, None])
def test_no_time_limit_is_not_a_limit_of_one_step(limit):
    steps = steps_of("CartPole-v1", count=5, max_episode_steps=limit)
    assert not any(step.ended.any() for step in steps)


def test_an_id_may_have_only_a_vector_form(monkeypatch):
    entry = gymnasium.spec("CartPole-v1").vector_entry_point
    monkeypatch.setitem(gymnasium.registry, "Many-v0", EnvSpec("Many-v0", vector_entry_point=entry))
    assert steps_of("Many-v0", count=1)[0].reward.tolist() == [1, 1, 1]


@pytest.mark.full
def test_phys2d_copies_move_while_another_resets():
    pytest.importorskip("flax")
    states = [step.observation["observation"] for step in steps_of("phys2d/CartPole-v1", count=80)]
    assert np.diff(states, axis=0).any(axis=-1).all()
