"""The record of which episodes a run trained on, by which it knows them again in any log.

An episode is known by what was observed, done and paid in it. That is enough where no two are
alike. But short episodes of a few categories often are, and a fresh log then repeats them by
chance. To leave those out would leave only its rare episodes, which is no fair sample either. So
the record also measures that chance, from how often its own episodes repeat each other.
"""

import dataclasses
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import gammaln, xlog1py, xlogy

from qfleet.logs import hashing
from qfleet.logs.log import Log
from qfleet.system.tensors import DamagedFile, read_tensors, write_tensors

_RARE = 0.01  # The share of a fresh log's episodes that may be left out by chance.
_SURELY = 3.0  # Standard deviations.
_FEWEST_UNLIKE = 20  # Where chance would make so many pairs differ, agreement is no luck.
_STRETCH_LENGTHS = (1, 2, 4, 8, 16)
_MOST_STRETCHES = 10**6  # A longer log keeps a sample of them.


@dataclasses.dataclass(frozen=True)
class TrainedEpisodes:
    """The first four arrays have an entry for each episode of the run's log."""

    episodes: np.ndarray  # Their fingerprints.
    names: np.ndarray
    is_trained: np.ndarray
    is_usual: np.ndarray  # It has the commonest return. Those that do not are seldom alike.
    stretches: np.ndarray  # Hashes of consecutive steps that only one trained episode has.
    stretch_length: int
    checksum: int

    @classmethod
    def of(cls, log: Log, training: np.ndarray) -> "TrainedEpisodes":
        is_trained = np.zeros(len(log), bool)
        is_trained[training] = True
        returns, counts = np.unique(log.returns, return_counts=True)
        return cls(
            log.fingerprints,
            hashing.made_distinct(log.ids),
            is_trained,
            log.returns == returns[counts.argmax()],
            *_telling_stretches(log, is_trained),
            log.checksum,
        )

    def write(self, path: Path) -> None:
        about = {"stretch_length": self.stretch_length, "checksum": self.checksum}
        write_tensors(path, {name: x for name, x in vars(self).items() if name not in about}, about)

    def is_of(self, log: Log) -> bool:
        return self.checksum == log.checksum

    def found_in_own(self, log: Log) -> np.ndarray:
        return np.isin(log.lots, hashing.made_distinct(self.episodes)[self.is_trained])

    def found_in(self, log: Log) -> np.ndarray:
        """For each of its episodes, whether the run trained on it or on a part of it."""
        if np.array_equal(np.sort(log.fingerprints), np.sort(self.episodes)):
            return self.found_in_own(log)
        trained, firsts, counts = np.unique(
            self.episodes[self.is_trained], return_index=True, return_counts=True
        )
        if counts[counts > 1].sum() <= _RARE * counts.sum():
            found = np.isin(log.fingerprints, trained)
        elif (paired := self._found_in_pairs(log)) is not None:
            found = paired
        else:
            is_usual = self.is_usual[self.is_trained][firsts]
            found = _likely_copies(log.fingerprints, trained, counts, is_usual)
        return found | self._shares_a_stretch(log)

    def _shares_a_stretch(self, log: Log) -> np.ndarray:
        """A window of time cuts episodes short at either end."""
        found = np.zeros(len(log), bool)
        if len(self.stretches):
            hashes, episodes = _stretches(log, log.step_hashes(), self.stretch_length)
            found[episodes[np.isin(hashes, self.stretches)]] = True
        return found

    def _found_in_pairs(self, log: Log) -> np.ndarray | None:
        """None unless names or places pair the same episodes."""
        for pair in (self._paired_by_name, self._paired_by_place):
            here, there = pair(log)
            unlike, by_chance = (
                np.count_nonzero(log.fingerprints[here] != self.episodes[np.roll(there, shift)])
                for shift in (0, 1)
            )
            if by_chance >= _FEWEST_UNLIKE and unlike <= 2 + _RARE * by_chance:  # 2 may be cut.
                found = np.zeros(len(log), bool)
                found[here] = self.is_trained[there]
                return found
        return None

    def _paired_by_name(self, log: Log) -> tuple[np.ndarray, np.ndarray]:
        return np.intersect1d(hashing.made_distinct(log.ids), self.names, return_indices=True)[1:]

    def _paired_by_place(self, log: Log) -> tuple[np.ndarray, np.ndarray]:
        """A window that has moved on holds the same episodes in the same order, further up."""
        from scipy import signal  # It is slow to import.

        old, new = (hashing.mixed(x) / 2.0**64 for x in (self.episodes, log.fingerprints))
        shifts = signal.correlation_lags(len(old), len(new))
        overlaps = np.minimum(len(new), len(old) - shifts) - np.maximum(0, -shifts)
        likeness = signal.correlate(old - old.mean(), new - new.mean(), method="fft")
        best = (likeness / np.sqrt(overlaps) * (overlaps >= _FEWEST_UNLIKE)).argmax()
        here = max(0, -int(shifts[best])) + np.arange(overlaps[best])
        return here, here + shifts[best]


@dataclasses.dataclass(frozen=True)
class TrainedEpisodesWithoutObservations:
    """As the first release stored them: a hash of the actions, the rewards and the name."""

    fingerprints: np.ndarray
    checksum: int

    def is_of(self, log: Log) -> bool:
        """Names that were decimals were then spelled as floats, so names may differ."""
        if self._has_checksum(log):
            return True
        trained = int(self.found_in(log).sum())
        return trained == len(self.fingerprints) and len(log) - trained <= len(log) / 5

    def found_in_own(self, log: Log) -> np.ndarray:
        return self.found_in(log)

    def found_in(self, log: Log) -> np.ndarray:
        if self._has_checksum(log):
            named = self._sealed(np.stack(self._sums(log)) + log.ids)
            return np.isin(named, self.fingerprints).any(0)
        return np.logical_or(*(self._found(sums, log.ids) for sums in self._sums(log)))

    def _has_checksum(self, log: Log) -> bool:
        return any(
            self.checksum == zlib.crc32(np.sort(self._sealed(sums + log.ids)))
            for sums in self._sums(log)
        )

    def _found(self, sums: np.ndarray, ids: np.ndarray) -> np.ndarray:
        # A name only adds up to 2**32 to its episode's sum, so other names do not hide that.
        stored, reach = np.sort(self._unsealed(self.fingerprints)), np.uint64(2**32)
        if 2 * np.count_nonzero(np.diff(stored) < reach) <= _RARE * len(stored):
            return stored[stored.searchsorted(sums) % len(stored)] - sums < reach
        found = np.isin(sums + ids, stored)
        by_chance = np.isin(sums + np.roll(ids, 1), stored)
        gain, changes = int(found.sum()) - int(by_chance.sum()), (found != by_chance).sum()
        return found & (gain > _SURELY * np.sqrt(changes))

    @staticmethod
    def _sums(log: Log) -> tuple[np.ndarray, np.ndarray]:
        """With each last observation and without, since next_ columns gave none then."""
        words = log.rewards.astype(np.float32).view(np.uint32).astype(np.uint64) + hashing.ODD
        words *= log.times().astype(np.uint64) * hashing.ODD + np.uint64(1)
        words ^= words >> np.uint64(29)
        words *= log.actions.reshape(len(words), -1)[:, 0].astype(np.uint64) * 2 + hashing.ODD
        firsts = log.starts[:-1]
        return np.add.reduceat(words, firsts), np.add.reduceat(words * log.is_step(), firsts)

    @staticmethod
    def _sealed(words: np.ndarray, factor: np.uint64 = hashing.ODD) -> np.ndarray:
        words = words * factor
        return (words ^ words >> np.uint64(32)) * factor

    @classmethod
    def _unsealed(cls, words: np.ndarray) -> np.ndarray:
        return cls._sealed(words, np.uint64(pow(int(hashing.ODD), -1, 2**64)))


def read_trained(path: Path) -> TrainedEpisodes | TrainedEpisodesWithoutObservations:
    file = read_tensors(path)
    kind = TrainedEpisodesWithoutObservations if "fingerprints" in file.arrays else TrainedEpisodes
    fields: dict[str, Any] = file.about | file.arrays
    try:
        return kind(**fields)
    except TypeError:
        raise DamagedFile(f"{path} is no record of trained episodes.") from None


def _stretches(log: Log, steps: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each stretch of so many steps, wherever in an episode it lies, and its episode."""
    episodes = np.repeat(np.arange(len(log)), np.diff(log.starts))
    firsts = (log.times() + length <= log.steps[episodes]).nonzero()[0]
    hashes, span = steps, 1
    while span < length:
        hashes, span = hashing.combined(hashes[:-span], hashes[span:]), 2 * span
    return hashes[firsts], episodes[firsts]


def _telling_stretches(log: Log, is_trained: np.ndarray) -> tuple[np.ndarray, int]:
    """Those of a length at which episodes seldom share one by chance, and that length."""
    none = np.zeros(0, np.uint64), 0
    if log.steps.max() == 1 and log.is_whole.all():  # No window cuts a single decision.
        return none
    steps = log.step_hashes()
    for length in _STRETCH_LENGTHS:
        own, is_telling = _own_stretches(log, steps, is_trained, length)
        if not is_telling:
            continue
        if 8 * length <= np.median(log.steps):  # Twice the length makes seldom all but never.
            return _own_stretches(log, steps, is_trained, 2 * length)[0], 2 * length
        return own, length
    return none


def _own_stretches(
    log: Log, steps: np.ndarray, is_trained: np.ndarray, length: int
) -> tuple[np.ndarray, bool]:
    """Those that only one trained episode has, and whether they would tell it from fresh ones."""
    hashes, episodes = _stretches(log, steps, length)
    limit = np.uint64(min(2**64 - 1, 2**64 * _MOST_STRETCHES // int(log.starts[-1])))
    is_kept = is_trained[episodes] & (hashes <= limit)
    hashes, episodes = hashes[is_kept], episodes[is_kept]
    once_each = np.unique(hashing.combined(hashes, episodes), return_index=True)[1]
    hashes, episodes = hashes[once_each], episodes[once_each]
    distinct, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    own = distinct[counts == 1]
    # Had either of two that share one been fresh, it would have been taken for the other.
    mistaken = len(np.unique(episodes[counts[inverse] == 2]))
    return own, mistaken <= _RARE * is_trained.sum() and len(own) > len(hashes) / 2


def _likely_copies(
    episodes: np.ndarray, trained: np.ndarray, counts: np.ndarray, is_usual: np.ndarray
) -> np.ndarray:
    """Marks as many of each kind of episode as were probably trained on. All of a kind are alike.

    The log is taken for a share of the trained episodes beside fresh ones. Kinds that were never
    trained on tell how many are fresh (Good, 1953), and those trained on once then tell the share.
    """
    kinds, kind_of, present = np.unique(episodes, return_inverse=True, return_counts=True)
    index = trained.searchsorted(kinds) % len(trained)
    copies = np.where(trained[index] == kinds, counts[index], 0)
    once, twice = int(np.sum(counts == 1)), int(np.sum(counts == 2)) + 1
    if not once:
        return np.zeros(len(episodes), bool)
    novel = int(present[copies == 0].sum())
    fresh = min(
        novel / once, len(episodes) / int(counts.sum())
    )  # For each episode that was trained on.
    by_chance = fresh * 2 * twice  # Fresh ones of the kinds that were trained on once.
    met = int(present[copies == 1].clip(max=3 + 5 * by_chance / once).sum())
    variance = 2 * by_chance + by_chance**2 * (1 / max(novel, 1) + 1 / once + 1 / twice)
    if met <= by_chance + _SURELY * np.sqrt(variance + 1):
        return np.zeros(len(episodes), bool)
    share = min((met - by_chance) / once, 1 - 1e-9)
    rates = fresh * copies
    for group in (is_usual, ~is_usual):
        ones, twos = (int(np.sum(counts[group] == n)) for n in (1, 2))
        rates[(copies == 1) & group[index]] = fresh * 2 * twos / max(ones, 1)
    return hashing.copy_numbers(episodes) < _drawn_counts(present, copies, share, rates)[kind_of]


def _drawn_counts(
    present: np.ndarray, copies: np.ndarray, share: float, rates: np.ndarray
) -> np.ndarray:
    """For each kind, a draw of how many of those `present` are among its trained `copies`.

    Each copy is there with the chance `share`, and fresh ones come at the Poisson `rates`.
    """
    options = np.minimum(present, copies) + 1
    firsts = options.cumsum() - options
    kinds = np.repeat(np.arange(len(options)), options)
    taken = np.arange(options.sum()) - firsts[kinds]
    absent, fresh = copies[kinds] - taken, present[kinds] - taken
    likelihoods = xlogy(taken, share) + xlog1py(absent, -share)
    likelihoods += xlogy(fresh, rates[kinds] + 1e-9)
    likelihoods -= gammaln(taken + 1) + gammaln(absent + 1) + gammaln(fresh + 1)
    noisy = likelihoods + np.random.default_rng(0).gumbel(size=len(kinds))
    return taken[np.lexsort((-noisy, kinds))[firsts]]
