"""Simulators that seed themselves, whose copies must still play different episodes."""

import contextlib
import functools
import random

import dm_env
import gymnasium
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces

from qfleet.config.settings import Config
from qfleet.envs.source import EnvSource
from qfleet.seeds import own_global_generators
from tests.support import in_full_only

IN_THE_MODULE = np.random.default_rng(42)


class Draws(gymnasium.Env):
    """Each episode shows one draw, beside a map that was drawn when the copy was made."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)
    map = 0

    def reset(self, *, seed=None, options=None):
        return self.show(), {}

    def step(self, action):
        return self.show(), 0, True, False, {}

    def show(self):
        return np.float32([self.draw(), self.map])


class InNpRandom(Draws):
    def __init__(self):
        self.np_random = np.random.default_rng(42)
        self.map = self.draw()

    def draw(self):
        return self.np_random.random()


class InAMethod(Draws):
    def __init__(self):
        self.draw = random.Random(42).random
        self.map = self.draw()


class InAMember(Draws):
    def __init__(self):
        demand = scipy.stats.uniform()
        demand.random_state = 42
        self.stores = {"north": [demand]}
        self.map = self.draw()

    def draw(self):
        return self.stores["north"][0].rvs()


class InAProcess(Draws):
    def __init__(self):
        def arrivals(generator):
            while True:
                yield generator.random()

        self.draw = functools.partial(next, arrivals(np.random.RandomState(42)))


class InTheModule(Draws):
    def draw(self):
        return IN_THE_MODULE.random()


class InTheGlobals(Draws):
    def __init__(self):
        np.random.seed(42)
        random.seed(42)
        self.map = self.draw()

    def draw(self):
        return np.random.random() * random.random()


class AtTheFirstReset(Draws):
    """It heeds the seed for a generator that it never uses, as mobile-env does."""

    generator = None

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        if self.generator is None:
            self.generator = np.random.default_rng(42)
            self.map = self.draw()
        return super().reset()

    def draw(self):
        return self.generator.random()


class Heeds(Draws):
    """It shows how often it was reset, and holds a second generator that only drew its map."""

    def __init__(self):
        self.surveyor, self.resets = np.random.default_rng(42), 0
        self.first_map = self.surveyor.random()

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.resets += 1
        self.map = self.first_map / self.resets
        return super().reset()

    def draw(self):
        return self.np_random.random()


class ByDefault(Heeds):
    def reset(self, seed=42, options=None):
        super().reset(seed=seed)
        self.map = 0
        return self.show(), {}


class OfDmEnv(dm_env.Environment):
    def __init__(self, seed=42):
        self.generator = np.random.RandomState(seed)

    def reset(self):
        return dm_env.restart(np.float32([self.generator.rand(), 0]))

    def step(self, action):
        return dm_env.termination(0, self.reset().observation)

    def observation_spec(self):
        return dm_env.specs.Array((2,), np.float32)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)


def constant_dm_env():
    return OfDmEnv()


def in_a_vector():
    return gymnasium.vector.SyncVectorEnv([InNpRandom] * 3)


def inspected(env):
    source = EnvSource(config := Config(env=env))
    return source, source.inspect(config).spec


def episodes(source, spec, seed, vectorization="sync"):
    """The draws and the maps that three copies show, at their beginning and in four steps."""
    with (
        own_global_generators(0),
        contextlib.closing(source.make_batched(spec, 3, vectorization, seed)) as envs,
    ):
        seen = [envs.reset(seed), *(envs.step(np.zeros(3, int)).observation for _ in range(4))]
    draws, maps = np.concatenate([x["observation"] for x in seen]).T
    return draws.tolist(), set(maps.tolist())


IN_PLACE = [InNpRandom, InAMethod, InAMember, InAProcess, InTheModule, AtTheFirstReset]
OTHERS = [InTheGlobals, ByDefault, constant_dm_env, in_a_vector]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("env", "vectorization"),
    [
        *((env, "sync") for env in IN_PLACE + OTHERS),
        pytest.param(AtTheFirstReset, "workers", marks=pytest.mark.slow),
        *(
            in_full_only(pytest.param(env, vectorization))
            for env in (InNpRandom, InTheGlobals)
            for vectorization in ("workers", "subprocess")
        ),
    ],
)
def test_copies_play_different_episodes_on_one_map(env, vectorization):
    source, spec = inspected(env)
    draws, maps = episodes(source, spec, 100, vectorization)
    others, other_maps = episodes(source, spec, 200, vectorization)
    assert len(set(draws + others)) == 30
    assert len(maps | other_maps) == 1


@pytest.mark.parametrize("env", IN_PLACE)
def test_a_seed_gives_its_episode_whatever_was_played_before(env):
    source, spec = inspected(env)
    source.require_independent_copies(spec, "sync")
    used, fresh = source.make(0), source.make(1)
    assert used.reset(seed=5)[0][0] != used.reset(seed=6)[0][0]
    np.testing.assert_array_equal(used.reset(seed=7)[0], fresh.reset(seed=7)[0])
    assert used.reset(seed=7)[0][1] == env().reset()[0][1]


def test_the_copies_of_a_vector_may_be_given_one_seed():
    vector = inspected(in_a_vector)[0].make(0)
    assert len(np.unique(vector.reset(seed=[4] * 3)[0], axis=0)) == 1


def test_a_simulator_that_heeds_its_seed_plays_as_it_does_alone():
    def shown(env):
        return [env.reset(seed=x)[0].tolist() for x in (3, None, None, 4)]

    assert shown(inspected(Heeds)[0].make(0)) == shown(Heeds())


def test_so_does_one_that_is_given_its_seed_as_it_is_made():
    shown, _ = inspected(OfDmEnv)[0].make(3).reset(seed=4)
    assert shown[0] == np.float32(np.random.RandomState(3).rand())


def test_the_callers_global_generators_are_given_back():
    before = random.getstate()
    inspected(InTheGlobals)
    assert random.getstate() == before
