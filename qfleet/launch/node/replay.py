"""The replay node: one Reverb server, which saves itself."""

import contextlib
import dataclasses
import secrets
import socket
import time
from pathlib import Path
from typing import NamedTuple

from qfleet.agents.assemble import make_layout
from qfleet.agents.tables import check_memory
from qfleet.errors import InputError, notify
from qfleet.launch.node.keeper import Keeper
from qfleet.launch.node.member import Contact, Member, RunIsOver, config_and_spec
from qfleet.launch.node.ports import require_free
from qfleet.launch.node.protocol import Briefing, Shard
from qfleet.launch.stepping import POLL_SECONDS
from qfleet.replay.reverb import LocalReverbTable
from qfleet.runs.directory import RunDirectory, writing
from qfleet.runs.saved_replay import ReplaySaver, holds_replay, usable_replay
from qfleet.settings.config import Config


class Place(NamedTuple):
    shard: int
    port: int
    advertise: str | None
    run_dir: str | None


def serve(contact: Contact, place: Place, keeper: Keeper) -> None:
    require_free(place.port)
    member = Member(contact, "replay", _is_stale)
    with contextlib.suppress(RunIsOver):
        briefing = member.wait()
        if place.shard >= briefing.shards:
            raise InputError(f"The learner has --shards {briefing.shards}: no shard {place.shard}.")
        config, spec = _shard_config(briefing), config_and_spec(briefing)[1]
        keeper.set_max_restarts(config.max_restarts)
        layout = make_layout(config, spec)
        check_memory(config, layout)
        root = _checkpoint_folder(place, briefing.shards)
        saved = (
            usable_replay(root, config, briefing.run_id) if root and holds_replay(root) else None
        )
        staging = root / ".reverb.partial" if root else None
        size = config.max_replay_size
        table = LocalReverbTable(layout, size, config.priority_exponent, staging, saved, place.port)
        address = f"{place.advertise or _own_host(contact)}:{place.port}"
        member.shard = Shard(place.shard, address, secrets.token_hex(8), briefing.run_id)
        notify(f"Shard {place.shard} is at {address}, with {len(table):,} transitions.")
        saver = ReplaySaver(root, config, table, briefing.run_id) if root else None
        _save_until_the_end(member, saver, config.checkpoint_every)


def _save_until_the_end(member: Member, saver: ReplaySaver | None, period: float) -> None:
    last_save = time.monotonic()
    try:
        while True:
            member.check()
            time.sleep(POLL_SECONDS)
            if saver and saver.is_due and 0 < period <= time.monotonic() - last_save:
                saver.save()
                last_save = time.monotonic()
    except InputError:
        saver = None  # It was refused, so the saved shard is another server's.
        raise
    finally:
        if saver:
            saver.save()


def _shard_config(briefing: Briefing) -> Config:
    config = config_and_spec(briefing)[0]
    capacity = -(-config.max_replay_size // briefing.shards)
    steps = -(-config.steps // briefing.shards)
    return dataclasses.replace(config, max_replay_size=capacity, min_replay_size=1, steps=steps)


def _is_stale(first: Briefing, newest: Briefing) -> str | None:
    """A table outlives its learner, so long as the next one wants the same table."""
    if newest.run_id != first.run_id:
        return "The learner has begun another run."
    if (newest.settings, newest.shards) == (first.settings, first.shards):
        return None
    old, new = _shard_config(first), _shard_config(newest)
    is_same = all(
        getattr(old, name) == getattr(new, name)
        for name in ("max_replay_size", "priority_exponent")
    )
    return None if is_same else "The table's settings have changed."


def _checkpoint_folder(place: Place, shards: int) -> Path | None:
    """A lone shard saves where a Launchpad run does, so either can resume the other."""
    if place.run_dir is None:
        notify("Without --run-dir this shard is never saved, and comes back empty.")
        return None
    root = RunDirectory(place.run_dir).checkpoints
    folder = root if shards == 1 else root / f"shard-{place.shard}-of-{shards}"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _own_host(contact: Contact) -> str:
    """The address from which this machine reaches the learner. No packet is sent."""
    family, kind, _, _, address = socket.getaddrinfo(
        contact.host.strip("[]"), contact.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        host = probe.getsockname()[0]
    return f"[{host}]" if ":" in host else host
