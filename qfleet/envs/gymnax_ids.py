"""gymnax's own environments, by its ids or by those of Gymnasium and MinAtar."""

import dataclasses
import importlib.util
import re
from typing import Any

from qfleet.errors import import_extra, unknown_name
from qfleet.settings.games import is_minatar

_MINATAR_STICKY_ACTIONS = 0.1  # As in MinAtar itself; gymnax leaves them out.


def gymnax_ids() -> list[str]:
    has_gymnax = importlib.util.find_spec("gymnax")
    return import_extra("gymnax", "compiled").registered_envs if has_gymnax else []


def make_gymnax(name: str, sticky: float | None, /, **keywords: Any) -> Any:
    """A keyword sets the environment's parameter of that name, or else goes to its class."""
    from qfleet.envs.jax_env import JaxEnv  # Workers for other environments do without JAX.

    gymnax = import_extra("gymnax", "compiled")
    own_name, options = name, {}
    if found := re.fullmatch(r"MinAtar/(\w+)-v([01])", name):
        own_name, options = f"{found[1]}-MinAtar", {"use_minimal_action_set": found[2] == "1"}
    if own_name not in gymnax.registered_envs:
        error = unknown_name("gymnax environment", name, gymnax.registered_envs)
        raise type(error)(f"{error} Others need launch=local.")
    keywords.pop("render_mode", None)  # A video shows the observations, if they are images.
    names = {field.name for field in dataclasses.fields(gymnax.make(own_name, **options)[1])}
    env, params = gymnax.make(
        own_name, **options | {k: x for k, x in keywords.items() if k not in names}
    )
    params = params.replace(**{key: x for key, x in keywords.items() if key in names})
    if is_minatar(name):
        return JaxEnv(env, params, _MINATAR_STICKY_ACTIONS if sticky is None else sticky, bool)
    return JaxEnv(env, params)
