"""The count of an episode's different observations, against a set of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qfleet.actors.carry import VISITED, Carry, Inputs, Visits
from qfleet.config.layers import new_config
from qfleet.envs.batched import Step
from qfleet.launch.compiled.acting import CompiledActor
from qfleet.runs.task import Task

COUNTING = Inputs((Visits(),))


def test_an_actor_counts_each_environments_own_episode():
    random, count = np.random.default_rng(0), 5

    def draw():
        return {"a": random.integers(2, size=(count, 2, 2)), "b": random.random(count) < 0.5}

    def keys(observation):
        return [b"".join(x[i].tobytes() for x in observation.values()) for i in range(count)]

    first = draw()
    carry = Carry.begin(COUNTING, first)
    assert not carry.newest[VISITED].any()
    seen = [{key} for key in keys(first)]
    for _ in range(300):
        shown, ended, ones = draw(), random.random(count) < 0.05, np.ones(count)
        final = {name: x[ended] for name, x in draw().items()}
        step = Step(shown, ended, ones > 0, ones, ones, ended, final)
        carry, step = carry.after_step(COUNTING, ones, step, None)
        before = np.array([len(x) - 1 for x in seen])
        np.testing.assert_array_equal(step.final_observation[VISITED], before[ended])
        seen = [{k} if x else s | {k} for k, x, s in zip(keys(shown), ended, seen, strict=True)]
        assert step.observation[VISITED].tolist() == [len(x) - 1 for x in seen]


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("dtype", "beside", "first", "step"),
    [
        ("float32", 0, 0, 1),
        ("float32", 1.7e9, 0, 1),
        ("float32", -3e38, 0, 1e-30),
        ("int32", 0, 1_700_000_000, 1),
        ("int32", 1_700_000_000, -5, 1),
    ],
)
def test_a_change_is_new_beside_numbers_of_any_size(xp, dtype, beside, first, step):
    def shown(place):
        return {"x": xp.asarray(np.array([[beside, first + step * place]], dtype))}

    carry, counts = Carry.begin(COUNTING, shown(0), xp=xp), []
    for place in (1, 2, 1, 0, 3):
        carry, _ = carry.advance(COUNTING, None, None, shown(place), xp.array([False]), None, xp)
        counts.append(carry.newest[VISITED].item())
    assert counts == [1, 2, 2, 2, 3]


def test_the_compiled_loop_counts_alike():
    pytest.importorskip("gymnax")
    settings = {"launch": "compiled", "novelty_bonus": 1, "block_steps": 64, "envs_per_actor": 2}
    settings |= {"env": "FourRooms-misc", "env_kwargs": {"max_steps_in_episode": 20}}
    task, key = Task.of(new_config(None, settings)), jax.random.PRNGKey(0)
    actor = CompiledActor(task.config, task.algorithm, task.source.make(0))
    _, (steps, _) = actor.block(task.algorithm.init(key), actor.begin(key), key, 0, np.ones(2))
    steps, seen = jax.tree.map(lambda x: np.asarray(x[:, 0]), steps), set()
    assert steps.ended.any()
    for time, ended in enumerate(steps.ended):
        seen.add(steps.s_tm1["observation"][time].tobytes())
        assert steps.s_tm1[VISITED][time] == len(seen) - 1
        seen |= set() if ended else {steps.s_t["observation"][time].tobytes()}
        assert steps.s_t[VISITED][time] == len(seen) - 1
        seen = set() if ended else seen
