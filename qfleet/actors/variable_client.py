"""Keeps a copy of the learner's parameters where this process acts."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from qfleet.messages import Params, Snapshot, VariableSource


class VariableClient:
    """Fetches only versions that are new.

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
        """Raises what a background fetch raised, rather than act on old parameters for ever."""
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
