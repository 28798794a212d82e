"""A game of turns, with PettingZoo's AEC interface, as one Gymnasium environment."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from qfleet.envs.arrays import MASK, numbers
from qfleet.envs.dm import DISCOUNT, NO_TURN
from qfleet.envs.mask_sources import VAGUE_KEY, mask_keys, mask_method
from qfleet.envs.opponents import Opponent
from qfleet.errors import InputError, unknown_name

_MOST_GAMES_WITHOUT_TURN = 1000


def refuse_self_play(cause: str, players: Any, is_parallel: bool = False) -> InputError:
    team = " If they all move at once, name its parallel_env to train them as a team."
    return InputError(
        f"Self-play needs two players with the same spaces, whose rewards sum to 0, but {cause}. "
        f"Train one of them against an opponent, as in seat={players[0]}.{team * is_parallel}"
    )


class _Game(gymnasium.Env[Any, Any]):
    def __init__(self, game: Any, player: Any) -> None:
        self.adapted = self.env = game  # As `env`, it is searched for a method that gives masks.
        self._has_paid = False
        self.observation_space = game.observation_space(player)
        self.action_space = game.action_space(player)
        self.metadata = dict(getattr(game, "metadata", {}))

    def render(self) -> Any:
        return self.adapted.render()

    def close(self) -> None:
        self.adapted.close()

    def _shown(self, player: Any) -> tuple[Any, dict[str, Any]]:
        return self.adapted.observe(player), dict(self.adapted.infos.get(player) or {})

    def _play(self, action: Any) -> Any:
        """Makes a move, and gives what it paid each player."""
        game = self.adapted
        game.step(action)
        rewards = game.rewards
        if not self._has_paid:
            self._has_paid = any(rewards.values())
            if not self._has_paid and any(getattr(game, "_cumulative_rewards", {}).values()):
                raise InputError(
                    "This game pays through last(), but its `rewards` are all 0 after each move. "
                    "PettingZoo has them hold what the latest move paid: clear `rewards` as step "
                    "begins, and not as it ends."
                )
        return rewards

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
        rewards = self._play(action)
        self._mover = game.agent_selection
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
    """The game as one player sees it. The opponent moves for all the others, within each step.

    A game that is over before the seat's first turn counts too. It is an episode of one step,
    which ignores its action, and is marked so that nothing is learned from it.
    """

    def __init__(
        self, game: Any, seat: str, rule: Callable[..., Any] | None, action_mask: str | None = MASK
    ) -> None:
        players = {str(player): player for player in game.possible_agents}
        if seat not in players:
            raise unknown_name("seat", seat, players, f"Choose from {', '.join(players)}.")
        super().__init__(game, players[seat])
        self._seat, self._rule = players[seat], rule
        self._mask_setting, self._mask_keys = action_mask, mask_keys(action_mask)
        self._games_without_turn = 0  # In a row.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.adapted.reset(seed=seed)
        self._opponents: dict[Any, Opponent] = {}
        self._unpaid = 0.0
        self._let_others_move()
        self._games_without_turn = self._games_without_turn + 1 if self._is_done(self._seat) else 0
        if self._games_without_turn >= _MOST_GAMES_WITHOUT_TURN:
            raise InputError(
                f"In {_MOST_GAMES_WITHOUT_TURN:,} games, {self._seat} never had a turn."
            )
        return self._shown_to_seat()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._games_without_turn:
            self._move(action)
            self._let_others_move()
        reward, self._unpaid = self._unpaid, 0.0
        game, seat = self.adapted, self._seat
        observation, info = self._shown_to_seat()
        return observation, reward, game.terminations[seat], game.truncations[seat], info

    def _shown_to_seat(self) -> tuple[Any, dict[str, Any]]:
        observation, info = self._shown(self._seat)
        if self._games_without_turn:
            info[NO_TURN] = True
        return observation, info

    def _let_others_move(self) -> None:
        """Until the seat is to act, or to be told that it is done. It may be paid up to then."""
        game = self.adapted
        while (player := game.agent_selection) != self._seat:
            if not self._is_done(player):
                self._move(self._choice_of(player))
            elif self._is_done(self._seat):
                return
            else:
                self._move(None)  # So PettingZoo takes it out of the game.

    def _choice_of(self, player: Any) -> Any:
        space = self.adapted.action_space(player)
        if player not in self._opponents:
            self._opponents[player] = Opponent(space, self._rule, self.np_random)
        observation, info = self._shown(player)
        return self._opponents[player](observation, info, self._mask_of(observation, info, space))

    def _mask_of(self, observation: Any, info: dict[str, Any], space: Any) -> Any:
        holders = [holder for holder in (observation, info) if isinstance(holder, Mapping)]
        for key, holder in itertools.product(self._mask_keys, holders):
            if key not in holder:
                continue
            if key != VAGUE_KEY or np.shape(holder[key]) == (getattr(space, "n", None),):
                return holder[key]
        return self._mask_method() if self._mask_method else None

    @functools.cached_property
    def _mask_method(self) -> Callable[[], Any] | None:
        return mask_method(self.adapted, self._mask_setting)

    def _move(self, action: Any) -> None:
        self._unpaid += self._play(action).get(self._seat, 0)
