"""What an environment may give or take beyond the strict interface."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qfleet
from qfleet.envs.arrays import SpecError
from qfleet.envs.batched import SyncEnvs
from qfleet.envs.spaces import actions_of, make_spec
from tests.envs import quirky
from tests.envs.quirky import Cue, planned, played, train_cue
from tests.envs.stepping import inspected
from tests.support import LAUNCHPAD, RAY, in_full_only

VALUES = ("observation", "reward", "terminated", "truncated", "info")


def episode(name=None, change=None):
    class Loose(Cue):
        def step(self, action):
            result = dict(zip(VALUES, super().step(action), strict=True))
            return [change(x) if key == name else x for key, x in result.items()]

    envs = SyncEnvs([Loose(), Cue()], make_spec(Cue.observation_space, Cue.action_space, {}))
    envs.reset(0)
    return [envs.step(np.array([0, 1])) for _ in range(10)]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("observation", list),
        ("observation", lambda x: x[None]),
        ("observation", lambda x: x[:, None]),
        ("observation", lambda x: np.array(x.tolist(), object)),
        ("reward", lambda x: np.array([[x]])),
        ("reward", bool),
        ("terminated", lambda x: np.array([x])),
        ("terminated", lambda x: [x]),
        ("terminated", float),
        ("terminated", lambda x: x or None),
        ("truncated", lambda x: None),
        ("truncated", lambda x: np.zeros((1, 1))),
        ("info", lambda x: None),
    ],
)
def test_an_unambiguous_value_is_taken(name, change):
    np.testing.assert_equal(episode(name, change), episode())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("observation", lambda x: x.astype(str)),
        ("observation", lambda x: np.array([*x[:2], "mon"], object)),
        ("reward", lambda x: [x, x]),
        ("reward", lambda x: None),
        ("terminated", lambda x: np.full(2, x)),
        ("terminated", str),
        ("truncated", lambda x: {"agent": x}),
        ("info", lambda x: 7),
    ],
)
def test_any_other_is_named(name, change):
    with pytest.raises(SpecError, match=f"^{name} "):
        episode(name, change)


def test_a_row_of_a_table_that_also_has_text():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame(np.eye(3)).assign(day=["mon", "tue", "wed"])
    np.testing.assert_equal(
        episode("observation", lambda x: table.iloc[x.argmax()].iloc[:3]), episode()
    )


class NoSeed(Cue):
    def reset(self):
        return super().reset()


class NoOptions(Cue):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoSpaces(gymnasium.Env):
    pass


@pytest.mark.parametrize(
    ("env", "remedy"),
    [
        (NoSeed, r"def reset\(self, \*, seed=None, options=None\)"),
        (lambda: gymnasium.wrappers.TimeLimit(NoOptions(), 5), "options=None"),
        (quirky.Licensed, "needs the argument 'folder'.*env_kwargs"),
        (gymnasium.envs.registration.EnvSpec("A-v0", quirky.Guarded).make, "'place'.*env_kwargs"),
        (NoSpaces, "observation_space must be"),
    ],
)
def test_what_cannot_be_called_gets_a_remedy(env, remedy):
    with pytest.raises(qfleet.InputError, match=remedy):
        inspected(env)


def test_a_wrong_call_in_the_users_own_code_keeps_its_traceback():
    with pytest.raises(TypeError, match="folder"):
        inspected(lambda: quirky.Licensed())


def test_so_does_a_wrong_call_within_reset():
    class Broken(NoOptions):
        def draw(self):
            return len(3)

    with pytest.raises(TypeError, match="has no len"):
        inspected(Broken)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (quirky.InUnits, r"takes no keyword 'scal'\.$"),
        (lambda **keywords: quirky.InUnits(**keywords), "takes no keyword 'scal', or not with"),
        (gymnasium.envs.registration.EnvSpec("A-v0", quirky.InUnits).make, r"keyword 'scal'\.$"),
    ],
)
def test_the_one_wrong_keyword_is_named(env, message):
    with pytest.raises(qfleet.InputError, match=message):
        inspected(env, env_kwargs={"reward": 2, "scal": 3})


@pytest.mark.parametrize(
    ("space", "count"),
    [
        (spaces.MultiBinary([2, 2]), 16),
        (spaces.Box(-1, 1, (2,), np.int8), 9),
        (quirky.NestedActions.action_space, 12),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3], start=[1, -1])]), 12),
    ],
)
def test_every_action_of_a_discrete_space_is_reached_once(space, count):
    actions = actions_of(space)
    own = actions.for_each_env(np.arange(actions.count))
    assert all(map(space.contains, own))
    assert len(set(map(repr, own))) == actions.count == count
    batch = actions.nested(actions.decode(np.arange(count)))
    np.testing.assert_array_equal(actions.encode(actions.unnested(batch)), np.arange(count))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("NestedActions", {}),
        in_full_only(pytest.param("Switches", {})),
        in_full_only(pytest.param("NestedActions", {"agent": "bdq"})),
        in_full_only(pytest.param("NestedActions", *RAY.values, marks=RAY.marks)),
        in_full_only(pytest.param("WithText", *LAUNCHPAD.values, marks=LAUNCHPAD.marks)),
    ],
)
def test_it_is_learned_and_the_policy_speaks_its_language(run_dir, env, settings):
    train_cue(run_dir, env, **settings | {"steps": 2500})
    assert played(qfleet.load(run_dir), getattr(quirky, env)()) == 10


class WithQueue(Cue):
    observation_space = spaces.Dict(
        cue=Cue.observation_space, jobs=spaces.Sequence(spaces.Discrete(5))
    )

    def show(self):
        return {"cue": super().show(), "jobs": (1,) * self.time}


class WithQueues(WithQueue):
    observation_space = spaces.Dict(
        cue=Cue.observation_space, jobs=spaces.Sequence(spaces.Sequence(spaces.Discrete(5)))
    )


def test_a_sequence_is_left_out_only_on_request():
    assert list(planned(WithQueue).task.spec.lists) == ["observation/jobs"]
    with pytest.raises(qfleet.InputError, match=r"jobs is a Sequence.*observation_keys"):
        planned(WithQueues)
    spec = planned(WithQueue, observation_keys=["cue"]).task.spec
    assert [field.name for field in spec.fields] == ["observation/cue"]


def test_text_is_left_out_with_a_word_and_keys_choose_fields(capsys):
    def fields(**settings):
        return [x.name for x in planned(quirky.WithText, **settings).task.spec.fields]

    assert fields() == ["observation/cue", "observation/noise"]
    assert "Left out, for not being numbers: observation/note." in capsys.readouterr().err
    assert fields(observation_keys=["cue"]) == ["observation/cue"]
    assert not capsys.readouterr().err
    with pytest.raises(qfleet.InputError, match="Did you mean 'noise'"):
        fields(observation_keys=["nose"])
    with pytest.raises(qfleet.InputError, match=r"Text space.*wrappers"):
        fields(observation_keys=["note"])


@pytest.mark.parametrize("pairing", [{}, in_full_only(RAY), in_full_only(LAUNCHPAD)])
def test_wrappers_apply_in_order_and_are_stored(run_dir, pairing):
    wrappers = [quirky.doubled, f"{quirky.__name__}:plus_one"]
    assert train_cue(run_dir, wrappers=wrappers, **pairing).summary["eval_return"] == 30
    assert qfleet.resume(run_dir, steps=1600).summary["eval_return"] == 30


def test_a_thousand_keys_are_two_arrays_and_a_fault_names_its_key():
    env, spec = quirky.ManyKeys(), inspected(quirky.ManyKeys).spec
    observation = env.reset(seed=0)[0]
    flat = spec.stack([observation], [{}])
    assert sorted(x.shape for x in flat.values()) == [(1, 10), (1, 990)]
    np.testing.assert_equal({key: x[0] for key, x in spec.nest(flat).items()}, observation)
    for key, value in (("x500", np.float32([np.nan])), ("d4", 9), ("x9", np.zeros(2))):
        with pytest.raises(SpecError, match=f"observation/{key} "):
            spec.stack([observation | {key: value}], [{}])


@pytest.mark.full
def test_a_thousand_keys_are_learned(run_dir):
    train_cue(run_dir, "ManyKeys")
    assert played(qfleet.load(run_dir), quirky.ManyKeys()) == 10


@pytest.mark.full
def test_minigrid_needs_no_glue(run_dir):
    pytest.importorskip("minigrid")
    result = qfleet.train(
        env="minigrid:MiniGrid-DoorKey-5x5-v0", run_dir=run_dir, stop_at_return=0.9
    )
    assert result.summary["eval_return"] >= 0.9
