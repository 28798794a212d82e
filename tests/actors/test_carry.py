"""What an episode keeps: the count of visits against a set, and an input of the test's own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qfleet
from qfleet.actors.carry import VISITED, Carry, Input, Inputs, LastAction, LastReward, Tally, Visits
from qfleet.config.layers import new_config
from qfleet.envs.batched import Step, SyncEnvs
from qfleet.launch.compiled.acting import CompiledActor
from qfleet.runs.task import Task
from tests.actors.test_actor import fleet, spec_of
from tests.actors.untrained import Indifferent
from tests.policy.test_export import exported, save_policy
from tests.toy_envs import Counting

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


def test_the_compiled_loop_counts_alike_and_shows_a_new_input(earned):
    pytest.importorskip("gymnax")
    settings = {"launch": "compiled", "novelty_bonus": 1, "block_steps": 64, "envs_per_actor": 2}
    settings |= {"env": "FourRooms-misc", "env_kwargs": {"max_steps_in_episode": 20}}
    task, key = Task.of(new_config(None, settings)), jax.random.PRNGKey(0)
    actor = CompiledActor(task.config, Indifferent(task.algorithm), task.source.make(0))
    steps = jax.jit(lambda: actor.block(None, actor.begin(key), key, 0, np.ones(2))[1][0])()
    steps, seen = jax.tree.map(lambda x: np.asarray(x)[:, 0], steps), set()
    expected = 1
    for shown, reward, ended in zip(steps.s_tm1["earned"], steps.reward, steps.ended, strict=True):
        assert shown == expected
        expected = 1 if ended else expected + reward + 1
    assert steps.ended.any()
    for time, ended in enumerate(steps.ended):
        seen.add(steps.s_tm1["observation"][time].tobytes())
        assert steps.s_tm1[VISITED][time] == len(seen) - 1
        seen |= set() if ended else {steps.s_t["observation"][time].tobytes()}
        assert steps.s_t[VISITED][time] == len(seen) - 1
        seen = set() if ended else seen


class Earned(Input):
    """An input that qfleet lacks: the episode's return so far, plus 1 for each observation."""

    name = "earned"

    def after_action(self, kept, action, reward, xp):
        return {"earned": (kept["earned"] + reward).astype(np.float32)}

    def after_observation(self, kept, observation, xp):
        return {"earned": kept["earned"] + 1}

    def features(self, shown):
        return shown[:, None]


@pytest.fixture
def earned(monkeypatch):
    """Lists the input, which is all that adding one takes."""
    usual = Inputs.of

    def with_earned(*arguments):
        inputs = usual(*arguments)
        return dataclasses.replace(inputs, each=(*inputs.each, Earned()))

    monkeypatch.setattr(Inputs, "of", with_earned)


def test_an_input_at_every_row_of_a_log_on_paper():
    inputs = Inputs((LastAction(()), LastReward(), Earned()))
    actions, rewards = np.array([1, 0, 0, 0, 2, 1, 0]), np.array([10.0, 20, 0, 0, 5, 7, 0])
    found = inputs.along_episodes({"x": np.zeros(7)}, actions, rewards, np.array([0, 3, 4, 7]))
    assert found["last_action"].tolist() == [-1, 1, 0, -1, -1, 2, 1]
    assert found["last_reward"].tolist() == [0, 10, 20, 0, 0, 5, 7]
    assert found["earned"].tolist() == [1, 12, 33, 1, 1, 7, 15]


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_new_episode_keeps_nothing_of_the_last_on_paper(xp):
    inputs = Inputs((Earned(),), frame_stack=2)
    carry = Carry.begin(inputs, {"x": xp.array([1, 2])}, xp=xp)
    shown, first = {"x": xp.array([3, 4])}, xp.array([False, True])
    carry, at_end = carry.advance(inputs, xp.zeros(2), xp.array([10.0, 20]), shown, first, None, xp)
    assert carry.shown["x"].tolist() == [[1, 3], [4, 4]]
    assert carry.shown["earned"].tolist() == [[1, 12], [1, 1]]
    assert at_end["earned"][1] == 21


def test_the_first_players_return_on_paper():
    tally = Tally.begin(1)
    for reward, discount in [(1, -1), (2, 1), (4, -1), (8, 0)]:
        tally = tally.after(np.array([reward]), np.array([discount]))
    assert tally.earned == 1 - 2 - 4 + 8


def test_a_new_input_reaches_a_loaded_policy_and_onnx(tmp_path, earned):
    save_policy(tmp_path, hidden_sizes=(16,), activation="tanh")
    policy, session = qfleet.load(tmp_path), exported(tmp_path)
    observation, state, seen = np.ones((1, 6), np.float32), np.zeros((1, 3), np.float32), []
    for reward, expected in [(0, 1), (0.5, 2.5), (-2, 1.5)]:
        state[0, -1] = reward
        values, _, state = session.run(None, {"observation": observation, "state": state})
        policy(observation, reward=reward)
        np.testing.assert_allclose(values, policy.q_values(observation), atol=1e-5)
        assert state[0, 0] == expected
        seen.append(values.tobytes())
    assert len(set(seen)) == 3


def test_a_new_input_reaches_replay(earned):
    spec = spec_of(Counting())
    with fleet(spec, [SyncEnvs([Counting(length=3)], spec)], n_step=1) as ([actor], table, _):
        actor.step(0)
        data = table.sample(100).data
    for side in ("s_tm1", "s_t"):
        steps = data[side]["observation"][:, 0, 2]  # Each paid 1.
        final = (side == "s_t") & (steps == 3)  # A final observation is not looked at.
        np.testing.assert_array_equal(data[side]["earned"][:, 0], 1 + 2 * steps - final)
