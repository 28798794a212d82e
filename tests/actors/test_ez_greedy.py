"""Repeats of a random action, against the zeta distribution."""

import jax
import numpy as np
import pytest
from scipy import stats

from qfleet.actors.exploration import EzGreedy
from qfleet.config.layers import new_config
from qfleet.launch.compiled.acting import CompiledActor
from qfleet.runs.task import Task
from tests.actors.untrained import Indifferent

COUNT, STEPS = 4000, 24


def assert_first_lengths_are_zeta(actions, slack=0.025):
    """Takes [time, environments]."""
    is_repeating = np.cumprod(actions == actions[0], axis=0).mean(axis=1)
    np.testing.assert_allclose(is_repeating, stats.zipf(2).sf(np.arange(STEPS)), atol=slack)


def test_lengths_have_a_heavy_tail_across_blocks():
    exploration = EzGreedy((COUNT, 2), np.random.default_rng(0))
    noise = np.concatenate([exploration.noise(np.ones(COUNT), 4) for _ in range(STEPS // 4)])
    assert_first_lengths_are_zeta(noise[..., 0])


def test_a_repeat_starts_with_chance_epsilon_and_ends_with_its_episode():
    exploration = EzGreedy((COUNT, 2), np.random.default_rng(0))
    assert exploration.noise(np.full(COUNT, 0.3), 1).any(axis=-1).mean() == pytest.approx(
        0.3, abs=0.02
    )
    exploration.end_episodes(np.arange(COUNT) < COUNT // 2)
    ended, others = exploration.noise(np.zeros(COUNT), 1).any(axis=-1).reshape(2, -1)
    assert not ended.any()
    assert others.mean() == pytest.approx(0.3 * stats.zipf(2).sf(1), abs=0.02)


def test_the_compiled_loop_repeats_alike():
    pytest.importorskip("gymnax")
    settings = {"launch": "compiled", "ez_greedy": True, "envs_per_actor": COUNT}
    settings |= {"block_steps": STEPS, "action_bins": 200}
    task = Task.of(new_config(None, {"env": "Pendulum-v1"} | settings))
    actor, key = (
        CompiledActor(task.config, Indifferent(task.algorithm), task.source.make(0)),
        jax.random.key(0),
    )

    @jax.jit
    def actions():
        return actor.block(None, actor.begin(key), key, 0, np.ones(COUNT))[1][0].a_tm1

    assert_first_lengths_are_zeta(actions())
