"""Real actors, a real coordinator and real tables, with no learner."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from qfleet.actors.actor import Actor
from qfleet.actors.exploration import HeldExploration, epsilons, exploration_noise
from qfleet.agents.assemble import make_algorithm, make_layout
from qfleet.config.layers import new_config
from qfleet.config.presets import PLAIN
from qfleet.envs.batched import GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.spaces import make_spec
from qfleet.launch.tables import open_table
from qfleet.learners.coordinator import Coordinator
from qfleet.messages import Snapshot
from qfleet.replay.limiter import RateLimiter
from tests.actors.untrained import random_params
from tests.support import TABLES
from tests.toy_envs import Bandit, Counting


def spec_of(env):
    return make_spec(env.observation_space, env.action_space, {})


@contextlib.contextmanager
def fleet(spec, batches, staging=None, **settings):
    shape = {"actors": len(batches), "envs_per_actor": batches[0].count, "hidden_sizes": [4]}
    config = new_config(PLAIN, {"env": "unused", "min_replay_size": 1} | shape | settings)
    algorithm = make_algorithm(config, spec)
    coordinator = Coordinator(
        budget=config.steps,
        actors=config.actors,
        limiter=RateLimiter(None, 1, 1, 1),
        snapshot=Snapshot(0, random_params(algorithm)),
    )
    layout = make_layout(algorithm)
    with contextlib.closing(open_table(config, layout, None, staging)) as table:
        actors = [
            Actor(
                config,
                algorithm,
                layout,
                lambda _, envs=envs: envs,
                table,
                coordinator,
                slot,
                False,
            )
            for slot, envs in enumerate(batches)
        ]
        yield actors, table, coordinator


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("terminates", [True, False])
def test_no_transition_crosses_a_reset(mode, terminates):
    # In same-step mode Gymnasium itself loses a final observation whose array is reused.
    reuses = mode != AutoresetMode.SAME_STEP
    makers = [lambda n=n: Counting(n, n, terminates, reuses) for n in (3, 5)]
    spec = spec_of(Counting())
    if mode is None:
        envs = SyncEnvs([make() for make in makers], spec)
    else:
        envs = GymnasiumVectorEnvs(
            gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode), spec
        )
    with fleet(spec, [envs], n_step=1, discount=0.5, steps=64) as ([actor], table, coordinator):
        while actor.step(0):
            pass
        data = table.sample(2000).data
        assert len(table) == coordinator.env_steps
    s_tm1, s_t = (data[name]["observation"][:, 0] for name in ("s_tm1", "s_t"))
    np.testing.assert_array_equal(s_t - s_tm1, np.broadcast_to([0, 0, 1], s_t.shape))
    assert (data["r_t"] == 1).all()
    is_last = s_t[:, 2] == s_t[:, 0]
    np.testing.assert_array_equal(data["discount_t"], np.where(is_last & terminates, 0, 0.5))
    reports = coordinator.take_reports()
    assert {value for report in reports for value in report.episode_returns} == {3, 5}


def test_both_flags_mean_termination():
    env = gymnasium.wrappers.TimeLimit(Counting(length=1), max_episode_steps=1)
    envs = SyncEnvs([env], spec_of(env))
    envs.reset(0)
    assert envs.step(np.array([0])).discount == [0]


@pytest.mark.parametrize("replay", TABLES)
def test_sampled_stacks_are_what_the_actor_saw(replay):
    lengths = {0: 2, 1: 7, 2: 11, 3: 1000}
    spec = spec_of(Counting())
    batches = [
        SyncEnvs([Counting(name, lengths[name], name != 1) for name in names], spec)
        for names in ((0, 1), (2, 3))
    ]
    settings = {"frame_stack": 4, "n_step": 3, "max_replay_size": 100, "replay": replay}
    with fleet(spec, batches, block_steps=5, priority_exponent=0, **settings) as parts:
        (fast, slow), table, coordinator = parts
        for turn in range(45):
            assert (slow if turn % 15 in (0, 14) else fast).step(0)
            data = table.sample(300).data
            for s_tm1, s_t in zip(*(data[s]["observation"] for s in ("s_tm1", "s_t")), strict=True):
                name, episode, step = s_tm1[-1]
                for stack, newest in ((s_tm1, step), (s_t, min(step + 3, lengths[name]))):
                    seen = [[name, episode, max(0, newest - age)] for age in (3, 2, 1, 0)]
                    assert stack.tolist() == seen
        assert coordinator.env_steps > 4 * len(table)


def test_every_combination_of_a_multi_discrete_action_is_explored():
    taken = set()

    class Recording(Bandit):
        def step(self, action):
            taken.add(tuple(action))
            return super().step(action)

    env = Recording(sizes=[2, 3], start=[0, -1])
    with fleet(spec_of(env), [SyncEnvs([env], spec_of(env))], epsilon=1, block_steps=200) as parts:
        parts[0][0].step(0)
    assert taken == {(a, b) for a in (0, 1) for b in (-1, 0, 1)}


@pytest.mark.parametrize(("actors", "are_equal"), [(1, True), (2, False)])
def test_several_actors_compute_first_priorities(actors, are_equal):
    spec = spec_of(Counting())
    batches = [SyncEnvs([Counting()], spec) for _ in range(actors)]
    with fleet(spec, batches) as (roles, table, _):
        roles[0].step(0)
        assert (np.ptp(table.sample(200).probabilities) == 0) == are_equal


def test_the_ladder_spans_the_environments_of_all_actors():
    config = new_config("cartpole", {"actors": 2, "envs_per_actor": 4})
    rungs = sorted((e for slot in (0, 1) for e in epsilons(config, slot, 10**6)), reverse=True)
    assert rungs == pytest.approx([0.4**power for power in range(1, 9)])
    assert (epsilons(config, 0, config.min_replay_size - 1) == 1).all()


def test_the_schedule_falls_in_a_line_and_a_given_epsilon_wins():
    schedule = {"epsilon_start": 1, "epsilon_end": 0.2, "epsilon_decay_steps": 1000}
    config = new_config("cartpole", schedule)
    assert [epsilons(config, 0, n)[0] for n in (0, 500, 5000)] == pytest.approx([1, 0.6, 0.2])
    assert not epsilons(new_config("cartpole", schedule | {"epsilon": 0}), 0, 0).any()


def test_exploration_is_uniform_over_the_allowed_actions():
    q_values = np.array([[-np.inf, 1e9, 0, -5]] * 2, np.float32)
    noise = exploration_noise(np.array([0.0, 0.6]), (20_000, 2, 4), np.random.default_rng(0))
    greedy, exploring = (q_values + noise).argmax(axis=-1).T
    assert (greedy == 1).all()
    np.testing.assert_allclose(np.bincount(exploring) / 20_000, [0, 0.6, 0.2, 0.2], atol=0.01)
    assert 0 not in exploring


def test_a_held_action_outlasts_its_block():
    exploration = HeldExploration(3, (1, 1000), np.random.default_rng(0))
    blocks = [exploration.noise(np.ones(1), steps) for steps in (2, 2, 1, 7)]
    actions = np.concatenate(blocks).argmax(axis=-1).reshape(4, 3)
    assert (actions == actions[:, :1]).all()
    assert len(set(actions[:, 0])) == 4
