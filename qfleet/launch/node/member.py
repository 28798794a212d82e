"""A worker's tie to the learner."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from qfleet import interrupts
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, RunError, notify
from qfleet.launch.node.protocol import Beat, Briefing, Shard
from qfleet.launchpad_extra import import_launchpad_module
from qfleet.messages import Disconnected
from qfleet.settings.config import Config
from qfleet.version import VERSION

_SECONDS_BETWEEN_BEATS = 0.5
_SECONDS_TO_ANSWER = 2
_SECONDS_BEFORE_A_WORD = 5


class RunIsOver(Exception):
    pass


class Contact(NamedTuple):
    """How a node reaches its run."""

    node: str
    host: str
    port: int
    patience: float
    health_file: Path | None

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"


class Member:
    """Beats on a thread of its own, which passes any reason to stop to `on_end`.

    `is_stale` says whether a briefing outdates the first, under which this worker began.
    """

    def __init__(
        self,
        contact: Contact,
        role: str,
        is_stale: Callable[[Briefing, Briefing], str | None],
        on_end: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        self._contact, self._role, self._is_stale, self._on_end = contact, role, is_stale, on_end
        self._briefing: Briefing | None = None
        self._ending: Exception | None = None
        self._channel: Any = None
        self.shard: Shard | None = None
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def check(self) -> None:
        interrupts.check()
        if self._ending:
            raise self._ending

    def wait(self, until: Callable[[Briefing], Any] = bool) -> Briefing:
        self.check()
        while not (self._briefing and until(self._briefing)):
            time.sleep(0.1)
            self.check()
        return self._briefing

    def say_goodbye(self) -> None:
        with contextlib.suppress(Exception):
            self._client().leave(self._contact.node)

    def _beat(self) -> None:
        try:
            first = self._briefing = self._call()
            while True:
                if self._briefing.refusal:
                    raise InputError(self._briefing.refusal)
                if self._briefing.is_over:
                    failure = self._briefing.failure
                    raise RunError(f"The learner failed: {failure}") if failure else RunIsOver
                if reason := self._is_stale(first, self._briefing):
                    raise Disconnected(reason)
                touch(self._contact.health_file)
                time.sleep(_SECONDS_BETWEEN_BEATS)
                self._briefing = self._call()
        except Exception as ending:
            self._ending = ending
            self._on_end(ending)

    def _call(self) -> Briefing:
        contact, started, has_said = self._contact, time.monotonic(), False
        while (waited := time.monotonic() - started) < contact.patience:
            if waited > _SECONDS_BEFORE_A_WORD and not has_said:
                has_said = True
                notify(f"Waiting for the learner at {contact.address}.")
            try:
                self._channel = self._client() if self._channel is None else self._channel
                briefing = Briefing(*self._channel.hear(Beat(contact.node, self._role, self.shard)))
            except Exception:
                # gRPC would try this one ever more rarely, and miss a learner that moved.
                if self._channel is not None:
                    vars(self._channel).pop("hear", None)  # A cycle, which would keep its thread.
                self._channel = None
                time.sleep(_SECONDS_BETWEEN_BEATS)
                continue
            if briefing.version != VERSION:
                raise InputError(
                    f"The learner runs qfleet {briefing.version}, and this node "
                    f"{VERSION}. Install the same version on both."
                )
            return briefing
        raise RunError(
            f"The learner at {contact.address} has not answered for {contact.patience:g} s. "
            "Check --learner and the network, or raise --patience."
        )

    def _client(self) -> Any:
        courier = import_launchpad_module("courier")
        return courier.Client(self._contact.address, call_timeout=_SECONDS_TO_ANSWER)


def config_and_spec(briefing: Briefing) -> tuple[Config, Spec]:
    return Config(**json.loads(briefing.settings)), Spec.from_json(json.loads(briefing.spec))


def touch(health_file: Path | None) -> None:
    try:
        if health_file:
            health_file.touch()
    except OSError as error:
        raise InputError(f"Cannot write --health-file {health_file}: {error.strerror}.") from None
