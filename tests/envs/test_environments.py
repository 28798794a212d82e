"""Users' environments, as they are, through whole runs."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

import qfleet
from qfleet.config.settings import Config
from qfleet.envs.actions import read_masks
from qfleet.envs.source import EnvSource
from qfleet.envs.spaces import make_spec
from tests.support import LAUNCHPAD, LOCAL, RAY, REVERB, in_full_only, last_state, toy, train_tiny
from tests.toy_envs import Bandit, Counting, Fork, Masked, Memory, Mixed, own_torso

pytestmark = pytest.mark.slow

LEARNS = {"steps": 2000, "samples_per_insert": 8, "learning_rate": 0.01, "epsilon": 0.5}
LEARNS |= {"target_update_period": 20, "batch_size": 32}
EVERYWHERE = [LOCAL, in_full_only(REVERB), in_full_only(LAUNCHPAD)]


def learned(run_dir, name, env_kwargs=None, **settings):
    train_tiny(run_dir, toy(name), env_kwargs=env_kwargs or {}, **LEARNS | settings)
    return qfleet.load(run_dir)


@pytest.mark.parametrize(
    ("cue", "pairing"),
    [
        ("kind", {}),
        ("image", {}),
        in_full_only(pytest.param("position", {"vectorization": "subprocess"})),
        pytest.param("parts", {"replay": "reverb"}, marks=pytest.mark.launchpad),
        pytest.param(
            "image", {"launch": "launchpad"}, marks=[pytest.mark.launchpad, pytest.mark.full]
        ),
    ],
)
def test_each_field_of_a_nest_reaches_the_network(run_dir, cue, pairing):
    policy = learned(run_dir, "Mixed", {"cue": cue}, **pairing)
    shown = [Mixed(cue).show(answer) for answer in (0, 1)]
    assert [policy(observation) for observation in shown] == [0, 1]
    assert policy(shown).tolist() == [0, 1]
    space = Mixed().observation_space
    batch = gymnasium.vector.utils.create_empty_array(space, 2)
    assert policy(gymnasium.vector.utils.concatenate(space, shown, batch)).tolist() == [0, 1]


def taxi():
    return max(name for name in gymnasium.registry if name.startswith("Taxi"))


@pytest.mark.parametrize("name", [in_full_only("FrozenLake-v1"), taxi(), "Blackjack-v1"])
def test_toy_text_needs_no_wrapper(run_dir, name):
    train_tiny(run_dir, name)
    env = gymnasium.make(name)
    observation, info = env.reset(seed=0)
    assert env.action_space.contains(qfleet.load(run_dir)(observation, info.get("action_mask")))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "least"),
    [("FrozenLake-v1", 0.6), (taxi(), 6), ("bsuite.environments.catch:Catch", 0.95)],
)
def test_defaults_learn_small_tasks(run_dir, name, least):
    if name.startswith("bsuite"):
        pytest.importorskip("bsuite")
    assert qfleet.train(env=name, run_dir=run_dir, eval_episodes=100).summary["eval_return"] > least


@pytest.mark.parametrize(
    "kwargs",
    [{"sizes": 3, "start": -1, "best": -1}, {"sizes": [2, 3], "start": [0, 4], "best": [1, 5]}],
)
def test_the_policy_gives_the_environments_own_actions(run_dir, kwargs):
    action = learned(run_dir, "Bandit", kwargs)(np.ones(1))
    assert Bandit(**kwargs).action_space.contains(action)
    assert np.array_equal(action, kwargs["best"])


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("info", {}),
        pytest.param(
            "info", {"vectorization": "subprocess", "agent": "c51"}, marks=pytest.mark.full
        ),
        ("observation", {"actors": 2}),
        pytest.param(
            "info", {"launch": "launchpad"}, marks=[pytest.mark.launchpad, pytest.mark.full]
        ),
    ],
)
def test_masks_hold_in_exploration_targets_and_the_policy(run_dir, source, settings):
    # The environment fails on a masked action, whose untrained value would beat the others.
    policy = learned(run_dir, "Masked", {"source": source}, n_step=1, discount=1, **settings)
    mask = np.array([0, 1, 1])
    shown = (0, mask) if source == "info" else ({"step": 0, "action_mask": mask},)
    assert policy(*shown) == 1
    np.testing.assert_allclose(policy.q_values(*shown), [-np.inf, -2, -3], atol=0.1)
    if source == "info":
        with pytest.raises(qfleet.InputError, match="action_mask"):
            policy(0)


def test_masks_for_each_dimension_combine():
    actions = make_spec(spaces.Discrete(1), spaces.MultiDiscrete([2, 3]), {}).actions
    [mask] = read_masks(actions, [(np.array([0, 1]), np.array([1, 0, 1]))])
    assert actions.table[mask].tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_callable_may_return_a_vector_environment(run_dir, mode):
    policy = learned(run_dir, "forks", {"mode": mode.value}, discount=0.8, steps=4000)
    np.testing.assert_allclose(policy.q_values(np.arange(5)), Fork.VALUES, atol=0.2)


@pytest.mark.parametrize("vectorization", ["sync", in_full_only("subprocess")])
def test_a_dm_env_keeps_its_discounts_and_values_are_in_raw_rewards(run_dir, vectorization):
    policy = learned(run_dir, "Fading", discount=1, reward_scale=0.5, vectorization=vectorization)
    np.testing.assert_allclose(policy.q_values({"x": np.ones(1)}), 2, atol=0.1)


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_an_id_registered_by_the_caller_reaches_every_role(run_dir, monkeypatch, pairing):
    registration = EnvSpec("Mine-v0", lambda: Counting(length=99), max_episode_steps=4)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", registration)
    assert train_tiny(run_dir, "Mine-v0", **pairing).summary["eval_return"] == 4


def test_a_mask_that_reset_did_not_give_is_not_ignored(run_dir):
    class Late(Masked):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {}

        def step(self, action):
            return super().step(1)

    with pytest.raises(qfleet.RunError, match="Give it in both"):
        train_tiny(run_dir, Late)


def test_auto_takes_the_native_vector_form():
    source = EnvSource(config := Config(env="CartPole-v1"))
    spec = source.inspect(config).spec
    kinds = [type(source.make_batched(spec, 2, way, 0)).__name__ for way in ("auto", "sync")]
    assert kinds == ["GymnasiumVectorEnvs", "SyncEnvs"]


@pytest.mark.full
@pytest.mark.parametrize("pairing", EVERYWHERE)
def test_a_frame_stack_gives_the_policy_a_memory(run_dir, pairing):
    policy = learned(run_dir, "Memory", frame_stack=2, normalize_observations=True, **pairing)
    env = Memory()
    for seed in range(6):
        policy.reset()
        observation, *_ = env.step(policy(env.reset(seed=seed)[0]))
        values = policy.q_values(observation)
        assert values.argmax() == policy(observation) == env.answer
        np.testing.assert_array_equal(policy.q_values(observation), values)
    assert last_state(run_dir)["params/normalizer/observation/variance"] != 1


@pytest.mark.parametrize("pays", [0.001, in_full_only(-500)])
def test_c51_fits_its_support_to_the_rewards(run_dir, pays):
    policy = learned(run_dir, "Bandit", {"pays": pays}, agent="c51")
    np.testing.assert_allclose(policy.q_values(np.ones(1)), [pays, 0, 0], atol=abs(pays) / 10)


@pytest.mark.full
@pytest.mark.parametrize(("v_max", "warnings"), [(1, 0), (0.5, 1)])
def test_mass_beyond_the_support_gets_one_warning(run_dir, capsys, v_max, warnings):
    learned(run_dir, "Bandit", agent="c51", v_min=0, v_max=v_max, steps=500)
    assert capsys.readouterr().err.count("piling up") == warnings


@pytest.mark.parametrize("pairing", EVERYWHERE)
def test_an_own_torso_is_trained_and_loading_never_imports_it(run_dir, pairing):
    settings = {"env_kwargs": {"best": 2}, "torso": own_torso}
    train_tiny(run_dir, toy("Bandit"), **LEARNS | settings | pairing)
    assert last_state(run_dir)["params/torso/mine/w"].shape == (1, 7)
    with pytest.raises(qfleet.InputError, match="torso=my_torso"):
        qfleet.load(run_dir)
    assert qfleet.load(run_dir, torso=own_torso)(np.ones(1)) == 2


@pytest.mark.parametrize("vectorization", ["sync", in_full_only("subprocess")])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reward", "reward is nan"),
        ("shape", r"observation/speed has shape \(3,\)"),
        ("nan", "observation/speed holds NaN"),
        ("range", "observation/gear holds a value outside"),
        ("missing", "observation/gear is missing"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_broken_spec_names_the_actor_and_the_field(run_dir, fault, message, vectorization):
    with pytest.raises(qfleet.RunError, match=f"actor 0.*{message}"):
        train_tiny(run_dir, toy("Faulty"), env_kwargs={"fault": fault}, vectorization=vectorization)
    assert all(np.isfinite(array).all() for array in last_state(run_dir).values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "Cartpole-v1"}, "Did you mean 'CartPole-v1'"),
        ({"env": "LunarLander-v2"}, "Did you mean 'LunarLander-v3'"),
        ({"env": "Pendulum-v1"}, "continuous"),
        ({"env": "no_such_module:make"}, "No module named 'no_such_module'"),
        ({"env": toy("Frok")}, "Did you mean 'Fork'"),
        ({"env": lambda: 3}, "not a Gymnasium, dm-env"),
        ({"env_kwargs": {"gravity": 1}}, "no keyword 'gravity'"),
        ({"env": toy("Bandit"), "env_kwargs": {"sizes": [99] * 3, "start": None}}, "combinations"),
        ({"max_replay_size": 10**9, "frame_stack": 999, "steps": 10**9}, r"GB.*Lower max_replay"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_and_other_bad_input_is_refused_before_anything_starts(run_dir, settings, message):
    with pytest.raises(qfleet.InputError, match=message):
        train_tiny(run_dir, **settings)
    assert not run_dir.exists()
