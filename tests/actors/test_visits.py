"""The count of an episode's different observations, against a set of them."""

import jax
import numpy as np
import pytest

from qfleet.actors.context import Context
from qfleet.agents.compiled.acting import CompiledActor
from qfleet.agents.task import Task
from qfleet.configs.layers import new_config
from qfleet.envs.batched import Step
from qfleet.envs.spec import VISITED


def test_an_actor_counts_each_environments_own_episode():
    random, count = np.random.default_rng(0), 5

    def draw():
        return {"a": random.integers(2, size=(count, 2, 2)), "b": random.random(count) < 0.5}

    def keys(observation):
        return [b"".join(x[i].tobytes() for x in observation.values()) for i in range(count)]

    context, first = Context(None, counts_visits=True), draw()
    assert not context.first(first)[VISITED].any()
    seen = [{key} for key in keys(first)]
    for _ in range(300):
        shown, ended, ones = draw(), random.random(count) < 0.05, np.ones(count)
        final = {name: x[ended] for name, x in draw().items()}
        step = context.after(ones, Step(shown, ended, ones > 0, ones, ones, ended, final))
        before = np.array([len(x) - 1 for x in seen])
        np.testing.assert_array_equal(step.final_observation[VISITED], before[ended])
        seen = [{k} if x else s | {k} for k, x, s in zip(keys(shown), ended, seen, strict=True)]
        assert step.observation[VISITED].tolist() == [len(x) - 1 for x in seen]


@pytest.mark.slow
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
