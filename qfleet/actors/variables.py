"""How the learner's parameters reach an actor: its own copy, and a cache for each host."""

import contextlib
import fcntl
import os
import pickle
import secrets
import stat
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, TextIO

from qfleet.messages import Params, Snapshot, VariableSource

_SHARED_MEMORY = Path("/dev/shm")
_SHARE_OF_PERIOD = 0.25
_SECONDS_TO_WAIT = 30  # For another actor's fetch. That actor may be stopped, or cut off.
_SECONDS_UNTIL_LITTER = 600


class VariableClient:
    """Keeps a copy of the learner's parameters where this process acts, and fetches new ones.

    In the background, acting goes on with the old parameters meanwhile. Otherwise the fetch is
    immediate, so that timing changes nothing.
    """

    def __init__(
        self, source: VariableSource, background: bool, place: Callable[[Params], Params]
    ) -> None:
        self._source, self._place = source, place
        self._held = Snapshot(-1, None)
        self._held = self._fetch()
        self._newest_version = self._held.version
        self._pool = ThreadPoolExecutor(1, "variable-client") if background else None
        self._fetching: Future[Snapshot] | None = None

    @property
    def params(self) -> Params:
        """The newest copy. A failed background fetch raises here, so none stays old for ever."""
        self._adopt()
        return self._held.params

    @property
    def lag(self) -> int:
        """Learner steps between the parameters held and the newest announced."""
        return max(0, self._newest_version - self._held.version)

    def announce(self, version: int) -> None:
        self._adopt()
        self._newest_version = version
        if not self.lag or self._fetching:
            return
        if self._pool:
            self._fetching = self._pool.submit(self._fetch)
        else:
            self._held = self._fetch()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False)

    def _adopt(self) -> None:
        if self._fetching and self._fetching.done():
            self._held, self._fetching = self._fetching.result(), None

    def _fetch(self) -> Snapshot:
        snapshot = self._source.fetch(self._held.version)
        return Snapshot(snapshot.version, self._place(snapshot.params)) if snapshot else self._held


def pack(params: Params) -> bytes:
    """Parameters as a server sends them to a `VariableCache`."""
    return pickle.dumps(params, pickle.HIGHEST_PROTOCOL)


class VariableCache:
    """Shares fetched parameters among the actors of a host, so that the learner serves hosts.

    It stands between a `VariableClient` and a server that sends what `pack` makes.
    The host's copy will do if it was the newest within the last quarter of the time since this
    actor's previous fetch. So a host asks about four times a block, however many actors it has.
    While one of them is asking, the others take any copy that is newer than their own.
    `key` names one start of one learner. Without room for the copy, each actor asks for itself.
    """

    def __init__(self, server: VariableSource, key: str, root: Path = _SHARED_MEMORY) -> None:
        self._server = server
        self._path = root / f"qfleet-{os.getuid()}" / key
        self._last_fetch = time.time()

    def fetch(self, held_version: int) -> Snapshot | None:
        now = time.time()
        since, self._last_fetch = now - _SHARE_OF_PERIOD * (now - self._last_fetch), now
        with contextlib.suppress(OSError):
            self._require_own_folder()
            if copy := self._read(held_version, since):
                return copy
            with self._path.with_suffix(".lock").open("w") as lock:
                while not _took(lock):
                    if copy := self._read(held_version):
                        return copy
                    if time.time() > now + _SECONDS_TO_WAIT:
                        raise TimeoutError
                    time.sleep(min(0.2, 0.002 + (time.time() - now) / 4))
                if copy := self._read(held_version, since):
                    return copy
                self._refresh()
            copy = self._read(held_version)
            if copy or self._path.exists():  # An actor that left may have taken it along.
                return copy
        packed = self._server.fetch(held_version)
        return Snapshot(packed.version, pickle.loads(packed.params)) if packed else None

    def close(self) -> None:
        """Removes this run's files, and those of killed runs. An actor that stays fetches anew."""
        with contextlib.suppress(OSError):
            self._require_own_folder()
            for path in self._path.parent.iterdir():
                is_litter = path.stat().st_mtime < time.time() - _SECONDS_UNTIL_LITTER
                if is_litter or path.stem == self._path.name:
                    path.unlink(missing_ok=True)

    def _read(self, held_version: int, since: float = 0) -> Snapshot | None:
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            version, is_fresh = _version_in(file), os.fstat(file.fileno()).st_mtime >= since
            is_wanted = version > held_version and is_fresh
            return Snapshot(version, pickle.load(file)) if is_wanted else None

    def _refresh(self) -> None:
        cached = -1
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            cached = _version_in(file)
        if packed := self._server.fetch(cached):
            draft = self._path.with_suffix(f".{secrets.token_hex(4)}")
            try:
                with draft.open("wb") as file:
                    file.writelines([packed.version.to_bytes(8, "little"), packed.params])
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
        now = time.time()
        os.utime(self._path, (now, now))  # The file system's own clock is coarse.

    def _require_own_folder(self) -> None:
        """Refuses a folder that others can write to, since what is in it is unpickled."""
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        found = self._path.parent.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o77:
            raise PermissionError


def _took(lock: TextIO) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _version_in(file: BinaryIO) -> int:
    return int.from_bytes(file.read(8), "little")
