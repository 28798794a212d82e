"""The libraries' own environments by id. gymnax's also go by those of Gymnasium and MinAtar."""

import dataclasses
import importlib.util
import re
from typing import Any

from qfleet.config import references
from qfleet.config.games import is_minatar
from qfleet.errors import import_extra, unknown_name
from qfleet.system.lazy import deferring

_MINATAR_STICKY_ACTIONS = 0.1  # As in MinAtar itself; gymnax leaves them out.


def gymnax_ids() -> list[str]:
    has_gymnax = importlib.util.find_spec("gymnax")
    return _import_gymnax().registered_envs if has_gymnax else []


def make_gymnax(name: str, sticky: float | None, /, **keywords: Any) -> Any:
    """A keyword sets the environment's parameter of that name, or else goes to its class."""
    from qfleet.envs.in_jax.gymnax import GymnaxEnv

    gymnax = _import_gymnax()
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
        return GymnaxEnv(env, params, _MINATAR_STICKY_ACTIONS if sticky is None else sticky, bool)
    return GymnaxEnv(env, params)


def make_pgx(name: str, /, **keywords: Any) -> Any:
    pgx = references.import_module("pgx")
    if name not in pgx.available_envs():
        raise unknown_name("pgx game", name, pgx.available_envs())
    keywords.pop("render_mode", None)
    game = pgx.make(name)
    return type(game)(**keywords) if keywords else game


def make_jumanji(name: str, /, **keywords: Any) -> Any:
    jumanji = references.import_module("jumanji")
    if name not in jumanji.registered_environments():
        raise unknown_name("Jumanji environment", name, sorted(jumanji.registered_environments()))
    keywords.pop("render_mode", None)
    return jumanji.make(name, **keywords)


def import_without_drawing(module: str, extra: str) -> Any:
    """gymnax and MinAtar import seaborn, which takes over a second, only to draw."""
    with deferring("seaborn"):
        return import_extra(module, extra)


def _import_gymnax() -> Any:
    return import_without_drawing("gymnax", "compiled")
