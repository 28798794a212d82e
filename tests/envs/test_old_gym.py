"""Environments of the package that came before Gymnasium."""

import pytest

import qfleet
from tests.envs.quirky import Cue
from tests.envs.stepping import inspected

gym = pytest.importorskip("gym")


class Old(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)


class HalfPorted(Cue):
    action_space = gym.spaces.Discrete(3)


@pytest.mark.parametrize("env", [Old, "Old-v0", "gym:Old-v0", HalfPorted])
def test_the_refusal_names_gym(monkeypatch, env):
    monkeypatch.setitem(gym.envs.registry, "Old-v0", gym.envs.registration.EnvSpec("Old-v0", Old))
    with pytest.raises(qfleet.InputError, match=r"old gym package.*[Gg]ymnasium"):
        inspected(env)


def test_an_id_that_gymnasium_has_ported_names_its_new_version():
    assert "LunarLander-v2" in gym.envs.registry
    with pytest.raises(qfleet.InputError, match="Did you mean 'LunarLander-v3'"):
        inspected("LunarLander-v2")
