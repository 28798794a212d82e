"""Masks in every layout and place."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import qfleet
from qfleet.envs.arrays import SpecError
from qfleet.envs.masks import could_mean_either, read_masks
from qfleet.envs.spaces import actions_of
from tests.envs.quirky import Guarded, PaddedMask, played, train_cue
from tests.support import LAUNCHPAD, RAY, in_full_only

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


@pytest.mark.slow
def test_an_ambiguous_mask_is_refused_until_its_layout_is_given(run_dir):
    with pytest.raises(qfleet.InputError, match="mask_layout=dimensions"):
        train_cue(run_dir, "PaddedMask")
    train_cue(run_dir, "PaddedMask", mask_layout="dimensions")
    assert played(qfleet.load(run_dir), PaddedMask()) == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "place",
    [
        "method/action_masks",
        "observation/mask",
        *map(in_full_only, ["method/action_mask", "attribute/action_mask", "info/mask"]),
    ],
)
def test_a_mask_is_found_where_other_libraries_look(run_dir, capsys, place):
    result = train_cue(run_dir, "Guarded", env_kwargs={"place": place})
    assert result.summary["eval_return"] == 10
    assert result.summary["random_return"] > 3.4  # It keeps to two actions of the three.
    assert f"read from {place.partition('/')[2]}" in capsys.readouterr().err
    assert qfleet.resume(run_dir, steps=1600).summary["eval_return"] == 10


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [{"vectorization": "subprocess"}, {"vectorization": "workers"}, RAY, LAUNCHPAD],
)
def test_a_method_gives_masks_in_other_processes(run_dir, settings):
    result = train_cue(run_dir, "Guarded", env_kwargs={"place": "method/action_masks"}, **settings)
    assert (result.summary["eval_return"], result.summary["actor_restarts"]) == (10, 0)


@pytest.mark.full
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vectors_copies_are_asked_for_their_masks(run_dir, mode):
    def copy():
        env = Guarded("attribute/unused")
        env.action_masks = env.legal
        return env

    result = train_cue(run_dir, lambda: SyncVectorEnv([copy] * 4, autoreset_mode=mode))
    assert result.summary["eval_return"] == 10


@pytest.mark.full
def test_a_mask_can_be_named_or_switched_off(tmp_path):
    named = {"env_kwargs": {"place": "method/allowed"}, "action_mask": "allowed"}
    assert train_cue(tmp_path / "a", "Guarded", **named).summary["eval_return"] == 10
    with pytest.raises(qfleet.InputError, match="no key or method"):
        train_cue(tmp_path / "b", "Guarded", **named | {"action_mask": "alowed"})
    with pytest.raises(AssertionError, match="illegal action"):
        train_cue(
            tmp_path / "c", "Guarded", env_kwargs={"place": "info/action_mask"}, action_mask=None
        )
