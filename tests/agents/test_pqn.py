"""PQN: its returns on paper, and whole runs on tasks with known values."""

from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import pytest

import qfleet
from qfleet.actors.forward import Choice
from qfleet.config.settings import LearningSettings
from qfleet.learners.update import RolloutUpdate
from qfleet.replay.items import Rollouts
from tests.agents.recall import GuardedCue
from tests.agents.test_family import learn, task
from tests.agents.test_memory import play, recall
from tests.support import in_full_only, last_state, same_arrays, toy, train_tiny
from tests.toy_envs import Chain, Fork


def update_with(choose, updates=1, batch_size=1):
    objective = SimpleNamespace(choose=choose, trace_decay=0.5, optimizers={})
    objective.observe = lambda params, _: params
    return RolloutUpdate(objective, LearningSettings(batch_size=batch_size), updates)


def shows_its_value(params, key, s):
    return Choice(jax.numpy.stack([s["x"] - 1, s["x"]], axis=-1))


def rollout(discount_t, ended, is_valid=(True,) * 4, state=None):
    s_tm1, s_t = ({"x": np.float32([x])} for x in ([1, 2, 3, 4], [8, 16, 32, 64]))
    arrays = map(np.array, ([[0] * 4], [[1.0, 2, 3, 4]], [discount_t], [ended]))
    return Rollouts(s_tm1, *arrays, s_t, np.array([is_valid]), state)


@pytest.mark.parametrize(
    ("discount", "ends", "returns"),
    [(0.5, False, [5.75, 11, 20, 36]), (0.5, True, [5.5, 10, 20, 36]), (0, True, [3.5, 2, 20, 36])],
    ids=["goes on", "time limit", "termination"],
)
def test_returns_when_the_second_step_ends_an_episode_or_not(discount, ends, returns):
    # G = r + d (G' + v) / 2: the last is 4 + 64 / 2, and the third is 3 + (36 + 32) / 4.
    steps = rollout([0.5, discount, 0.5, 0.5], [False, ends, False, False])
    assert update_with(shows_its_value).returns({}, steps)[0].tolist() == returns


def test_a_next_value_is_that_of_the_memory_after_the_step():
    def sums_what_it_sees(params, key, s):
        total = s["state"] + s["x"][:, None]
        return Choice(total, state=total)

    steps = rollout([1.0] * 4, [True] * 4, state=np.full((1, 4, 1), 100.0))
    returns = update_with(sums_what_it_sees).returns({}, steps)
    assert returns[0].tolist() == [1 + 109, 2 + 118, 3 + 135, 4 + 168]


def test_each_pass_has_every_step_once_and_gives_a_reset_no_weight():
    steps = rollout([0.5] * 4, [False] * 4, [True, False, True, True])
    state = SimpleNamespace(params={}, key=np.uint32([0, 1]), steps=jax.numpy.int32(0))
    state._replace = lambda **_: state
    batches = jax.tree.map(lambda x: x[None], steps)
    prepared = update_with(shows_its_value, 20, 2).begin(state, batches, None, (1, 1))[1]
    passes = np.reshape(prepared.picks, (10, 4))
    assert (np.sort(passes) == range(4)).all()
    assert len(np.unique(passes, axis=0)) > 1
    assert (prepared.weights == (prepared.picks != 1)).all()


def vector_of_forks():
    return gymnasium.vector.SyncVectorEnv([Fork] * 4)  # It spends a step on each reset.


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (vector_of_forks, {}),
        in_full_only(pytest.param(toy("Fork"), {"actors": 2, "epsilon": 0.5})),
        in_full_only(pytest.param(toy("Fork"), {"hl_gauss": True, "v_min": 0, "v_max": 6})),
    ],
)
def test_values_are_right_across_terminations_and_time_limits(run_dir, env, settings):
    learn(run_dir, env, "pqn", **{"discount": 0.8, "epsilon": 0.5, "steps": 12_000} | settings)
    values = qfleet.load(run_dir, last=True).q_values(np.arange(5))
    np.testing.assert_allclose(values, Fork.VALUES, atol=0.15)


@pytest.mark.full
def test_lambda_0_leaves_exploration_out_of_the_values(run_dir):
    settings = {"discount": 0.5, "epsilon": 1, "trace_decay": 0, "frame_stack": 2, "steps": 6000}
    learn(run_dir, toy("Chain"), "pqn", **settings)
    values = qfleet.load(run_dir, last=True).q_values(0)
    np.testing.assert_allclose(values, Chain.VALUES[0], atol=0.02)


@pytest.mark.full
def test_it_remembers_a_cue_under_masks(run_dir):
    settings = {"memory": "gru", "memory_size": 16, "batch_size": 2, "block_steps": 10}
    train_tiny(run_dir, recall("GuardedCue"), agent="pqn", steps=6000, **settings)
    policy = qfleet.load(run_dir, last=True)
    assert [play(policy, GuardedCue(), seed) for seed in range(8)] == [1] * 8


@pytest.mark.parametrize("memory", ["none", in_full_only("gru")])
def test_the_compiled_loop_learns_the_return_and_resumes(run_dir, memory):
    pytest.importorskip("gymnax")
    settings = {"launch": "compiled", "discount": 0.5, "trace_decay": 1, "learning_rate": 0.01}
    settings |= {"block_steps": 8, "samples_per_insert": 8, "memory": memory, "steps": 6000}
    train_tiny(run_dir, "tests.launch.jax_envs:Ladder", agent="pqn", **settings)
    assert qfleet.resume(run_dir, steps=6400).summary["env_steps"] == 6400
    values = qfleet.load(run_dir, last=True).q_values(np.zeros(1))
    np.testing.assert_allclose(values, 1 + 2 / 2 + 3 / 4 + 4 / 8, atol=0.05)


@pytest.mark.full
def test_a_team_learns(run_dir):
    assert learn(run_dir, task("Pair"), "pqn", steps=6000).summary["eval_return"] == 1.5


def test_runs_repeat_and_store_no_replay_or_target(tmp_path, capsys):
    for name in "ab":
        result = train_tiny(tmp_path / name, agent="pqn", vectorization="sync", n_step=2)
    assert "n_step has no effect on pqn" in capsys.readouterr().err
    assert same_arrays(state := last_state(tmp_path / "a"), last_state(tmp_path / "b"))
    assert not any(name.startswith("target") for name in state)
    assert not list(result.run_dir.glob("checkpoints/replay*"))
    # Five rollouts of 128 steps, the last of them short, and two passes in batches of 16.
    assert (result.summary["env_steps"], result.summary["learner_steps"]) == (600, 5 * 16)
    resumed = qfleet.resume(result.run_dir, steps=728).summary
    assert (resumed["learner_steps"], resumed["dropped_transitions"]) == (6 * 16, 0)
    assert "refills" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"launch": "ray"}, "rollouts would be stale"),
        ({"launch": "launchpad"}, "rollouts would be stale"),
        ({"replay": "reverb"}, "keeps no replay"),
        ({"samples_per_insert": None}, "passes over a rollout"),
        ({"learner_devices": 2}, "one device"),
    ],
)
def test_what_cannot_serve_it_is_refused_with_the_reason(run_dir, settings, words):
    with pytest.raises(qfleet.InputError, match=words):
        train_tiny(run_dir, agent="pqn", **settings)
    assert not run_dir.exists()


@pytest.mark.full
def test_dqn_and_pqn_can_start_from_each_other(tmp_path):
    train_tiny(tmp_path / "a", agent="pqn")
    train_tiny(tmp_path / "b", agent="dqn", init_from=tmp_path / "a", steps=1)
    train_tiny(tmp_path / "c", agent="pqn", init_from=tmp_path / "b", learning_rate=0)
    first, last = (qfleet.load(tmp_path / name).q_values(np.ones(4)) for name in "ac")
    np.testing.assert_array_equal(first, last)
