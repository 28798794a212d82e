"""EnvPool, pgx, Jumanji, and a vector that is already made."""

import functools

import gymnasium
import jax
import numpy as np
import pytest

import qfleet
from qfleet.config.settings import Config
from qfleet.envs.batched import GymnasiumVectorEnvs
from qfleet.envs.make import Blueprint, borrow_vector
from tests.envs.stepping import batch_of, inspected, random_play, steps_of
from tests.support import in_full_only, rows_of, same_arrays, train_tiny
from tests.toy_envs import Fork


def single(env, **env_kwargs):
    pytest.importorskip(env.partition(":")[0])
    return inspected(env, env_kwargs=env_kwargs).factory.make(0)


def test_a_vector_that_is_handed_over_is_learned_and_left_open(run_dir):
    vector = gymnasium.vector.SyncVectorEnv([Fork] * 3)
    settings = {"discount": 0.8, "epsilon": 0.5, "steps": 4000, "samples_per_insert": 8}
    settings |= {"learning_rate": 0.01, "target_update_period": 20, "batch_size": 32}
    result = train_tiny(run_dir, vector, **settings)
    values = qfleet.load(run_dir, last=True).q_values(np.arange(5))
    np.testing.assert_allclose(values, Fork.VALUES, atol=0.15)
    assert qfleet.resume(run_dir, env=vector, steps=4100).summary["env_steps"] > 4000
    assert (result.summary["eval_return"], vector.closed) == (4, False)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_such_a_vector_starts_afresh_each_time_that_it_is_borrowed(mode):
    vector = gymnasium.vector.SyncVectorEnv([Fork] * 3, autoreset_mode=mode)
    found = inspected(**borrow_vector({"env": vector}))
    for steps in (4, 5, 6):  # Some of these end just as an episode does.
        np.testing.assert_equal(random_play(found, steps=steps), random_play(found, steps=steps))
    assert not vector.closed


def test_such_a_vector_cannot_serve_two_actors(run_dir):
    with pytest.raises(qfleet.InputError, match="serves one actor"):
        train_tiny(run_dir, gymnasium.vector.SyncVectorEnv([Fork]), actors=2)


def test_the_step_on_which_envpool_resets_is_no_transition():
    pytest.importorskip("envpool")
    steps = steps_of("envpool:CartPole-v1", count=8, max_episode_steps=3)
    assert [step.taken.all() for step in steps] == [True, True, True, False] * 2
    assert [step.ended.all() for step in steps] == [False, False, True, False] * 2
    assert all(step.discount.all() for step in steps)
    # The cart moves by its velocity for 0.02 s, so this is where the last step led.
    before, final = steps[1].observation["observation"], steps[2].final_observation["observation"]
    np.testing.assert_allclose(final[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-6)


def test_envpool_follows_the_seed_of_a_reset():
    env = single("envpool:CartPole-v1")
    first, other, again = (env.reset(seed=seed)[0].tolist() for seed in (1, 2, 1))
    assert first == again != other


def test_play_on_envpool_repeats():
    pytest.importorskip("envpool")
    found = inspected("envpool:CartPole-v1")
    *_, steps = played = random_play(found, steps=80)
    assert any(step.ended.any() for step in steps)
    np.testing.assert_equal(random_play(found, steps=80), played)


def test_envpools_mask_is_found_and_its_copies_still_step_together():
    pytest.importorskip("envpool")
    random = np.random.default_rng(0)
    with batch_of(inspected("envpool:Play2048-v1"), 4) as envs:
        assert isinstance(envs, GymnasiumVectorEnvs)
        observation = envs.reset(0)
        for _ in range(40):  # A forbidden move would end the game.
            step = envs.step((observation["action_mask"] + random.random((4, 4))).argmax(-1))
            assert not step.ended.any()
            observation = step.observation


def test_a_made_envpool_for_two_players_is_refused():
    envpool = pytest.importorskip("envpool")
    with pytest.raises(qfleet.InputError, match="2 players in each copy"):
        inspected(lambda: envpool.make_gymnasium("TicTacToe-v1", num_envs=2))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_of_ale_must_reset_what_it_ends(mode):
    ale = pytest.importorskip("ale_py.vector_env")

    def ends(**options):
        make = functools.partial(ale.AtariVectorEnv, "breakout", 1, autoreset_mode=mode, **options)
        env = Blueprint.of(Config(env=make)).make(0)
        env.reset(seed=0)
        return sum(env.step(np.ones(1, int))[2][0] for _ in range(130))

    assert ends() == 1
    assert ends(episodic_life=True) > 4
    with pytest.raises(qfleet.InputError, match="Leave out its life_loss_info"):
        ends(life_loss_info=True)


def test_an_envpool_that_answers_in_parts_is_refused(run_dir):
    envpool = pytest.importorskip("envpool")
    with pytest.raises(qfleet.InputError, match="Leave out its batch_size"):
        train_tiny(run_dir, envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("envpool:CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("envpool:TicTacToe-v1", "2 players in each copy.*pgx"),
        ("pgx:2049", "Did you mean '2048'"),
        ("pgx:sparrow_mahjong", "has 3.*seat=player_0"),
        in_full_only(pytest.param("jumanji:Snak-v1", "Did you mean 'Snake-v1'")),
    ],
)
def test_an_id_that_cannot_be_played_is_explained(env, words):
    with pytest.raises(qfleet.InputError, match=words):
        single(env)


def test_a_game_of_pgx_is_found_though_its_module_has_been_imported():
    pytest.importorskip("pgx.tic_tac_toe")
    assert single("pgx:tic_tac_toe").players == ("player_0", "player_1")


@pytest.mark.full
def test_jumanji_steps_as_it_does_alone():
    env = single("jumanji:Knapsack-v1")
    own, key = env._env, jax.random.PRNGKey(3)
    now, (state, timestep) = env.begin(key), own.reset(key)
    advance, step = jax.jit(env.advance), jax.jit(own.step)
    while not timestep.last():
        action = timestep.observation.action_mask.argmax()
        (now, outcome), (state, timestep) = advance(key, now, action), step(state, action)
        assert (outcome.reward, outcome.terminated) == (timestep.reward, timestep.last())
        assert same_arrays(*jax.device_get((outcome.observation, timestep.observation._asdict())))
    assert not now.observation["packed_items"].any()


@pytest.mark.full
@pytest.mark.parametrize(
    ("env", "agent", "launch"),
    [
        ("pgx:2048", "pqn", "compiled"),
        ("pgx:2048", "dqn", "local"),
        ("jumanji:Game2048-v1", "dqn", "compiled"),
    ],
)
def test_2048_is_played_by_its_rules(run_dir, env, agent, launch):
    pytest.importorskip(env.partition(":")[0])
    train_tiny(run_dir, env, agent=agent, launch=launch, steps=2000, epsilon=1, eval_max_steps=9)
    # In pgx a forbidden move ends the game with -1. Random play gets about 1,000.
    returns = [row["episode_return"] for row in rows_of(run_dir) if "episode_return" in row]
    assert len(returns) > 4
    assert min(returns) > 100


@pytest.mark.full
def test_a_table_of_allowed_combinations_holds_in_the_compiled_loop(run_dir):
    generator = pytest.importorskip("jumanji.environments.logic.minesweeper.generator")
    from jumanji.environments import Minesweeper

    def without_mines():  # A square that is opened twice ends the game.
        return Minesweeper(generator.UniformSamplingGenerator(3, 4, 0))

    train_tiny(run_dir, without_mines, launch="compiled", agent="pqn", epsilon=1)
    assert {row["episode_return"] for row in rows_of(run_dir)} == {12}


@pytest.mark.full
def test_jumanji_may_show_values_just_outside_its_own_spaces():
    assert single("jumanji:TSP-v1").reset(seed=0)[0]["position"] == -1
    steps = steps_of("jumanji:Snake-v1", count=2, time_limit=2)
    assert steps[-1].final_observation["observation/step_count"].max() == 2
