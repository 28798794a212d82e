"""The compiled launcher, with real gymnax and flashbax."""

import signal

import jax
import numpy as np
import pytest

import qfleet
from qfleet.agents.registry import AGENTS, OFFLINE
from qfleet.cli import main
from qfleet.config.layers import new_config
from qfleet.launch.compiled.device_loop import ReplayLoop, Schedule
from qfleet.launch.compiled.device_table import DeviceTable
from qfleet.learners.learner import first_state
from qfleet.replay.capacity import usable_memory
from qfleet.replay.items import Trajectory, n_step_transitions
from qfleet.runs.task import Task
from tests.agents.test_family import SHORT
from tests.support import (
    TINY,
    checkpoints_of,
    is_learning,
    last_state,
    qfleet_command,
    rows_of,
    same_arrays,
    summary_of,
    train_tiny,
)

pytest.importorskip("flashbax")

COMPILED = TINY | {"launch": "compiled"}
LADDER = "tests.launch.jax_envs:Ladder"
CUT_SHORT = "tests.launch.jax_envs:cut_short"


@pytest.mark.parametrize(
    ("given", "discounts"),
    [
        ({"env": LADDER}, [0.125, 0, 0, 0]),
        ({"env": CUT_SHORT}, [0.125, 0.125, 0.25, 0.5]),
        ({"env": CUT_SHORT, "truncation_ends": True}, [0.125, 0, 0, 0]),
    ],
    ids=["terminated", "truncated", "truncation_ends"],
)
def test_n_step_items_and_stacks_from_sequences_after_the_ring_wraps(given, discounts):
    settings = given | {"discount": 0.5, "frame_stack": 2, "max_replay_size": 44}
    task = Task.of(config := new_config(None, COMPILED | settings | {"min_replay_size": 9}))
    loop = ReplayLoop(config, task.algorithm, task.source.make(0), draws=256)

    @jax.jit
    def play():
        state = loop.begin(first_state(loop.update, 0), 0)
        state, totals = loop.run(
            state, jax.device_put(Schedule(5, np.ones((5, 4)), np.ones((5, 2)), np.zeros(5, int)))
        )
        return totals, loop._items(loop.table.sample(state.buffer, state.key).data)

    totals, batch = jax.device_get(play())
    assert (totals.episodes, totals.score) == (40, 400)
    s_tm1, s_t = (x["observation"][..., 0] for x in (batch.s_tm1, batch.s_t))
    assert {*map(tuple, np.column_stack([s_tm1, batch.r_t, batch.discount_t, s_t]).tolist())} == {
        (0, 0, 2.75, discounts[0], 2, 3),
        (0, 1, 4.5, discounts[1], 3, 4),
        (1, 2, 5, discounts[2], 3, 4),
        (2, 3, 4, discounts[3], 3, 4),
    }


@pytest.mark.parametrize(
    ("name", "end"), [("without_a_limit", (4, True, False)), ("one_short", (3, False, True))]
)
def test_an_episode_ends_where_the_environment_says(name, end):
    env = Task.of(new_config(None, {"env": f"tests.launch.jax_envs:{name}"})).source.make(0)
    env.reset(seed=0)
    assert next(x for x in (env.step(0)[1:4] for _ in range(9)) if any(x[1:])) == end


def test_a_factory_builds_the_same_environment_for_every_seed():
    source = Task.of(new_config(None, {"env": "tests.launch.jax_envs:as_long_as_its_seed"})).source
    assert source.make(3)._env.length == source.make(4)._env.length


@pytest.mark.full
def test_the_loop_gives_each_drawn_item_its_own_priority(tmp_path):
    settings = {"env": LADDER, "learning_rate": 1e-12, "n_step": 1, "priority_exponent": 1}
    # So that priorities are in the reward's units, and no running statistic moves the values.
    settings |= {"normalize_rewards": False, "normalize_observations": False}
    task = Task.of(config := new_config(None, COMPILED | settings | {"max_replay_size": 128}))
    loop = ReplayLoop(config, task.algorithm, task.source.make(0), draws=64)
    schedule = jax.device_put(Schedule(1, np.ones((1, 4)), np.ones((1, 2)), np.array([20])))
    state = jax.jit(lambda: loop.run(loop.begin(first_state(loop.update, 0), 0), schedule)[0])()
    loop.table.save(state.buffer, tmp_path)
    steps = jax.tree.map(lambda x: np.concatenate(x[:, :8]), state.buffer.experience)
    q_tm1, q_t = (
        task.algorithm.choose(state.learner.params, None, x).values
        for x in (steps.s_tm1, steps.s_t)
    )
    errors = steps.reward + steps.discount * q_t.max(axis=1) - q_tm1[np.arange(32), steps.a_tm1]
    np.testing.assert_allclose(np.load(tmp_path / "weights.npy").ravel(), abs(errors), atol=1e-4)


def named_steps(names):
    names = np.array([names], np.int32)
    return Trajectory(names, names, names, names, names < 0, names)


def shares(table, buffer):
    sample = jax.device_get(jax.jit(table.sample)(buffer, jax.random.PRNGKey(0)))
    names = sample.data.a_tm1[:, 0]
    np.testing.assert_allclose(
        np.bincount(names)[names] / len(names), sample.probabilities, atol=0.01
    )
    return dict(zip(names.tolist(), sample.probabilities.tolist(), strict=True))


def test_priorities_shape_the_draws_leave_no_drift_and_survive_saving(tmp_path):
    table = DeviceTable(envs=1, capacity=3, window=1, exponent=0.5, draws=900)
    empty = jax.tree.map(lambda x: x[0, 0], named_steps([0]))
    add, update = jax.jit(table.add), jax.jit(table.update_priorities)
    buffer, keys = add(table.empty(empty), named_steps([0, 1])), np.arange(2)
    buffer = update(buffer, keys, np.array([1.0, 16]))
    assert shares(table, buffer) == pytest.approx({0: 0.2, 1: 0.8})
    buffer = add(buffer, named_steps([2]))
    assert shares(table, buffer)[2] == pytest.approx(4 / 9)

    table.save(add(buffer, named_steps([3])), tmp_path)
    shorter = DeviceTable(envs=1, capacity=2, window=1, exponent=1, draws=900)
    assert shares(shorter, shorter.restore(shorter.empty(empty), tmp_path)) == {2: 0.5, 3: 0.5}
    table.save(buffer, tmp_path)
    longer = DeviceTable(envs=1, capacity=9, window=1, exponent=1, draws=900)
    restored = longer.restore(longer.empty(empty), tmp_path)
    assert shares(longer, restored) == pytest.approx({0: 1 / 33, 1: 16 / 33, 2: 16 / 33})

    for priorities in (*10 ** np.random.default_rng(0).uniform(-8, 16, (200, 2)), [1.0, 9]):
        buffer = update(buffer, keys, np.array(priorities))
    assert shares(table, buffer) == pytest.approx({0: 1 / 8, 1: 3 / 8, 2: 4 / 8})


def test_no_return_spans_a_resume(tmp_path):
    table = DeviceTable(envs=1, capacity=8, window=2, exponent=1, draws=64)
    empty = table.empty(jax.tree.map(lambda x: x[0, 0], named_steps([0])))
    table.save(jax.jit(table.add)(empty, named_steps([1, 2])), tmp_path)
    buffer = jax.jit(table.add)(table.restore(empty, tmp_path), named_steps([3, 4]))
    steps = jax.jit(table.sample)(buffer, jax.random.PRNGKey(0)).data
    batch = n_step_transitions(steps, np.arange(64), np.zeros(64, int), n_step=2)
    assert {*zip(batch.s_tm1.tolist(), batch.s_t.tolist(), strict=True)} == {(1, 2), (2, 2), (3, 4)}


def test_a_run_learns_the_values_keeps_its_ratio_and_resumes_on_either_launcher(run_dir, capsys):
    settings = {"discount": 0.5, "samples_per_insert": 12.5, "learning_rate": 0.02, "steps": 2000}
    settings |= {"target_update_period": 10, "eval_every": 500, "epsilon": 1}
    settings |= {"max_replay_size": 5000}
    summary = train_tiny(run_dir, LADDER, launch="compiled", **settings).summary
    assert 2000 <= summary["env_steps"] < 2032
    assert summary["samples_per_insert"] == pytest.approx(12.5, rel=0.02)
    assert (summary["eval_return"], summary["episodes"]) == (10, summary["env_steps"] / 4)
    assert [row["eval_return"] for row in rows_of(run_dir) if "eval_return" in row] == [10] * 4
    values = qfleet.load(run_dir, last=True).q_values(np.arange(4.0)[:, None])
    np.testing.assert_allclose(values.mean(axis=1), [3.25, 4.5, 5, 4], atol=0.4)

    resumed = qfleet.resume(run_dir, steps=2100).summary
    assert rows_of(run_dir)[-1]["replay_size"] == resumed["env_steps"]
    assert resumed["learner_steps"] > summary["learner_steps"]
    assert "refills" not in capsys.readouterr().err
    assert qfleet.resume(run_dir, steps=2400, launch="local").summary["eval_return"] == 10
    assert "The saved replay is flashbax, not embedded" in capsys.readouterr().err


@pytest.mark.full
def test_seeds_run_at_once_each_as_it_would_alone_and_resume_together(tmp_path, capsys):
    settings = COMPILED | {"env": "CartPole-v1", "epsilon": 1, "priority_exponent": 0}
    results = qfleet.train(seeds=[3, 4], run_dir=tmp_path / "both", **settings)
    alone = last_state(qfleet.train(seed=4, run_dir=tmp_path / "alone", **settings).run_dir)
    three, four = (last_state(result.run_dir) for result in results)
    for name in alone:
        np.testing.assert_allclose(four[name], alone[name], atol=1e-4, err_msg=name)
    assert not same_arrays(three, four)
    assert main(["resume", str(tmp_path / "both"), "--steps", "700", "--progress"]) == 0
    assert capsys.readouterr().err.count("Training dqn") == 1
    assert [summary_of(result.run_dir)["env_steps"] for result in results] == [704, 704]


@pytest.mark.full
def test_a_seed_is_untouched_by_its_neighbour_and_all_save_at_the_same_steps(tmp_path):
    settings = COMPILED | {"env": "CartPole-v1", "steps": 20_000, "epsilon": 0.2}
    for other in (3, 5):
        qfleet.train(
            seeds=[other, 4], run_dir=tmp_path / str(other), checkpoint_every=0.1, **settings
        )
    assert same_arrays(last_state(tmp_path / "3/seed-4"), last_state(tmp_path / "5/seed-4"))
    three, four = ([x.name for x in checkpoints_of(tmp_path / f"3/seed-{n}")] for n in (3, 4))
    assert three == four


def test_every_seed_counts_towards_the_memory(run_dir):
    size = usable_memory() // 300
    with pytest.raises(qfleet.InputError, match="for each of 3 seeds"):
        qfleet.train(
            seeds=range(3), env="CartPole-v1", run_dir=run_dir, max_replay_size=size, **COMPILED
        )
    assert not run_dir.exists()


@pytest.mark.full
@pytest.mark.parametrize("agent", [name for name in AGENTS if name not in OFFLINE])
def test_each_agent_finds_the_best_door_that_is_allowed(run_dir, agent):
    settings = {"agent": agent, "epsilon": 1, "learning_rate": 0.01, "steps": 1500}
    settings |= SHORT if agent == "r2d2" else {}
    result = train_tiny(run_dir, "tests.launch.jax_envs:Doors", launch="compiled", **settings)
    assert result.summary["eval_return"] == 1
    assert 0.35 < np.mean([row["episode_return"] for row in rows_of(run_dir)]) < 0.65


@pytest.mark.full
def test_each_branch_of_an_action_finds_its_best_bin(run_dir):
    settings = {"agent": "bdq", "action_bins": 3, "learning_rate": 0.01, "steps": 1500}
    result = train_tiny(run_dir, "tests.launch.jax_envs:Aim", launch="compiled", **settings)
    assert result.summary["eval_return"] == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": "tests.envs.test_games:ThreeLives"}, "written in JAX"),
        ({"env": "LunarLander-v3"}, "Unknown gymnax environment"),
        ({"agent": "dqfd", "demonstrations": "shown.npz"}, "cannot have demonstrations"),
        ({"agent": "r2d2", "max_replay_size": 400}, "max_replay_size below"),
        ({"actors": 2}, "several actors"),
        ({"samples_per_insert": None}, "take turns"),
        ({"replay": "embedded"}, "cannot use replay=embedded"),
        ({"max_replay_size": 10**9, "frame_stack": 1000}, "this machine has"),
    ],
)
def test_what_cannot_be_compiled_is_refused(run_dir, settings, words):
    with pytest.raises(qfleet.InputError, match=words):
        train_tiny(run_dir, launch="compiled", **settings)
    assert not run_dir.exists()


@pytest.mark.full
def test_a_nan_reward_is_named_and_the_checkpoint_stays_finite(run_dir):
    settings = {"launch": "compiled", "env_kwargs": {"length": 50, "poison": 40}}
    with pytest.raises(qfleet.RunError, match="reward holds NaN"):
        train_tiny(run_dir, LADDER, checkpoint_every=1e-9, **settings)
    assert all(np.isfinite(array).all() for array in last_state(run_dir).values())


@pytest.mark.full
def test_runs_repeat_however_their_blocks_are_grouped(tmp_path):
    settings = {"launch": "compiled", "steps": 20_000, "eval_max_steps": 2}
    for every in (0, 64):  # Each evaluation ends a group of blocks.
        train_tiny(tmp_path / str(every), eval_every=every, **settings)
    assert same_arrays(last_state(tmp_path / "0"), last_state(tmp_path / "64"))


@pytest.mark.full
def test_ctrl_c_takes_a_checkpoint_of_every_seed(tmp_path):
    words = ("train", "minatar", "--seeds", 0, 1)
    with qfleet_command(tmp_path, *words, launch="compiled", run_dir="all") as command:
        command.wait_until(lambda: is_learning(tmp_path / "all/seed-1"))
        command.process.send_signal(signal.SIGINT)
        assert command.finish() == 130, command.output
    steps = [int(last_state(tmp_path / f"all/seed-{seed}")["steps"]) for seed in (0, 1)]
    assert steps[0] == steps[1] > 0


@pytest.mark.full
def test_cartpole_is_solved(run_dir):
    result = qfleet.train("cartpole", launch="compiled", run_dir=run_dir, progress=False)
    assert result.summary["eval_return"] >= 475
