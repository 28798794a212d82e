"""Who is in a run: what each node tells the learner twice a second, and what the learner answers.

`Heartbeat` is a node's side of that exchange, and `Membership` the learner's.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.config.layers import stored_config
from qfleet.config.settings import Config
from qfleet.errors import InputError, RunError, notify
from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.transport import ManyHosts, OneHost
from qfleet.messages import Disconnected
from qfleet.system import interrupts
from qfleet.version import VERSION

_SILENT_SECONDS = 3  # A container takes longer than this to start again, and gets its slot back.
_GONE_SECONDS = 120
_SECONDS_BETWEEN_BEATS = 0.5
_SECONDS_BETWEEN_EARLY_BEATS = 0.1  # While a start waits for the answer.
_SECONDS_TO_ANSWER = 2
_SECONDS_BEFORE_A_WORD = 5


@dataclasses.dataclass
class Node:
    """What a role is told of the node that it runs on."""

    id: str  # The same for each of its workers in turn.
    learner: str  # Its address.
    network: ManyHosts | OneHost
    patience: float = math.inf
    health_file: Path | None = None
    is_quiet: bool = False  # In a program, which node joins when is of no interest.
    _next_touch: float = 0

    def say(self, text: str) -> None:
        if not self.is_quiet:
            notify(text)

    def show_health(self) -> None:
        """Touches the health file. The role's own thread calls this, so a hang stops it."""
        if self.health_file and time.monotonic() >= self._next_touch:
            self._next_touch = time.monotonic() + 1
            try:
                self.health_file.touch()
            except OSError as error:
                cause = f"{self.health_file}: {error.strerror}"
                raise InputError(f"Cannot write --health-file {cause}.") from None


class Shard(NamedTuple):
    """A Reverb server, as its replay node announces it."""

    index: int  # type: ignore[assignment]
    address: str
    boot: str  # Differs each time its server starts.
    run_id: str


class Beat(NamedTuple):
    """What a node tells the learner."""

    node: str
    role: str
    shard: Shard | None = None


class RunInfo(NamedTuple):
    """The learner's answer to a beat. It holds only text and numbers: the learner sends no code."""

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
        """One entry of `about`."""
        return json.loads(self.about)[name]

    @property
    def config(self) -> Config:
        return stored_config(self.read("settings"))


class _Heard(NamedTuple):
    role: str
    time: float


class Membership:
    """The learner's record of the nodes that have called it, with their slots and shards."""

    def __init__(self, info: RunInfo, say: Callable[[str], None]) -> None:
        self.info, self._say = info, say
        self.has_new_shard = False  # A server that the learner uses has been replaced.
        self._lock = threading.Lock()
        self._heard: dict[str, _Heard] = {}
        self._slots: dict[int, str] = {}
        self._shards: dict[int, tuple[str, Shard]] = {}
        self._told: set[str] = set()

    def hear(self, beat: Beat) -> RunInfo:
        with self._lock:
            info = self.info
            refusal = self._take_shard(beat.node, beat.shard) if beat.shard else ""
            if refusal:
                return info._replace(refusal=refusal)
            self._heard[beat.node] = _Heard(beat.role, time.monotonic())
            if info.is_over:
                self._told.add(beat.node)
            return info

    def take_slot(self, node: str, wanted: int | None = None) -> int:
        """Gives an actor the slot it wants, or its own, or the lowest that is free or silent."""
        with self._lock:
            own = (slot for slot, holder in self._slots.items() if holder == node)
            free = (slot for slot in itertools.count() if self._is_silent(self._slots.get(slot)))
            slot = next(itertools.chain(own, free)) if wanted is None else wanted
            self._slots[slot] = node
            self._heard[node] = _Heard("actor", time.monotonic())
        self._say(f"Actor {slot} has joined.")
        return slot

    def release(self, node: str) -> list[int]:
        """Forgets a node, and returns the slot that it had, if any."""
        with self._lock:
            self._heard.pop(node, None)
            slots = [slot for slot, holder in self._slots.items() if holder == node]
            for slot in slots:
                del self._slots[slot]
                self._say(f"Actor {slot} has left.")
            return slots

    def gone(self) -> list[str]:
        """The nodes that have been silent for so long that they will not be back."""
        with self._lock:
            return [node for node in self._heard if self._is_silent(node, _GONE_SECONDS)]

    def shard_addresses(self) -> list[str] | None:
        """Every shard's address, or None while one has yet to call."""
        with self._lock:
            if len(self._shards) < self.info.shards:
                return None
            self.has_new_shard = False
            return [self._shards[index][1].address for index in range(self.info.shards)]

    def missing_roles(self) -> list[str]:
        with self._lock:
            live = {heard.role for node, heard in self._heard.items() if not self._is_silent(node)}
            shards = [
                f"replay shard {index}"
                for index in range(self.info.shards)
                if index not in self._shards or self._is_silent(self._shards[index][0])
            ]
            return shards + [f"an {role}" for role in ("actor", "evaluator") if role not in live]

    def has_told_everyone(self) -> bool:
        with self._lock:
            return bool(self._told) and self._heard.keys() <= self._told

    def _take_shard(self, node: str, shard: Shard) -> str:
        """Records a shard's server. Returns why it is refused, or an empty string."""
        if shard.run_id != self.info.run_id:
            return ""  # The answer tells it to start over.
        if shard.index >= self.info.shards:
            return f"The learner has --shards {self.info.shards}, so no shard {shard.index}."
        holder, known = self._shards.get(shard.index, (node, shard))
        if known.address != shard.address and holder != node and not self._is_silent(holder):
            return (
                f"Shard {shard.index} is served by {known.address}. Give this one another --shard."
            )
        if holder != node:
            self._heard.pop(holder, None)
        self.has_new_shard |= known != shard
        self._shards[shard.index] = (node, shard)
        return ""

    def _is_silent(self, node: str | None, seconds: float = _SILENT_SECONDS) -> bool:
        return node not in self._heard or time.monotonic() - self._heard[node].time > seconds


class RunIsOver(Exception):
    """The learner has said that the run has ended well."""


class Heartbeat:
    """A worker's tie to the learner: a thread that calls it, and tells `on_end` when to stop.

    `is_stale` takes the first answer, under which this worker began, and the newest. It gives the
    reason why the worker must start over, if there is one.
    """

    def __init__(
        self,
        node: Node,
        role: str,
        is_stale: Callable[[RunInfo, RunInfo], str | None],
        on_end: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        self._node, self._role, self._is_stale, self._on_end = node, role, is_stale, on_end
        self._info: RunInfo | None = None
        self._ending: Exception | None = None
        self._courier = import_launchpad_module("courier")
        self._client: Any = None
        self.learner = node.network.reach(node.learner)
        self.shard: Shard | None = None
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def check(self) -> None:
        """Raises any reason to stop. Otherwise it shows health, if the learner answers."""
        interrupts.check()
        if self._ending:
            raise self._ending
        if self._client is not None:
            self._node.show_health()

    def wait(self, until: Callable[[RunInfo], Any] = bool) -> RunInfo:
        """Waits for an answer that meets the condition."""
        self.check()
        while not (self._info and until(self._info)):
            time.sleep(_SECONDS_BETWEEN_EARLY_BEATS / 2)
            self.check()
        return self._info

    def say_goodbye(self) -> None:
        with contextlib.suppress(Exception):
            self._client.leave(self._node.id)

    def _beat(self) -> None:
        try:
            first = newest = self._call()
            while True:
                if newest.refusal:
                    raise InputError(newest.refusal)
                if newest.is_over and newest.failure:
                    raise RunError(f"The learner failed: {newest.failure}")
                if newest.is_over:
                    raise RunIsOver
                if reason := self._is_stale(first, newest):
                    raise Disconnected(reason)
                self._info = newest
                has_begun = bool(newest.addresses)
                time.sleep(_SECONDS_BETWEEN_BEATS if has_begun else _SECONDS_BETWEEN_EARLY_BEATS)
                newest = self._call()
        except Exception as ending:
            self._ending = ending
            self._on_end(ending)

    def _call(self) -> RunInfo:
        node, started, has_said = self._node, time.monotonic(), False
        while (waited := time.monotonic() - started) < node.patience:
            if waited > _SECONDS_BEFORE_A_WORD and not has_said:
                has_said = True
                node.say(f"Waiting for the learner at {node.learner}.")
            try:
                if self._client is None:
                    node.network.connect(node.learner).close()  # gRPC would not say what is wrong.
                    self._client = self._courier.Client(
                        self.learner, call_timeout=_SECONDS_TO_ANSWER
                    )
                info = RunInfo(*self._client.hear(Beat(node.id, self._role, self.shard)))
            except InputError:
                raise
            except Exception:
                # gRPC would try this one ever more rarely, and miss a learner that moved.
                if self._client is not None:
                    vars(self._client).pop("hear", None)  # A cycle, which would keep its thread.
                self._client = None
                time.sleep(max(_SECONDS_BETWEEN_EARLY_BEATS, min(waited / 20, 0.5)))
                continue
            if info.version != VERSION:
                raise InputError(
                    f"The learner runs qfleet {info.version}, and this node "
                    f"{VERSION}. Install the same version on both."
                )
            return info
        raise RunError(
            f"The learner at {node.learner} has not answered for {node.patience:g} s. "
            "Check --learner and the network, or raise --patience."
        )
