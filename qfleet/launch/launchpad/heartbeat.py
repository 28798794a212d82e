"""A worker's tie to the learner."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from qfleet.errors import InputError, RunError
from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.protocol import Beat, Node, RunInfo, Shard
from qfleet.messages import Disconnected
from qfleet.system import interrupts
from qfleet.version import VERSION

courier = import_launchpad_module("courier")

_SECONDS_BETWEEN_BEATS = 0.5
_SECONDS_BETWEEN_EARLY_BEATS = 0.1  # While a start waits for the answer.
_SECONDS_TO_ANSWER = 2
_SECONDS_BEFORE_A_WORD = 5


class RunIsOver(Exception):
    pass


class Heartbeat:
    """Beats on a thread of its own, which passes any reason to stop to `on_end`.

    `is_stale` says whether a info outdates the first, under which this worker began.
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
        self._client: Any = None
        self.learner = node.network.reach(node.learner)
        self.shard: Shard | None = None
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def check(self) -> None:
        interrupts.check()
        if self._ending:
            raise self._ending
        if self._client is not None:
            self._node.show_health()

    def wait(self, until: Callable[[RunInfo], Any] = bool) -> RunInfo:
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
                if newest.is_over:
                    failure = newest.failure
                    raise RunError(f"The learner failed: {failure}") if failure else RunIsOver
                if reason := self._is_stale(first, newest):
                    raise Disconnected(reason)
                self._info, has_begun = newest, newest.addresses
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
                    self._client = courier.Client(self.learner, call_timeout=_SECONDS_TO_ANSWER)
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
