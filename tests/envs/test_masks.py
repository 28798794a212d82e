"""Masks in every layout and place."""

import itertools

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import qfleet
from qfleet.envs.actions import could_mean_either, from_array, read_masks
from qfleet.envs.arrays import SpecError
from qfleet.envs.spaces import actions_of
from tests.envs.quirky import Cue, Guarded, PaddedMask, planned, train_cue
from tests.envs.stepping import inspected, random_play, tried
from tests.support import LAUNCHPAD, RAY

PARTS = ([1, 0, 1], [0, 1], [1, 1, 0, 1])
COMBINATIONS = [all(choices) for choices in itertools.product(*PARTS)]
LAYOUTS = {
    "tuple": tuple(map(np.array, PARTS)),
    "list": list(PARTS),
    "padded": np.array([[1, 0, 1, 0], [0, 1, 0, 0], [1, 1, 0, 1]]),
    "end to end": np.concatenate(PARTS),
    "flat": np.array(COMBINATIONS),
    "table": np.reshape(COMBINATIONS, (3, 2, 4)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_allows_the_same_combinations(layout):
    actions = actions_of(spaces.MultiDiscrete([3, 2, 4]))
    assert read_masks(actions, [LAYOUTS[layout]] * 2).tolist() == [COMBINATIONS] * 2
    assert not could_mean_either(actions, LAYOUTS[layout])


@pytest.mark.parametrize("layout", ["tuple", "list", "padded", "end to end"])
def test_branches_get_a_row_each(layout):
    actions = actions_of(spaces.MultiDiscrete([3, 2, 4]), branched=True)
    np.testing.assert_array_equal(read_masks(actions, [LAYOUTS[layout]])[0], LAYOUTS["padded"])


def test_a_nest_of_actions_takes_a_nest_of_masks():
    space = spaces.Dict(b=spaces.MultiDiscrete([2, 4]), a=spaces.Discrete(3))
    assert (
        read_masks(actions_of(space), [{"b": PARTS[1:], "a": PARTS[0]}])[0].tolist() == COMBINATIONS
    )


@pytest.mark.parametrize(
    ("sizes", "mask", "is_ambiguous"),
    [
        ((2, 3), [[0, 1, 0], [1, 1, 1]], True),
        ((2, 3), [[0, 1, 1], [1, 1, 1]], False),  # Padding would be 0.
        ((2, 2), [1, 1, 0, 1], True),
        ((2, 2), ([1, 1], [0, 1]), False),
        ((3, 2), [[1, 1, 1], [0, 1, 0]], False),
    ],
)
def test_a_shape_that_fits_two_layouts(sizes, mask, is_ambiguous):
    assert could_mean_either(actions_of(spaces.MultiDiscrete(sizes)), mask) == is_ambiguous


def test_a_shape_that_fits_none():
    with pytest.raises(SpecError, match=r"shape \(4,\).*each choice, 5, or each combination, 6"):
        read_masks(actions_of(spaces.MultiDiscrete([2, 3])), [[1] * 4])


@pytest.mark.parametrize(
    "mask", [[0, 255, 0, 255], [0, 0.5, 0, 0.5], [-np.inf, 0, -np.inf, 0], [-1e9, 0, -1e9, 0]]
)
def test_other_values_that_can_mean_only_one_thing(mask):
    actions, allowed = actions_of(spaces.Discrete(4)), [[False, True, False, True]]
    assert read_masks(actions, [mask]).tolist() == allowed
    assert from_array(actions, jnp.array([mask])).tolist() == allowed


@pytest.mark.parametrize(
    "mask",
    [
        [-1, 1, -1, 1],
        [1, 3, 0, 0],
        [0, 2, 0, 0],
        [0, -1, -1, -1],
        [np.nan, 1, 0, 1],
        [1e-8, 1, 1, 1],
    ],
)
@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([1, 3])])
def test_those_that_can_mean_several_are_refused(space, mask):
    with pytest.raises(qfleet.InputError, match="needs 1 for each allowed action"):
        read_masks(actions_of(space), [[1, 1, 1, 1], mask])


@pytest.mark.parametrize("place", ["method/action_masks", "info/legal_action_mask"])
def test_a_mask_that_does_not_fit_is_not_passed_over(place):
    class Listing(Guarded):
        def legal(self):
            return np.arange(2)

    with pytest.raises(qfleet.InputError, match=r"does not fit its actions.*action_mask=none"):
        tried(lambda: Listing(place))
    assert tried(lambda: Listing(place), action_mask=None).mask_source is None
    assert tried(lambda: Listing("info/mask")).mask_source is None


class Uneven(Guarded):
    """Its episodes differ in length, and its method fails in their last state."""

    def __init__(self):
        super().__init__("method/action_masks")

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.time = int(self.np_random.integers(5, 10))
        return first


class AsksForAll(SyncVectorEnv):
    def action_masks(self):
        return np.stack(self.call("action_masks"))


def play_allowed_actions(env, vectorization="auto", **settings):
    """Each copy asserts that its action is legal."""
    found = inspected(env, **settings)
    first, _, steps = random_play(found, vectorization, copies=2, steps=60)
    assert (first["action_mask"].sum(axis=1) == 2).all()
    assert any(step.ended.any() for step in steps)
    return found


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv, AsksForAll])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_one_copys_last_state_costs_the_others_no_mask(vector, mode):
    play_allowed_actions(lambda: vector([Uneven] * 2, autoreset_mode=mode))


def test_a_vector_that_then_has_no_masks_at_all_is_refused():
    class Opaque(SyncVectorEnv):
        def legal_action_mask(self):
            return np.stack(self.call("legal"))

    def copy():
        env = Uneven()
        del env.action_masks
        return env

    with pytest.raises(qfleet.InputError, match="leaves the others without a mask"):
        play_allowed_actions(lambda: Opaque([copy] * 3))


class PaddedByMethod(PaddedMask):
    """Its actions start from 0 and 4, and a method gives the mask."""

    def __init__(self):
        self.action_space = spaces.MultiDiscrete([2, 3], start=[0, 4])

    def action_masks(self):
        return super().info()["action_mask"]

    def info(self):
        return {}

    def pay(self, action):
        assert self.action_space.contains(action), action
        return super().pay(action - self.action_space.start)


def test_an_ambiguous_mask_is_refused_until_its_layout_is_given():
    with pytest.raises(qfleet.InputError, match="mask_layout=dimensions"):
        planned(PaddedMask)
    assert planned(PaddedMask, mask_layout="dimensions").task.spec.mask_source == "info"


def test_a_run_and_its_policy_keep_to_the_mask_that_was_found(run_dir, capsys):
    """The environment fails on a forbidden action: in training, random play or evaluation."""
    result = train_cue(run_dir, PaddedByMethod, mask_layout="dimensions")
    assert result.summary["eval_return"] == 10
    assert result.summary["random_return"] < 10
    assert "read from action_masks" in capsys.readouterr().err
    assert qfleet.resume(run_dir, steps=1600).summary["eval_return"] == 10

    policy, env = qfleet.load(run_dir), PaddedByMethod()
    mask = env.action_masks()
    for cue, observation in enumerate(np.eye(3, dtype=np.float32)):
        assert policy(observation, mask).tolist() == [1, 4 + cue]
    assert np.isfinite(policy.q_values(observation, mask)).tolist() == [False] * 3 + [True] * 3
    for call in (policy, policy.q_values):
        with pytest.raises(qfleet.InputError, match=r'forbidden action.*action_mask="all"'):
            call(observation)
    assert np.isfinite(policy.q_values(observation, "all")).all()
    assert np.isfinite(policy.q_values(np.stack([observation] * 2), "all")).all()


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("method/action_masks", "action_masks()"),
        ("method/action_mask", "action_mask()"),
        ("attribute/action_mask", "action_mask()"),
        ("observation/mask", "mask"),
        ("info/mask", "mask"),
    ],
)
def test_a_mask_is_found_where_other_libraries_look(place, name):
    found = play_allowed_actions(Guarded, env_kwargs={"place": place})
    assert found.settled["action_mask"] == name
    # A resumed run is given that name, and must read the same.
    again = play_allowed_actions(Guarded, env_kwargs={"place": place}, action_mask=name)
    assert again.spec == found.spec


def test_a_method_gives_masks_in_a_worker():
    play_allowed_actions(Guarded, "workers", env_kwargs={"place": "method/action_masks"})


@pytest.mark.full
@pytest.mark.parametrize("settings", [RAY, LAUNCHPAD])
def test_a_method_gives_masks_in_a_fleet(run_dir, settings):
    result = train_cue(run_dir, "Guarded", env_kwargs={"place": "method/action_masks"}, **settings)
    assert (result.summary["eval_return"], result.summary["actor_restarts"]) == (10, 0)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vectors_copies_are_asked_for_their_masks(mode):
    def copy():
        env = Guarded("attribute/unused")
        env.action_masks = env.legal
        return env

    play_allowed_actions(lambda: SyncVectorEnv([copy] * 4, autoreset_mode=mode))


def test_a_mask_can_be_named_or_switched_off():
    play_allowed_actions(Guarded, env_kwargs={"place": "method/allowed"}, action_mask="allowed")
    with pytest.raises(qfleet.InputError, match="no key or method"):
        inspected(Guarded, env_kwargs={"place": "method/allowed"}, action_mask="alowed")
    hidden = inspected(Guarded, env_kwargs={"place": "info/action_mask"}, action_mask=None)
    with pytest.raises(AssertionError, match="illegal action"):
        random_play(hidden)


class Reversed(gymnasium.ActionWrapper):
    def action(self, action):
        return 2 - action


class ReversedWithMask(Reversed):
    def action_masks(self):
        return self.unwrapped.legal()[::-1]

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return observation, {key: mask[::-1] for key, mask in info.items()}

    def step(self, action):
        *others, info = super().step(action)
        return *others, {key: mask[::-1] for key, mask in info.items()}


class Shielded(gymnasium.ActionWrapper):
    def action(self, action):
        return action if self.unwrapped.legal()[action] else self.unwrapped.cue


@pytest.mark.parametrize("place", ["method/action_masks", "info/action_mask", "observation/mask"])
def test_a_mask_beneath_reordered_actions_is_refused(place):
    def single():
        return gymnasium.wrappers.TimeLimit(Reversed(Guarded(place)), 20)

    for env in (single, lambda: SyncVectorEnv([single] * 2)):
        with pytest.raises(qfleet.InputError, match=r"^Reversed reorders.*action_mask=none"):
            tried(env)
    assert not tried(single, action_mask=None).mask_source


@pytest.mark.parametrize("place", ["method/action_masks", "info/action_mask"])
@pytest.mark.parametrize(
    "wrapper",
    [
        ReversedWithMask,
        Shielded,
        lambda env: gymnasium.wrappers.TransformAction(env, int, None),
        lambda env: gymnasium.wrappers.StickyAction(env, 0.25),
    ],
)
def test_a_mask_beneath_other_wrappers_of_actions_is_used(place, wrapper):
    class Lenient(Guarded):
        pay = Cue.pay

    assert tried(lambda: wrapper(Lenient(place))).mask_source


@pytest.mark.parametrize("key", ["legal_actions", "valid_actions"])
def test_a_list_of_the_allowed_actions_is_not_ignored(key):
    def telling(info):
        return type("Telling", (Cue,), {"info": lambda self: info})

    with pytest.raises(qfleet.InputError, match=f"gives {key}.*action_mask=none"):
        tried(telling({key: [0, 2]}))
    assert not tried(telling({key: [0, 2]}), action_mask=None).mask_source
    assert not tried(telling({key: 2})).mask_source
    assert tried(telling({key: [0, 2], "action_masks": [1, 0, 1]})).mask_source
    assert tried(telling({key: [1, 0, 1]}), action_mask=key).mask_source
