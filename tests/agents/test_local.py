import collections
import contextlib
import dataclasses
import pickle
import re

import dm_env
import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

import qfleet
from qfleet.agents import DQN, DQNConfig, DQNFromConfig, Rainbow, RainbowConfig, RainbowFromConfig
from qfleet.config.settings import LearningSettings, NetworkSettings
from tests.support import TABLES, in_full_only
from tests.toy_envs import Fading, Fork

SPEC = qfleet.make_environment_spec(Fork())
QUICK = {
    "discount": Fork.DISCOUNT,
    "n_step": 2,
    "epsilon": 0.5,
    "batch_size": 32,
    "samples_per_insert": 16,
    "min_replay_size": 50,
    "target_update_period": 20,
    "learning_rate": 0.02,
}


def table_of_values(observation):
    return hk.Linear(2)(jax.nn.one_hot(observation, 5))


def features(observation):
    return jax.nn.one_hot(observation, 5)


class Plain:
    def init(self, key):
        return jnp.zeros((5, 2))

    def apply(self, params, observation):
        return params[observation]


def values_of(agent):
    return np.array([agent.q_values(state) for state in range(5)])


def trained(agent, steps=2500):
    qfleet.EnvironmentLoop(Fork(), agent).run(num_steps=steps)
    agent.update(wait=True)
    return agent


def test_defaults_are_a_runs_but_for_rainbows_parts():
    declared = dataclasses.asdict(LearningSettings()) | dataclasses.asdict(NetworkSettings())
    head = dict.fromkeys(["dueling", "noisy", "distributional"], True)
    head |= {"hidden_sizes": (128,), "layer_norm": False}
    for config, parts in [
        (DQNConfig(), {"epsilon": 0.05}),
        (RainbowConfig(), {"epsilon": None, **head}),
    ]:
        found = dataclasses.asdict(config)
        assert found == {name: declared.get(name) for name in found} | parts


def test_rainbows_default_head_is_that_of_the_states_which_earlier_releases_saved():
    [variables] = Rainbow(SPEC, features, max_gradient_norm=np.inf).get_variables()
    shapes = {name: x["w"].shape for name, x in variables["head"].items() if name != "support"}
    assert shapes == {
        "advantage_hidden": (5, 128),
        "advantage": (128, 2 * 51),
        "value_hidden": (5, 128),
        "value": (128, 51),
    }


@pytest.mark.parametrize(
    "network", [hk.transform(table_of_values), hk.without_apply_rng(hk.transform(table_of_values))]
)
def test_a_transformed_network_learns_as_its_function_does(network):
    plain, transformed = (trained(DQN(SPEC, x, **QUICK), 200) for x in (table_of_values, network))
    assert transformed.learner_steps > 0
    np.testing.assert_equal(transformed.get_variables(), plain.get_variables())


@pytest.mark.parametrize("network", [table_of_values, Plain()], ids=["function", "init-and-apply"])
def test_dqn_learns_the_true_values(network):
    agent = trained(DQN(SPEC, network, **QUICK))
    np.testing.assert_allclose(values_of(agent), Fork.VALUES, atol=0.1)
    assert agent.select_action(0, greedy=True) == 1


@pytest.mark.parametrize("replay", TABLES)
def test_rainbow_learns_the_true_values(replay):
    config = RainbowConfig(**QUICK, hidden_sizes=[16], replay=replay)
    with contextlib.closing(RainbowFromConfig(SPEC, features, config)) as agent:
        np.testing.assert_allclose(values_of(trained(agent)), Fork.VALUES, atol=0.2)


def test_the_same_seed_and_settings_give_the_same_parameters():
    first = trained(DQN(SPEC, Plain(), **QUICK), 300).get_variables(["policy"])
    again = trained(DQNFromConfig(SPEC, Plain(), DQNConfig(**QUICK)), 300).get_variables([""])
    other = trained(DQN(SPEC, Plain(), **QUICK, seed=2), 300).get_variables(["policy"])
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_saved_state_restores_into_a_new_agent_and_is_not_changed_by_later_learning():
    agent = trained(DQN(SPEC, table_of_values, **QUICK), 300)
    state, values, steps = agent.save(), values_of(agent), agent.learner_steps
    assert steps == pytest.approx((300 - 50) * 16 / 32, abs=4)
    assert not re.search(b"qfleet|optax|jax", pickle.dumps(state))
    fresh = DQN(SPEC, table_of_values, **QUICK)
    for learning in (agent, fresh):
        learning.restore(state)
        trained(learning, 100)
    fresh.restore(state)
    np.testing.assert_array_equal(values_of(fresh), values)
    assert fresh.learner_steps == steps
    with pytest.raises(qfleet.InputError, match="another network"):
        DQN(SPEC, Plain()).restore(state)
    with pytest.raises(qfleet.InputError, match="format version 2"):
        fresh.restore(state | {"format_version": 2})


@pytest.mark.parametrize("given", [{}, {"v_min": 2}])
def test_a_state_saved_with_the_fixed_support_of_earlier_releases_keeps_its_values(given):
    old = Rainbow(SPEC, features, **QUICK, **{"v_min": -10, "v_max": 10} | given)
    new = Rainbow(SPEC, features, **QUICK, seed=2, **given)
    new.restore(old.save())
    np.testing.assert_allclose(values_of(new), values_of(old), atol=1e-5)


def test_dqn_refuses_rainbows_config():
    with pytest.raises(qfleet.InputError, match="DQN needs a DQNConfig"):
        qfleet.agents.DQNFromConfig(SPEC, Plain(), qfleet.agents.RainbowConfig())


def test_rainbow_without_noise_still_explores_and_a_narrow_support_is_reported(capsys):
    settings = {name: value for name, value in QUICK.items() if name != "epsilon"}
    agent = Rainbow(SPEC, features, noisy=False, v_min=0, v_max=0.5, **settings)
    assert {int(agent.select_action(0)) for _ in range(500)} == {0, 1}
    trained(agent, 200)
    assert capsys.readouterr().err.count("piling up") == 1


def test_an_abandoned_episode_is_not_joined_to_the_next():
    settings = QUICK | {"n_step": 3, "epsilon": 1, "block_steps": 1}
    agent = DQN(SPEC, Plain(), **settings)
    for _ in range(500):
        agent.observe_first(dm_env.restart(0))
        agent.observe(0, dm_env.transition(1.0, 1))
        agent.update()
    assert agent.q_values(0)[0] == pytest.approx(1, abs=0.1)


def test_the_environments_own_discounts_count():
    def network(observation):
        return hk.Linear(2)(observation["x"])

    agent = DQN(qfleet.make_environment_spec(Fading()), network, **QUICK | {"discount": 1})
    qfleet.EnvironmentLoop(Fading(), agent).run(num_episodes=300)
    np.testing.assert_allclose(agent.q_values({"x": np.ones(1)}), 2, atol=0.05)


def test_the_network_gets_named_tuples_and_actions_keep_their_range_and_type():
    pair = collections.namedtuple("Pair", "left right")
    spec = SPEC._replace(
        observations=pair(specs.Array((1,), np.float32), specs.Array((1,), np.float32)),
        actions=specs.BoundedArray((), np.int32, 4, 5),
    )
    agent = DQN(spec, lambda x: jnp.hstack([x.left, x.right]), epsilon=0)
    action = agent.select_action(pair(np.zeros(1), np.ones(1)))
    assert (action, action.dtype) == (5, np.int32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DQN(SPEC, table_of_values, nstep=3), "Did you mean 'n_step'"),
        (lambda: DQN(SPEC, features), "there are 2 actions"),
        (lambda: DQN(SPEC, "mlp"), "Haiku function"),
        (lambda: DQNConfig(epsilon=2), "at most 1"),
        (lambda: Rainbow(SPEC, features, v_min=20, v_max=10), "must be below v_max"),
        (lambda: DQN(SPEC, Plain()).observe(0, dm_env.transition(0.0, 0)), "observe_first"),
        (
            lambda: DQN(qfleet.make_environment_spec(gymnasium.make("Pendulum-v1")), features),
            "continuous",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(qfleet.InputError, match=message):
        make()


@pytest.mark.launchpad
@pytest.mark.parametrize("kind", ["dqn", in_full_only("rainbow")])
def test_agents_learn_inside_acmes_own_loop_on_reverb(kind):
    import acme
    from acme.utils import loggers
    from acme.wrappers import single_precision, step_limit

    from qfleet.envs.adapters.dm import as_dm_env

    env = single_precision.SinglePrecisionWrapper(step_limit.StepLimitWrapper(as_dm_env(Fork()), 4))
    spec = acme.make_environment_spec(env)
    if kind == "dqn":
        agent = DQN(spec, table_of_values, **QUICK, replay="reverb")
    else:
        agent = Rainbow(spec, features, **QUICK, v_min=0, v_max=8, replay="reverb")
    for interface in (acme.Actor, acme.VariableSource, acme.Saveable):
        assert all(callable(getattr(agent, name)) for name in interface.__abstractmethods__)
    logger = loggers.InMemoryLogger()
    with contextlib.closing(agent):
        acme.EnvironmentLoop(env, agent, logger=logger).run(num_episodes=700)
        np.testing.assert_allclose(values_of(agent), Fork.VALUES, atol=0.25)
    assert logger.data[-1]["steps"] == 2800
