"""Simulators that seed themselves, whose copies must still play different episodes."""

import random

import numpy as np
import pytest

from qfleet.seeds import own_global_generators
from tests.envs.self_seeded import (
    AtTheFirstReset,
    ByDefault,
    Heeds,
    InAMember,
    InAMethod,
    InAProcess,
    InNpRandom,
    InTheGlobals,
    InTheModule,
    OfDmEnv,
    constant_dm_env,
    in_a_vector,
)
from tests.envs.stepping import batch_of, inspected, tried
from tests.support import in_full_only


def episodes(found, seed, vectorization="sync"):
    """The draws and the maps that three copies show, at their beginning and in four steps."""
    with own_global_generators(0), batch_of(found, 3, vectorization, seed) as envs:
        seen = [envs.reset(seed), *(envs.step(np.zeros(3, int)).observation for _ in range(4))]
    draws, maps = np.concatenate([x["observation"] for x in seen]).T
    return draws.tolist(), set(maps.tolist())


IN_PLACE = [InNpRandom, InAMethod, InAMember, InAProcess, InTheModule, AtTheFirstReset]
OTHERS = [InTheGlobals, ByDefault, constant_dm_env, in_a_vector]


@pytest.mark.parametrize(
    ("env", "vectorization"),
    [
        *((env, "sync") for env in IN_PLACE + OTHERS),
        (AtTheFirstReset, "workers"),
        *(
            in_full_only(pytest.param(env, vectorization))
            for env in (InNpRandom, InTheGlobals)
            for vectorization in ("workers", "subprocess")
        ),
    ],
)
def test_copies_play_different_episodes_on_one_map(env, vectorization):
    found = inspected(env)
    draws, maps = episodes(found, 100, vectorization)
    others, other_maps = episodes(found, 200, vectorization)
    assert len(set(draws + others)) == 30
    assert len(maps | other_maps) == 1


@pytest.mark.parametrize("env", IN_PLACE)
def test_a_seed_gives_its_episode_whatever_was_played_before(env):
    found = inspected(env)
    tried(env)
    used, fresh = found.factory.make(0), found.factory.make(1)
    assert used.reset(seed=5)[0][0] != used.reset(seed=6)[0][0]
    np.testing.assert_array_equal(used.reset(seed=7)[0], fresh.reset(seed=7)[0])
    assert used.reset(seed=7)[0][1] == env().reset()[0][1]


def test_the_copies_of_a_vector_may_be_given_one_seed():
    vector = inspected(in_a_vector).factory.make(0)
    assert len(np.unique(vector.reset(seed=[4] * 3)[0], axis=0)) == 1


def test_a_simulator_that_heeds_its_seed_plays_as_it_does_alone():
    def shown(env):
        return [env.reset(seed=x)[0].tolist() for x in (3, None, None, 4)]

    assert shown(inspected(Heeds).factory.make(0)) == shown(Heeds())


def test_so_does_one_that_is_given_its_seed_as_it_is_made():
    shown, _ = inspected(OfDmEnv).factory.make(3).reset(seed=4)
    assert shown[0] == np.float32(np.random.RandomState(3).rand())


def test_the_callers_global_generators_are_given_back():
    before = random.getstate()
    inspected(InTheGlobals)
    assert random.getstate() == before
