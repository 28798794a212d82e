"""The learner's record of the nodes that have called it."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from qfleet.launch.launchpad.protocol import Beat, RunInfo, Shard

_SILENT_SECONDS = 3  # A container takes longer than this to start again, and gets its slot back.
_GONE_SECONDS = 120


class _Heard(NamedTuple):
    role: str
    time: float


class Membership:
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
            if beat.shard and (refusal := self._take_shard(beat.node, beat.shard)):
                return info._replace(refusal=refusal)
            self._heard[beat.node] = _Heard(beat.role, time.monotonic())
            if info.is_over:
                self._told.add(beat.node)
            return info

    def take_slot(self, node: str, wanted: int | None = None) -> int:
        """The one wanted, or the node's own, or the lowest whose actor is absent or silent."""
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
        with self._lock:
            return [node for node in self._heard if self._is_silent(node, _GONE_SECONDS)]

    def shard_addresses(self) -> list[str] | None:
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
