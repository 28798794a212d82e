"""Searches that judge a policy for PettingZoo's games. A board's first plane is the mover's."""

import functools
import itertools
import random
from typing import Any

import numpy as np


def has_line(stones: np.ndarray, length: int) -> bool:
    cells = set(zip(*stones.nonzero(), strict=True))
    return any(
        all((row + n * down, column + n * right) in cells for n in range(length))
        for (row, column), (down, right) in itertools.product(
            cells, [(0, 1), (1, 0), (1, 1), (1, -1)]
        )
    )


def two_moves_deep(observation: dict[str, np.ndarray]) -> int:
    """Connect Four: wins if it can, or else takes any move after which it cannot lose at once."""

    def after(board: np.ndarray, column: int) -> np.ndarray:
        board = board.copy()
        board[np.flatnonzero(~board[:, column].any(axis=-1))[-1], column, 0] = 1
        return board[..., ::-1]

    def value(board: np.ndarray, column: int, depth: int) -> int:
        if has_line((board := after(board, column))[..., 1], 4):
            return 1
        replies = np.flatnonzero(~board[0].any(axis=-1)) if depth > 1 else []
        return -max((value(board, reply, depth - 1) for reply in replies), default=0)

    columns = np.flatnonzero(observation["action_mask"]).tolist()
    values = [value(observation["observation"], column, 2) for column in columns]
    return random.choice([c for c, x in zip(columns, values, strict=True) if x == max(values)])


def lost_games(policy: Any, begins: bool) -> int:
    """Tic-tac-toe: how many of all the games that its opponent can bring about the policy loses."""

    @functools.cache
    def count(cells: tuple[int, ...], is_policys: bool) -> int:
        board = np.reshape(cells, (3, 3))  # The policy's stones are 1, and the opponent's -1.
        if has_line(board == (-1 if is_policys else 1), 3):
            return int(is_policys)
        free = board.ravel() == 0
        moves = np.flatnonzero(free).tolist()
        if is_policys and moves:
            planes = np.stack([board == 1, board == -1], axis=-1).astype(np.int8)
            moves = [policy({"observation": planes, "action_mask": free})]
        stone = 1 if is_policys else -1
        return sum(count((*cells[:x], stone, *cells[x + 1 :]), not is_policys) for x in moves)

    return count((0,) * 9, begins)
