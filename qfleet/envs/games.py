"""Environments with several players, each as one Gymnasium environment.

`Team` has the agents of a PettingZoo parallel environment act together, and `EachForItself` has
them decide one by one. A game of turns, with PettingZoo's AEC interface, is played from both sides
by `SelfPlay`, or from one by `OneSeat`.
"""

import copy
import functools
import inspect
import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.envs.actions import checked_flags
from qfleet.envs.amounts import AGENT_INFOS
from qfleet.envs.arrays import MASK, numbers
from qfleet.envs.masks import LIST_KEYS, VAGUE_KEY, mask_keys, mask_method
from qfleet.envs.spec import DECIDER, DISCOUNT, NO_TURN, PRESENT
from qfleet.envs.timing import EVENTS, Events, Payment
from qfleet.errors import InputError, display_value, unknown_name

_MOST_CANCELLED = 5  # A team's steps whose rewards sum to 0, before any whose rewards do not.
_MOST_GAMES_WITHOUT_TURN = 1000


class NoTeam(InputError):
    """Agents cannot be trained as one team. Finding that out took so many `steps`."""

    steps = 0


def opposed_rewards_error(agent: Any) -> NoTeam:
    return NoTeam(
        f"The agents' rewards are opposed: what {agent} gains, the others lose. As one team, none "
        "would try to win. Set own_rewards=true, train one against an opponent, as in "
        f"seat={agent}, or set cooperative=true if the mean is the aim."
    )


def _shared_space(env: Any, kind: str) -> Any:
    agents = env.possible_agents
    first, *others = (getattr(env, kind)(agent) for agent in agents)
    for agent, space in zip(agents[1:], others, strict=True):
        if space != first:
            raise InputError(
                f"The {kind} of {agent} is {space}, but that of {agents[0]} is {first}. "
                "Agents share one network, so pad them to one space, as SuperSuit does."
            )
    return first


class Team(gymnasium.Env[Any, Any]):
    """A PettingZoo parallel environment, whose agents all earn the mean of their rewards.

    Observations, masks and actions have an entry for each agent. An agent that is done keeps its
    last observation, and its actions are dropped. It still counts in the mean, or one that earns
    less than the others would do best to leave.
    """

    def __init__(self, env: Any, action_mask: str | None = MASK, cooperative: bool = False) -> None:
        self.adapted, self.is_cooperative = env, cooperative
        self.rewards: list[Any] = []  # Of each agent, at the last step.
        self._mask_keys = mask_keys(action_mask)
        if action_mask == "auto":
            self._mask_keys += LIST_KEYS  # So that they are seen, and refused.
        self._may_be_zero_sum, self._cancelled = not cooperative, 0
        self.agents = tuple(env.possible_agents)
        self.member_observation_space = _shared_space(env, "observation_space")
        self.member_action_space = _shared_space(env, "action_space")
        self.observation_space = spaces.Tuple([self.member_observation_space] * len(self.agents))
        self.action_space = batch_space(self.member_action_space, len(self.agents))
        self.metadata = dict(getattr(env, "metadata", {}))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.adapted.reset(seed=seed)
        if absent := [agent for agent in self.agents if agent not in observations]:
            raise NoTeam(f"{absent[0]} is absent at reset, as no team is. Set own_rewards=true.")
        self._observations: dict[Any, Any] = {}
        self._masks: dict[str, dict[Any, Any]] = {
            key: {} for key in self._mask_keys if any(key in infos.get(x, ()) for x in self.agents)
        }
        self._masks.setdefault(MASK, {})  # So that one which comes late is seen, and refused.
        return self._shown(observations, infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = dict(zip(self.agents, action, strict=True))
        acting = list(self.adapted.agents)
        observations, rewards, terminations, truncations, infos = self.adapted.step(
            {agent: actions[agent] for agent in acting}
        )
        observation, info = self._shown(observations, infos)
        are_done = all(terminations[agent] or truncations[agent] for agent in acting)
        ended = are_done and set(self.adapted.agents) <= set(acting)  # Or another has come back.
        terminated = ended and all(terminations[agent] for agent in acting)
        staying = set(acting if ended else self.adapted.agents)
        info[PRESENT] = [x in staying and not terminations.get(x) for x in self.agents]
        info[AGENT_INFOS] = [infos.get(agent) or {} for agent in self.agents]
        self.rewards = [rewards.get(agent, 0) for agent in self.agents]
        reward = statistics.fmean(self.rewards)
        if self._may_be_zero_sum and any(self.rewards):
            self._count_cancelled(reward)
        return observation, reward, terminated, ended and not terminated, info

    def render(self) -> Any:
        return self.adapted.render()

    def close(self) -> None:
        self.adapted.close()

    def _count_cancelled(self, mean: float) -> None:
        """Refuses rewards that always sum to 0, where they are too rare for a trial to find."""
        self._may_be_zero_sum = abs(mean) <= 1e-6 * max(self.rewards)
        self._cancelled += self._may_be_zero_sum
        if self._cancelled >= _MOST_CANCELLED:
            raise opposed_rewards_error(self.agents[0])

    def _shown(self, observations: Any, infos: Any) -> tuple[Any, dict[str, Any]]:
        self._observations |= observations
        info: dict[str, Any] = {}
        for key, masks in self._masks.items():
            masks |= {x: infos[x][key] for x in self.agents if key in infos.get(x, ())}
            if masks:
                info[key] = [masks.get(agent) for agent in self.agents]
        return tuple(self._observations[agent] for agent in self.agents), info


class EachForItself(gymnasium.Env[Any, Any]):
    """A PettingZoo parallel environment in which each step is one agent's decision.

    Each agent is a stream with rewards of its own, and the game moves once all have decided. A
    step's reward is the mean over the possible agents. An agent that a time limit cuts off is shown
    its last observation as one more decision, whose action is dropped.
    """

    def __init__(self, env: Any) -> None:
        self.adapted, self.agents = env, tuple(env.possible_agents)
        self.observation_space = _shared_space(env, "observation_space")
        self.action_space = _shared_space(env, "action_space")
        self.metadata = dict(getattr(env, "metadata", {}))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._observations, self._infos = self.adapted.reset(seed=seed)
        self._waiting = [(agent, False) for agent in self.adapted.agents]  # And if it is cut off.
        self._streams = {self._waiting[0][0]: 0}
        self._actions: dict[Any, Any] = {}
        self._was_cut = False
        return self._shown(self._waiting[0][0])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        agent, is_cut = self._waiting.pop(0)
        if not is_cut:
            self._actions[agent] = action
        reward, events, moved = 0.0, Events(), []
        before = self._shown(agent)
        if self._actions and not self._waiting:
            reward, events = self._move()
            moved = [self._infos.get(x) or {} for x in self.agents]
        if not self._waiting:
            info = before[1] | {EVENTS: events, AGENT_INFOS: moved}
            return before[0], reward, not self._was_cut, self._was_cut, info
        agent, is_cut = self._waiting[0]
        stream = self._streams.setdefault(agent, len(self._streams))
        observation, info = self._shown(agent)
        info |= {EVENTS: events._replace(stream=stream, is_final=is_cut), AGENT_INFOS: moved}
        return observation, reward, False, False, info

    def render(self) -> Any:
        return self.adapted.render()

    def close(self) -> None:
        self.adapted.close()

    def _move(self) -> tuple[float, Events]:
        acted, self._actions, streams = self._actions, {}, self._streams
        self._observations, rewards, terminated, truncated, self._infos = self.adapted.step(acted)
        paid = dict(zip(rewards, numbers(list(rewards.values()), "reward").tolist(), strict=True))
        done = [agent for agent in acted if terminated.get(agent) or truncated.get(agent)]
        cut = [agent for agent in done if not terminated.get(agent) and agent in self._observations]
        self._was_cut = self._was_cut or bool(cut)
        self._waiting = [(agent, True) for agent in cut]
        self._waiting += [(agent, False) for agent in self.adapted.agents if agent not in done]
        payments = [Payment(streams[x], amount, 0) for x, amount in paid.items() if x in streams]
        ended = [streams[agent] for agent in done if agent not in cut]
        return sum(paid.values()) / len(self.agents), Events(payments, ended=ended)

    def _shown(self, agent: Any) -> tuple[Any, dict[str, Any]]:
        info = {**(self._infos.get(agent) or {}), DECIDER: self.agents.index(agent)}
        return self._observations[agent], info


def self_play_error(cause: str, players: Any, is_parallel: bool = False) -> InputError:
    team = ""
    if is_parallel:
        team = " If they all move at once, name its parallel_env to train them as a team."
    return InputError(
        f"Self-play needs two players with the same spaces, whose rewards sum to 0, but {cause}. "
        f"Train one of them against an opponent, as in seat={players[0]}.{team}"
    )


class _Game(gymnasium.Env[Any, Any]):
    """A game of turns, with the spaces of one of its players."""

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
    """A game of two, in which each step is one move, with the mover's observation and reward.

    The discount is -1 when the turn passes, since the next value is then the other side's. Every
    return and loss that multiplies by a discount is thereby one of negamax.
    """

    def __init__(self, game: Any) -> None:
        self.players = players = tuple(game.possible_agents)
        if len(players) != 2:
            raise self._refusal(game, f"this game has {len(players)}")
        for kind in ("observation_space", "action_space"):
            first, second = (getattr(game, kind)(player) for player in players)
            if first != second:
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
        sign = 1.0 if self._mover == mover else -1.0
        info[DISCOUNT] = 0.0 if terminated else sign
        return observation, rewards.get(mover, 0), terminated, any(game.truncations.values()), info

    def _refusal(self, game: Any, cause: str) -> InputError:
        is_parallel = getattr(game, "metadata", {}).get("is_parallelizable", False)
        return self_play_error(cause, self.players, is_parallel)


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
        self._opponents: dict[Any, _Opponent] = {}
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
        """Plays until the seat is to act, or to be told that it is done. It is paid meanwhile."""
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
            self._opponents[player] = _Opponent(space, self._rule, self.np_random)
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


class Rule:
    """A user's way to choose actions, as a rival to a policy or as its opponent.

    It is a function of the observation, and of `info` if it names that. Make one for each
    episode: a class is then made anew, so that it can remember.
    """

    def __init__(self, name: str, given: Callable[..., Any]) -> None:
        self._name = name
        maker = given.func if isinstance(given, functools.partial) else given
        try:
            self._rule = given() if isinstance(maker, type) else given
            if not callable(self._rule):
                raise TypeError("its objects have no __call__")
            signature = inspect.signature(self._rule)
            self._takes_info = "info" in signature.parameters
            signature.bind(None, **{"info": None} if self._takes_info else {})
        except TypeError as error:
            raise InputError(
                f"{name} cannot be called as a rule ({error}). Write it as "
                "`def rule(observation)` or `def rule(observation, info)`."
            ) from None

    def __call__(self, observation: Any, info: dict[str, Any]) -> Any:
        action = self._rule(observation, info=info) if self._takes_info else self._rule(observation)
        if action is None:
            raise InputError(f"{self._name} returned None, where it should return an action.")
        return action


def opponent_rule(config: Config) -> Callable[..., Any] | None:
    """The function or class that the setting `opponent` names. None stands for random play."""
    if config.opponent == references.GIVEN_IN_PYTHON:
        raise InputError("opponent was a function that a config file cannot name. Give it again.")
    return None if config.opponent == "random" else references.resolve(config.opponent, "opponent")


def illegal_move(action: Any) -> InputError:
    return InputError(
        f"The opponent chose {display_value(action)}, which is not an allowed action there."
    )


class _Opponent:
    """Plays one of the other seats for one game, by a rule or at random."""

    def __init__(
        self, space: Any, rule: Callable[..., Any] | None, random: np.random.Generator
    ) -> None:
        self._space = copy.deepcopy(space)  # A game's copies may share one, and its random stream.
        self._space.seed(int(random.integers(2**31)))
        self._rule = rule and Rule("opponent", rule)

    def __call__(self, observation: Any, info: dict[str, Any], mask: Any) -> Any:
        space = self._space
        if isinstance(mask, np.ndarray | list):
            mask = checked_flags(np.array([mask]))[0].astype(np.int8)
        if not self._rule:
            return space.sample(mask)
        action = self._rule(observation, info)
        if isinstance(space, spaces.Discrete):
            allowed = np.arange(space.n) if mask is None else np.flatnonzero(mask)
            if np.ndim(action) or action not in (space.start + allowed).tolist():
                raise illegal_move(action)
            return int(action)
        return action
