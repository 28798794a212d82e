"""Users' environments as they are: in a batch, and through a few whole runs."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

import qfleet
from qfleet.envs.actions import read_masks
from qfleet.envs.batched import GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.spaces import make_spec
from tests.envs.quirky import QUICK, Cue, Guarded, doubled, train_cue
from tests.envs.stepping import batch_of, inspected, random_play
from tests.support import LAUNCHPAD, LOCAL, RAY, REVERB, in_full_only, last_state, toy, train_tiny
from tests.toy_envs import Bandit, Masked, Memory, Mixed, own_torso

LEARNS = {"steps": 2000, "samples_per_insert": 8, "learning_rate": 0.01, "epsilon": 0.5}
LEARNS |= {"target_update_period": 20, "batch_size": 32}
EVERYWHERE = [LOCAL, in_full_only(REVERB), in_full_only(LAUNCHPAD)]


def learned(run_dir, name, env_kwargs=None, **settings):
    train_tiny(run_dir, toy(name), env_kwargs=env_kwargs or {}, **LEARNS | settings)
    return qfleet.load(run_dir)


class AnyCue(Mixed):
    """Each episode shows its answer in another field."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice(list(self.observation_space))
        return self.show(self.answer), {}


@pytest.mark.parametrize("pairing", [LOCAL, REVERB, in_full_only(LAUNCHPAD)])
def test_each_field_of_a_nest_reaches_the_network(run_dir, pairing):
    train_tiny(run_dir, AnyCue, **LEARNS | pairing)
    policy, space = qfleet.load(run_dir, last=True), Mixed().observation_space
    for cue in space:
        shown = [Mixed(cue).show(answer) for answer in (0, 1)]
        assert [policy(observation) for observation in shown] == [0, 1], cue
        assert policy(shown).tolist() == [0, 1]
        batch = gymnasium.vector.utils.create_empty_array(space, 2)
        assert policy(gymnasium.vector.utils.concatenate(space, shown, batch)).tolist() == [0, 1]


def taxi():
    return max(name for name in gymnasium.registry if name.startswith("Taxi"))


@pytest.mark.parametrize(
    ("name", "categories", "mask_source"),
    [
        ("FrozenLake-v1", [(16,)], None),
        (taxi(), [(500,)], "info"),
        ("Blackjack-v1", [(32,), (11,), (2,)], None),
    ],
)
def test_toy_text_needs_no_wrapper(name, categories, mask_source):
    found = inspected(name)
    assert [field.categories for field in found.spec.fields] == categories
    assert found.spec.mask_source == mask_source
    assert any(step.ended.any() for step in random_play(found, steps=200)[-1])


def test_a_policy_does_not_take_a_tuple_of_numbers_for_a_batch(run_dir):
    train_tiny(run_dir, "Blackjack-v1", steps=50)
    env = gymnasium.make("Blackjack-v1")
    assert env.action_space.contains(qfleet.load(run_dir)(env.reset(seed=0)[0]))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "least", "enough"),
    [("FrozenLake-v1", 0.6, 0.7), (taxi(), 6, 7), ("bsuite.environments.catch:Catch", 0.95, 1)],
)
@pytest.mark.usefixtures("optimised")
def test_defaults_learn_small_tasks(run_dir, name, least, enough):
    if name.startswith("bsuite"):
        pytest.importorskip("bsuite")
    result = qfleet.train(env=name, run_dir=run_dir, eval_episodes=100, stop_at_return=enough)
    assert result.summary["eval_return"] > least


ONE_NUMBER = {"sizes": 3, "start": -1, "best": -1}
TWO_NUMBERS = {"sizes": [2, 3], "start": [0, 4], "best": [1, 5]}


@pytest.mark.parametrize(("kwargs", "best"), [(ONE_NUMBER, 0), (TWO_NUMBERS, 4)])
def test_an_environment_is_given_its_own_actions(kwargs, best):
    found = inspected(Bandit, env_kwargs=kwargs)
    indices = np.arange(found.spec.actions.count)
    with batch_of(found, len(indices)) as envs:
        envs.reset(0)
        assert envs.step(indices).reward.tolist() == (indices == best).tolist()


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        pytest.param("info", {"agent": "c51"}, marks=pytest.mark.full),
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
def test_a_vector_gives_the_true_transitions_in_every_mode(mode):
    found = inspected(toy("forks"), env_kwargs={"mode": mode.value})
    assert found.settled["envs_per_actor"] == 3
    before, _, steps = random_play(found, steps=60)
    seen = set()
    for step in steps:
        after = step.observation["observation"].copy()
        assert not after[step.first].any()
        if step.ended.any():
            after[step.ended] = step.final_observation["observation"]
        columns = before["observation"], step.reward, step.discount, after, step.ended
        seen.update(zip(*(column[step.taken].tolist() for column in columns), strict=True))
        before = step.observation
    through_the_end = {(0, 0, 1, 1, False), (1, 1, 1, 2, False), (2, 2, 1, 3, False)}
    through_the_end.add((3, 3, 0, 3, True))
    to_the_time_limit = {(0, 0, 1, 4, False), (4, 1, 1, 4, False), (4, 1, 1, 4, True)}
    assert seen == through_the_end | to_the_time_limit


def test_a_dm_env_keeps_its_discounts_and_values_are_in_raw_rewards(run_dir):
    policy = learned(run_dir, "Fading", discount=1, reward_scale=0.5)
    np.testing.assert_allclose(policy.q_values({"x": np.ones(1)}), 2, atol=0.1)


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_an_id_registered_by_the_caller_reaches_every_role(run_dir, monkeypatch, pairing):
    registration = EnvSpec("Mine-v0", lambda: Cue(), max_episode_steps=4)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", registration)
    assert (
        qfleet.train(env="Mine-v0", run_dir=run_dir, **QUICK | pairing).summary["eval_return"] == 4
    )


def test_a_mask_that_reset_did_not_give_is_not_ignored():
    class Late(Masked):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {}

        def step(self, action):
            return super().step(1)

    with pytest.raises(qfleet.RunError, match="Give it in both"):
        random_play(inspected(Late))


@pytest.mark.parametrize(
    ("vectorization", "wrappers", "kind", "reward"),
    [
        ("auto", (), GymnasiumVectorEnvs, 1),
        ("sync", (), SyncEnvs, 1),
        ("auto", (doubled,), SyncEnvs, 2),
    ],
)
def test_auto_takes_the_native_vector_form_unless_there_are_wrappers(
    vectorization, wrappers, kind, reward
):
    with batch_of(inspected("CartPole-v1", wrappers=wrappers), 2, vectorization) as envs:
        assert type(envs) is kind
        envs.reset(0)
        assert envs.step(np.zeros(2, int)).reward.tolist() == [reward] * 2


def test_an_inspection_repeats_and_its_factory_works_when_unpickled():
    first, second = (inspected(Guarded, env_kwargs={"place": "method/action_masks"}) for _ in "12")
    assert (first.spec, first.settled) == (second.spec, second.settled)
    assert first.settled["action_mask"] == "action_masks()"
    sent = second._replace(factory=pickle.loads(pickle.dumps(second.factory)))
    np.testing.assert_equal(random_play(sent), random_play(first))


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
    assert last_state(run_dir)["params/normalizer/observation/deviation"] > 0


@pytest.mark.full
@pytest.mark.parametrize(("v_max", "warnings"), [(1, 0), (0.5, 1)])
def test_mass_beyond_the_support_gets_one_warning(run_dir, capsys, v_max, warnings):
    learned(run_dir, "Bandit", agent="c51", v_min=0, v_max=v_max, steps=500)
    assert capsys.readouterr().err.count("piling up") == warnings


@pytest.fixture(scope="module")
def c51_runs(tmp_path_factory):
    """Trains C51 on an own torso, once for each reward and engine. Action 2 pays."""

    @functools.cache
    def run_dir_of(pays, **pairing):
        run_dir = tmp_path_factory.mktemp("c51") / "run"
        settings = {"env_kwargs": {"best": 2, "pays": pays}, "agent": "c51", "torso": own_torso}
        train_tiny(run_dir, toy("Bandit"), **LEARNS | settings | pairing)
        return run_dir

    return run_dir_of


@pytest.mark.parametrize("pays", [0.001, in_full_only(-500)])
def test_c51_fits_its_support_to_the_rewards(c51_runs, pays):
    values = qfleet.load(c51_runs(pays), torso=own_torso).q_values(np.ones(1))
    np.testing.assert_allclose(values, [0, 0, pays], atol=abs(pays) / 10)


@pytest.mark.parametrize("pairing", EVERYWHERE)
def test_an_own_torso_is_trained_and_loading_never_imports_it(c51_runs, pairing):
    run_dir = c51_runs(0.001, **pairing)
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
def test_a_broken_spec_names_the_field(fault, message, vectorization, capfd):
    with pytest.raises(qfleet.RunError, match=f"^{message}"):
        random_play(inspected(toy("Faulty"), env_kwargs={"fault": fault}), vectorization, copies=1)
    assert "Restart" not in capfd.readouterr().err


def test_a_run_names_the_actor_too_and_keeps_a_sound_checkpoint(run_dir):
    class Spoiling(Cue):
        steps = 0

        def show(self):
            self.steps += 1
            return super().show() * np.float32(np.nan if self.steps == 60 else 1)

    with pytest.raises(qfleet.RunError, match=r"actor 0.*observation holds NaN"):
        train_cue(run_dir, Spoiling)
    assert all(np.isfinite(array).all() for array in last_state(run_dir).values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "Cartpole-v1"}, "Did you mean 'CartPole-v1'"),
        ({"env": "LunarLander-v2"}, "Did you mean 'LunarLander-v3'"),
        ({"env": "Pendulum-v1"}, "continuous"),
        ({"env": "no_such_module:make"}, "No module named 'no_such_module'"),
        ({"env": toy("Frok")}, "Did you mean 'Fork'"),
        ({"env": lambda: 3}, "int, not an environment of .*dm-env, .*Gymnasium"),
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


@pytest.mark.parametrize(
    ("actions", "difference"),
    [
        (spaces.Discrete(2), "it has 2 actions, not 3"),
        (spaces.Discrete(3, start=-1), "its actions' lowest values are (-1,), not (0,)"),
        (spaces.MultiDiscrete([3]), "its actions' shape is (1,), not ()"),
        (spaces.Discrete(3), None),
    ],
)
def test_a_difference_in_actions_is_put_in_words(actions, difference):
    own, other = (make_spec(spaces.Discrete(2), x, {}) for x in (actions, spaces.Discrete(3)))
    assert own.difference_from(other) == difference
