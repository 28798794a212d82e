"""The replay node: one Reverb server, which saves itself."""

import contextlib
import secrets
import time
from pathlib import Path

from qfleet.errors import InputError, notify
from qfleet.launch.forking import Parent
from qfleet.launch.launchpad.membership import Heartbeat, Node, RunInfo, RunIsOver, Shard
from qfleet.launch.launchpad.reverb.server import (
    ReverbTable,
    check_reverb_memory,
    open_reverb_table,
    shard_config,
    shard_folder,
    usable_reverb_save,
)
from qfleet.replay.table import Layout
from qfleet.runs.directory import RunDirectory
from qfleet.runs.saved_replay import (
    ReplaySaver,
    saved_folders,
)
from qfleet.system.files import writing
from qfleet.system.malloc import use_one_arena


def serve(parent: Parent, node: Node, index: int, address: str, run_dir: str | None) -> None:
    """Holds one shard until the run ends.

    An `address` with no host stands for this node's own address towards the learner.
    """
    if parent.is_another_process:
        use_one_arena()
    node.network.require_free(address)
    heartbeat = Heartbeat(node, "replay", _is_stale)
    with contextlib.suppress(RunIsOver):
        info = heartbeat.wait()
        if index >= info.shards:
            raise InputError(f"The learner has --shards {info.shards}: no shard {index}.")
        config, run_id = shard_config(info.config, info.shards), info.run_id
        parent.set_max_restarts(config.max_restarts)
        layout = Layout.from_json(info.read("layout"))
        if not node.is_quiet:  # The caller of a program has checked.
            check_reverb_memory(config, layout)
        root = _checkpoint_folder(run_dir, index, info.shards)
        saved = None
        if root and saved_folders(root):
            saved = usable_reverb_save(root, config, run_id, node.say)
        table = open_reverb_table(
            config,
            layout,
            saved,
            staging=(root or Path(node.network.folder)) / ".reverb.partial",
            serve=lambda start: node.network.serve(start, address, shares_port=True),
        )
        address = node.network.public_address(address, node.learner)
        heartbeat.shard = Shard(index, address, secrets.token_hex(8), run_id)
        node.say(f"Shard {index} is at {address}, with {len(table) * layout.period:,} transitions.")
        saver = ReplaySaver(root, config, table, run_id) if root else None
        with contextlib.closing(table):
            _save_until_the_end(heartbeat, table, saver, config.checkpoint_every)


def _save_until_the_end(
    heartbeat: Heartbeat, table: ReverbTable, saver: ReplaySaver | None, period: float
) -> None:
    last_save = time.monotonic()
    try:
        while True:
            len(table)  # So that a server that hangs ends the signs of health.
            heartbeat.check()
            time.sleep(0.2)
            if saver and saver.is_due and 0 < period <= time.monotonic() - last_save:
                saver.save()
                last_save = time.monotonic()
    except InputError:
        saver = None  # It was refused, so the saved shard is another server's.
        raise
    finally:
        if saver:
            saver.save()


def _is_stale(first: RunInfo, newest: RunInfo) -> str | None:
    """Why the node must start over. A table outlives its learner if the next wants the same one."""

    def table(info: RunInfo) -> tuple[int, float]:
        config = shard_config(info.config, info.shards)
        return config.max_replay_size, config.priority_exponent

    if newest.run_id != first.run_id:
        return "The learner has begun another run."
    if newest.boot != first.boot and table(newest) != table(first):
        return "The table's settings have changed."
    return None


def _checkpoint_folder(run_dir: str | None, index: int, shards: int) -> Path | None:
    if run_dir is None:
        notify("Without --run-dir this shard is never saved, and comes back empty.")
        return None
    folder = shard_folder(RunDirectory(run_dir).checkpoints, index, shards)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
