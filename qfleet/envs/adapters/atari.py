"""Atari games from ale-py's C++ vector environment, one grey frame a step.

Stacking frames and clipping rewards are left to the actor, so that replay gets each frame once
and scores stay raw.
"""

import functools
import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from qfleet.config.declare import declarations
from qfleet.config.settings import Config, GameSettings
from qfleet.envs.adapters.gymnasium import registration_of
from qfleet.envs.adapters.interface import (
    AdapterOptions,
    Env,
    Maker,
    library_threads,
    unknown_keyword_error,
)
from qfleet.envs.spec import DISCOUNT
from qfleet.errors import InputError, import_extra

_STICKY_ACTIONS = 0.25  # Machado et al., 2018.
_SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False}
_FRAMES_PER_SECOND = 60
# Keywords of ale-py that a setting stands for. None marks those that must stay as they are.
_OWNED = {
    "frameskip": "frame_skip",
    "maxpool": "max_pool",
    "img_height": "screen_size",
    "img_width": "screen_size",
    "noop_max": "noop_max",
    "repeat_action_probability": "sticky_actions",
    "full_action_space": "full_action_space",
    "stack_num": "frame_stack",
    "reward_clipping": "reward_clip",
    "episodic_life": "terminal_on_life_loss",
    "life_loss_info": "terminal_on_life_loss",
    **dict.fromkeys(["game", "num_envs", "batch_size", "autoreset_mode", "continuous"]),
}


def find(env_id: str, config: Config) -> Maker | None:
    import_extra("ale_py", "atari")  # It registers the ids.
    registered = registration_of(env_id.removeprefix("ale_py:"))
    if registered is None:
        return None
    game = registered.kwargs["game"]
    settings = GameSettings(**{name: getattr(config, name) for name in declarations(GameSettings)})
    vector = functools.partial(_make_games, game, settings, library_threads(config))
    return Maker(functools.partial(AtariGame, game, settings), vector, is_trusted=True)


def adapt(env: VectorEnv, options: AdapterOptions) -> Env:
    """Takes a vector of ale-py that the user has made."""
    games: Any = env.unwrapped
    if games.batch_size != games.num_envs:
        raise InputError(
            "This AtariVectorEnv answers with only some of its games at a time. Leave out its "
            "batch_size."
        )
    return _WholeGames(env)


class AtariGames(VectorEnv):
    """Several games, stepped by ale-py's threads. A lost life may show as a discount of 0."""

    def __init__(
        self, game: str, settings: GameSettings, count: int, threads: int, /, **keywords: Any
    ) -> None:
        """With `threads` at 0 there is one for each core."""
        self._ale = _open(game, settings, count, {"num_threads": threads} | _allowed(keywords))
        self._minds_lives = settings.terminal_on_life_loss
        self._lives = np.zeros(count, int)
        self.num_envs = count
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_action_space = self._ale.single_action_space
        shape = self._ale.single_observation_space.shape[1:]
        self.single_observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        frames, info = self._ale.reset(seed=_seeds(seed, self.num_envs))
        self._lives = info["lives"].copy()
        return frames[:, 0], {}

    def step(self, actions: np.ndarray) -> Any:
        frames, reward, terminated, truncated, info = self._ale.step(actions)
        goes_on = ~terminated
        if self._minds_lives:
            goes_on &= info["lives"] >= self._lives
            self._lives = info["lives"].copy()
        return frames[:, 0], reward, terminated, truncated, {DISCOUNT: goes_on}


class AtariGame(gymnasium.Env[np.ndarray, int]):
    """One game. To render, a twin with the same seed plays along in colour."""

    def __init__(
        self, game: str, settings: GameSettings, /, render_mode: str | None = None, **keywords: Any
    ) -> None:
        self._games = AtariGames(game, settings, 1, 1, **keywords)
        self._twin = _open(game, settings, 1, keywords | _SCREEN) if render_mode else None
        self._screen: Any = None
        self._seeds = np.random.default_rng()
        self.metadata = {"render_fps": _FRAMES_PER_SECOND / settings.frame_skip}
        self.observation_space = self._games.single_observation_space
        self.action_space = self._games.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is None and self._twin:
            seed = int(self._seeds.integers(2**31))
        if self._twin:
            self._screen = self._twin.reset(seed=_seeds(seed, 1))[0]
        return self._games.reset(seed=seed)[0][0], {}

    def step(self, action: int) -> Any:
        actions = np.array([action])
        if self._twin:
            self._screen = self._twin.step(actions)[0]
        *results, info = self._games.step(actions)
        # Gymnasium's vectors would batch a NumPy bool as an object, with None for a resetting game.
        return *(column[0] for column in results), {DISCOUNT: float(info[DISCOUNT][0])}

    def render(self) -> Any:
        return self._screen[0, 0] if self._twin else None


class _WholeGames(VectorWrapper):
    """Refuses a vector with `life_loss_info`, which shows only when a game outlasts its end."""

    def reset(self, **options: Any) -> Any:
        frames, info = self.env.reset(**options)
        # A game is known by the frame at which it began.
        self._began = info["frame_number"] - info["episode_frame_number"]
        self._ended_games = np.full(self.num_envs, -1)
        return frames, info

    def step(self, actions: Any) -> Any:
        *_, terminated, _, info = result = self.env.step(actions)
        began = info["frame_number"] - info["episode_frame_number"]
        if (began == self._ended_games).any():
            raise InputError(
                "This AtariVectorEnv ends an episode at each lost life, and plays on without a "
                "reset. Leave out its life_loss_info. To learn as if a lost life were the end, "
                "name the game by its id, as in env=ALE/Breakout-v5, with terminal_on_life_loss."
            )
        self._ended_games, self._began = np.where(terminated, self._began, -1), began
        return result


def _make_games(
    game: str, settings: GameSettings, threads: int, count: int, /, **keywords: Any
) -> AtariGames:
    keywords.pop("render_mode", None)  # Only a single game is ever filmed.
    return AtariGames(game, settings, count, threads, **keywords)


def _open(game: str, settings: GameSettings, count: int, keywords: dict[str, Any]) -> Any:
    sticky = settings.sticky_actions
    protocol = {
        "frameskip": settings.frame_skip,
        "maxpool": settings.max_pool and settings.frame_skip > 1,
        "img_height": settings.screen_size,
        "img_width": settings.screen_size,
        "noop_max": settings.noop_max,
        "repeat_action_probability": _STICKY_ACTIONS if sticky is None else sticky,
        "full_action_space": settings.full_action_space,
        "stack_num": 1,
        "reward_clipping": False,
        "use_fire_reset": False,
    }
    vector_env = import_extra("ale_py.vector_env", "atari")
    try:
        return vector_env.AtariVectorEnv(game, count, **protocol | keywords)
    except TypeError:
        known = inspect.signature(vector_env.AtariVectorEnv).parameters
        if unknown := keywords.keys() - known:
            raise unknown_keyword_error(min(unknown)) from None
        names = ", ".join(keywords)
        raise InputError(f"ale-py cannot take the type of a value among {names}.") from None


def _allowed(keywords: dict[str, Any]) -> dict[str, Any]:
    if owned := keywords.keys() & _OWNED:
        name = min(owned)
        remedy = f"Use the setting {_OWNED[name]}." if _OWNED[name] else "Leave it out."
        raise InputError(f"env_kwargs cannot set {name} for an Atari game. {remedy}")
    return keywords


def _seeds(seed: int | None, count: int) -> np.ndarray | None:
    """A seed for each game. ale-py would count up, which can overflow or meet another actor's."""
    return None if seed is None else np.random.default_rng(seed).integers(2**31, size=count)
