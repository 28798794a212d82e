"""Gymnasium's environments and vectors, and the ids in its registry, MinAtar's among them."""

import functools
import re
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.envs.adapters.interface import (
    AdapterOptions,
    Env,
    Maker,
    import_without_drawing,
    old_gym_error,
)
from qfleet.errors import InputError, unknown_name


def adapt(env: Env, options: AdapterOptions) -> Env:
    return env


def find(env_id: str, config: Config) -> Maker | None:
    # The maker holds the registration, since another process's registry may lack the user's ids.
    registered = registration_of(env_id)
    if registered is None:
        return None
    if registered.entry_point is None:  # It exists only as a vector.
        count = config.envs_per_actor
        make_vector = functools.partial(gymnasium.make_vec, registered, count, "vector_entry_point")
        return Maker(make_vector, registration=registered)
    single = functools.partial(gymnasium.make, registered, disable_env_checker=True)
    if registered.namespace == "MinAtar" and config.sticky_actions is not None:
        if "sticky_action_prob" in config.env_kwargs:
            raise InputError("sticky_actions and env_kwargs' sticky_action_prob clash. Give one.")
        single = functools.partial(single, sticky_action_prob=config.sticky_actions)
    vector = functools.partial(_make_vector, registered) if _has_sound_vector(registered) else None
    is_trusted = str(registered.entry_point).startswith(("gymnasium.", "minatar."))
    return Maker(single, vector, is_trusted=is_trusted, registration=registered)


def registration_of(env_id: str) -> EnvSpec | None:
    """What Gymnasium has registered under the id, or None if the text is `module:callable`."""
    if env_id.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gymnasium.registry:
        import_without_drawing("minatar.gym", "minatar").register_envs()
    module_name, colon, name = env_id.rpartition(":")
    if colon:  # Gymnasium's own `module:Id-v0` form imports the module to register the id.
        module = references.import_module(module_name)
        if hasattr(module, name):
            return None
        _refuse_id_of_old_gym(name)
        return gymnasium.registry.get(name)
    if env_id in gymnasium.registry:
        return gymnasium.registry[env_id]
    if old_atari := re.fullmatch(r"(\w+)(NoFrameskip|Deterministic)-v\d", env_id):
        raise InputError(f"For {env_id}, use ALE/{old_atari[1]}-v5 with sticky_actions=0.")
    stem = env_id.split("-v")[0]
    versions = [name for name in gymnasium.registry if name.split("-v")[0] == stem]
    if not versions:  # Otherwise Gymnasium has ported it already.
        _refuse_id_of_old_gym(env_id)
    candidates = versions[-1:] or gymnasium.registry
    error = unknown_name("environment", env_id, candidates, "Check the id.")
    raise InputError(f"{error} If a module registers it, give env as module:{env_id}.")


def _refuse_id_of_old_gym(name: str) -> None:
    registry = getattr(sys.modules.get("gym.envs"), "registry", {})
    if name not in gymnasium.registry and name in getattr(registry, "env_specs", registry):
        raise old_gym_error(f"{name} is registered with")


def _has_sound_vector(registered: EnvSpec) -> bool:
    if not registered.vector_entry_point or registered.additional_wrappers:
        return False
    # Gymnasium's vectors for phys2d drop a step of every other copy whenever one resets.
    return registered.namespace != "phys2d"


def _make_vector(registered: EnvSpec, count: int, /, **keywords: Any) -> VectorEnv | None:
    if keywords.get("max_episode_steps", 1) in (-1, None):  # Only `make` knows what these mean.
        return None
    try:
        return gymnasium.make_vec(registered, count, "vector_entry_point", **keywords)
    except TypeError:  # The vector form takes fewer keywords than the single one.
        return None
