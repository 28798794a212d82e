"""The actor and evaluator nodes."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from qfleet.errors import InputError
from qfleet.launch.node.keeper import Keeper
from qfleet.launch.node.member import Contact, Member, RunIsOver, config_and_spec
from qfleet.launch.node.protocol import Briefing, as_seen_from_afar
from qfleet.launch.stepping import POLL_SECONDS
from qfleet.launchpad_extra import import_launchpad_module
from qfleet.messages import Disconnected
from qfleet.replay.shards import ShardedTable
from qfleet.runs.task import Task
from qfleet.xla import start_on_one_cpu_thread

_RESTARTED = "The learner has restarted."


def play(role: str, contact: Contact, own: Mapping[str, Any], keeper: Keeper) -> None:
    """`own` may hold this node's `env` and `env_kwargs`."""

    def on_end(reason: Exception) -> None:
        keeper.end(None if isinstance(reason, RunIsOver) else reason)

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of a writer that was cut off.
    member = Member(contact, role, _is_stale, on_end)
    try:
        task = _task(member.wait(), own, keeper)
        start_on_one_cpu_thread()
        addresses = member.wait(until=lambda briefing: briefing.addresses).addresses
        learner = _Learner(contact.address)
        with contextlib.ExitStack() as stack:
            player: Any
            if role == "actor":
                table = _reach_table(task, addresses, contact)
                slot = learner.take_slot(contact.node)
                player = task.actor(slot, table, learner, remote=True, watched=True)
            else:
                player = task.evaluator(learner, watched=True)
            stack.callback(player.close)
            while True:
                member.check()
                player.step(2 * POLL_SECONDS)
    except RunIsOver:
        pass
    except (KeyboardInterrupt, InputError):
        member.say_goodbye()
        raise


def _reach_table(task: Task, addresses: list[str], contact: Contact) -> ShardedTable:
    """Asks each shard once: a write to one that cannot be reached would wait without a word."""
    addresses = [as_seen_from_afar(address, contact.host) for address in addresses]
    clients = [import_launchpad_module("reverb").Client(address) for address in addresses]
    table = ShardedTable(task.layout, clients, task.config.priority_exponent, int(contact.node, 16))
    try:
        len(table)
    except Disconnected:
        raise Disconnected(
            f"Replay does not answer at {', '.join(addresses)}; see its --advertise and --port."
        ) from None
    return table


def _is_stale(first: Briefing, newest: Briefing) -> str | None:
    return _RESTARTED if newest.boot != first.boot else None


def _task(briefing: Briefing, own: Mapping[str, Any], keeper: Keeper) -> Task:
    config, run_spec = config_and_spec(briefing)
    keeper.set_max_restarts(config.max_restarts)
    if own.get("env", config.env) != config.env:
        raise InputError(f"This node has env={own['env']}, but the run trains on {config.env}.")
    env_kwargs = config.env_kwargs | own.get("env_kwargs", {})
    task = Task.of(dataclasses.replace(config, env_kwargs=env_kwargs))
    if difference := task.spec.difference_from(run_spec):
        raise InputError(f"This node's environment is not the run's: {difference}.")
    return task


class _Learner:
    """Calls have no time-out, so a partition only delays them.

    Courier sends one again after a broken connection, so each must be safe to repeat.
    """

    def __init__(self, address: str) -> None:
        self._client = import_launchpad_module("courier").Client(address)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return getattr(self._client, method)(*arguments)
            except Exception as error:
                cause = "".join(str(error).strip().splitlines()[-1:])
                if f"method {method} not found" in cause:  # It binds them once it has a table.
                    raise Disconnected(_RESTARTED) from None
                raise Disconnected(f"A call to the learner failed ({cause}).") from None

        return call
