"""A game of turns, with PettingZoo's AEC interface, as one Gymnasium environment."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium

from qfleet.envs.arrays import numbers
from qfleet.envs.dm import DISCOUNT
from qfleet.envs.opponents import Opponent
from qfleet.errors import InputError, unknown_name

_MOST_FALSE_STARTS = 1000


def refuse_self_play(cause: str, players: Any, is_parallel: bool = False) -> InputError:
    team = " If they all move at once, name its parallel_env to train them as a team."
    return InputError(
        f"Self-play needs two players with the same spaces, whose rewards sum to 0, but {cause}. "
        f"Train one of them against an opponent, as in seat={players[0]}.{team * is_parallel}"
    )


class _Game(gymnasium.Env[Any, Any]):
    def __init__(self, game: Any, player: Any) -> None:
        self.adapted = game
        self.observation_space = game.observation_space(player)
        self.action_space = game.action_space(player)
        self.metadata = dict(getattr(game, "metadata", {}))

    def render(self) -> Any:
        return self.adapted.render()

    def close(self) -> None:
        self.adapted.close()

    def _shown(self, player: Any) -> tuple[Any, dict[str, Any]]:
        return self.adapted.observe(player), dict(self.adapted.infos.get(player) or {})

    def _is_done(self, player: Any) -> bool:
        return bool(self.adapted.terminations[player] or self.adapted.truncations[player])


class SelfPlay(_Game):
    """Each step is one move, and its observation and reward are the mover's.

    The discount is -1 when the turn passes, since the next value is then the other side's. Every
    return and loss that multiplies by a discount is thereby one of negamax.
    """

    def __init__(self, game: Any) -> None:
        self.players = players = tuple(game.possible_agents)
        if len(players) != 2:
            raise self._refusal(game, f"this game has {len(players)}")
        for kind in ("observation_space", "action_space"):
            if (first := getattr(game, kind)(players[0])) != getattr(game, kind)(players[1]):
                raise self._refusal(game, f"only {players[0]} has the {kind} {first}")
        super().__init__(game, players[0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.adapted.reset(seed=seed)
        self._mover = self.adapted.agent_selection
        return self._shown(self._mover)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        game, mover = self.adapted, self._mover
        game.step(action)
        rewards, self._mover = game.rewards, game.agent_selection
        first, second = numbers([rewards.get(player, 0) for player in self.players], "reward")
        if not math.isclose(first, -second, rel_tol=1e-6):
            raise self._refusal(game, f"a move of this game paid {first:g} and {second:g}")
        terminated = any(game.terminations.values())
        observation, info = self._shown(self._mover)
        info[DISCOUNT] = 0.0 if terminated else 1.0 if self._mover == mover else -1.0
        return observation, rewards.get(mover, 0), terminated, any(game.truncations.values()), info

    def _refusal(self, game: Any, cause: str) -> InputError:
        is_parallel = getattr(game, "metadata", {}).get("is_parallelizable", False)
        return refuse_self_play(cause, self.players, is_parallel)


class OneSeat(_Game):
    """The game as one player sees it. The opponent moves for all the others, within each step."""

    def __init__(self, game: Any, seat: str, rule: Callable[..., Any] | None) -> None:
        players = {str(player): player for player in game.possible_agents}
        if seat not in players:
            raise unknown_name("seat", seat, players, f"Choose from {', '.join(players)}.")
        super().__init__(game, players[seat])
        self._seat, self._rule = players[seat], rule

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for attempt in range(_MOST_FALSE_STARTS):
            self.adapted.reset(seed=None if attempt else seed)
            self._opponents: dict[Any, Opponent] = {}
            self._unpaid = 0.0
            self._let_others_move()
            if not self._is_done(self._seat):
                return self._shown(self._seat)
        raise InputError(f"In {_MOST_FALSE_STARTS:,} games, {self._seat} never had a turn.")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._move(action)
        self._let_others_move()
        reward, self._unpaid = self._unpaid, 0.0
        game, seat = self.adapted, self._seat
        observation, info = self._shown(seat)
        return observation, reward, game.terminations[seat], game.truncations[seat], info

    def _let_others_move(self) -> None:
        game = self.adapted
        while (player := game.agent_selection) != self._seat and not self._is_done(self._seat):
            if self._is_done(player):
                self._move(None)  # So PettingZoo takes it out of the game.
                continue
            if player not in self._opponents:
                space = game.action_space(player)
                self._opponents[player] = Opponent(space, self._rule, self.np_random)
            self._move(self._opponents[player](*self._shown(player)))

    def _move(self, action: Any) -> None:
        self.adapted.step(action)
        self._unpaid += self.adapted.rewards.get(self._seat, 0)
