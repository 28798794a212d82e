"""What a node is given, what it tells the learner twice a second, and what the learner answers."""

import dataclasses
import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.agents.registry import make_config
from qfleet.config.settings import Config
from qfleet.errors import InputError, notify
from qfleet.launch.launchpad.network import Network, OneHost


@dataclasses.dataclass
class Node:
    id: str  # The same for each of its workers in turn.
    learner: str  # Its address.
    network: Network | OneHost
    patience: float = math.inf
    health_file: Path | None = None
    is_quiet: bool = False  # In a program, which node joins when is of no interest.
    _next_touch: float = 0

    def say(self, text: str) -> None:
        if not self.is_quiet:
            notify(text)

    def show_health(self) -> None:
        """For the role's own thread to call, so that it ceases when the role hangs."""
        if self.health_file and time.monotonic() >= self._next_touch:
            self._next_touch = time.monotonic() + 1
            try:
                self.health_file.touch()
            except OSError as error:
                cause = f"{self.health_file}: {error.strerror}"
                raise InputError(f"Cannot write --health-file {cause}.") from None


class Shard(NamedTuple):
    index: int  # type: ignore[assignment]
    address: str
    boot: str  # Differs each time its server starts.
    run_id: str


class Beat(NamedTuple):
    node: str
    role: str
    shard: Shard | None = None


class RunInfo(NamedTuple):
    """Text and numbers only: the learner sends no code."""

    version: str
    run_id: str
    boot: str  # Differs each time the learner starts.
    about: str  # JSON: the run's settings, its environment's spec and its table's layout.
    shards: int
    addresses: list[str]  # Of the shards. Empty until the learner can take blocks.
    refusal: str = ""
    failure: str = ""
    is_over: bool = False

    def read(self, name: str) -> Any:
        return json.loads(self.about)[name]

    @property
    def config(self) -> Config:
        return make_config(self.read("settings"))
