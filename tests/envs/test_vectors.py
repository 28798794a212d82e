"""Every way of stepping copies together gives what the environment alone would."""

import contextlib
import multiprocessing
import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from qfleet.config.settings import Config
from qfleet.envs.source import EnvSource


class Quirky(gymnasium.Env):
    """Pays 1 for each step, and has one habit that Gymnasium's vectors dislike."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.MultiDiscrete([2, 2])

    def __init__(self, habit):
        self.habit = habit
        if habit == "has a child":
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start()
            child.join()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), self.info()

    def step(self, action):
        if self.habit == "dies" and multiprocessing.current_process().name.endswith("-0"):
            os._exit(3)
        reward = np.ones(1) if self.habit == "reward in an array" else 1
        return np.zeros(1, np.float32), reward, self.np_random.random() < 0.3, False, self.info()

    def info(self):
        return {
            "ragged info": {"contacts": np.zeros(self.np_random.integers(2, 6))},
            "mask as a list": {"action_mask": [1, 1, 0, 1]},
        }.get(self.habit, {})


def steps_of(env, vectorization="auto", count=30, **env_kwargs):
    source = EnvSource(config := Config(env=env, env_kwargs=env_kwargs, envs_per_actor=3))
    spec = source.inspect(config).spec
    with contextlib.closing(source.make_batched(spec, 3, vectorization, 0)) as envs:
        envs.reset(0)
        return [envs.step(np.full(3, time % 2)) for time in range(count)]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "habit", ["ragged info", "reward in an array", "has a child", "mask as a list"]
)
def test_a_subprocess_takes_what_works_without_one(habit):
    steps = steps_of(Quirky, "subprocess", habit=habit)
    assert any(step.ended.any() for step in steps)
    assert all(np.array_equal(step.reward, step.taken) for step in steps)


@pytest.mark.filterwarnings("ignore:.*pending call")
def test_a_dead_subprocess_is_named_and_the_others_are_ended():
    before = set(multiprocessing.active_children())
    with pytest.raises(ChildProcessError, match="environment 0 died with status 3"):
        steps_of(Quirky, "subprocess", habit="dies")
    assert set(multiprocessing.active_children()) <= before


def test_masks_as_lists_survive_a_partial_reset():
    def make():
        makers = [lambda: Quirky("mask as a list")] * 3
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
