"""Which episodes a run trains on, and the record by which it knows them again in any log.

A policy can be judged fairly only on the others. An episode is known by what was observed, done and
paid in it (`Log.fingerprints`). That is enough where no two are alike. But short episodes of a few
categories often are, and a fresh log then repeats them by chance. To leave those out would leave
only its rare episodes, which is no fair sample either. So the record also measures that chance,
from how often its own episodes repeat each other.
"""

import dataclasses
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, xlog1py, xlogy

from qfleet.errors import InputError
from qfleet.logs import hashing
from qfleet.logs.estimators.methods import FEWEST_EPISODES
from qfleet.logs.log import Log
from qfleet.logs.table_layout import spell_columns
from qfleet.system.files import write_atomically
from qfleet.system.tensors import DamagedFile, read_tensors, write_tensors

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT_ROWS = 200_000
_RARE = 0.01  # The share of a fresh log's episodes that may be left out by chance.
_SURELY = 3.0  # Standard deviations.
_FEWEST_UNLIKE = 20  # Where chance would make so many pairs differ, agreement is no luck.
_STRETCH_LENGTHS = (1, 2, 4, 8, 16)
_MOST_STRETCHES = 10**6  # A longer log keeps a sample of them.


def training_episodes(log: Log, inherited: Sequence[Path] = ()) -> np.ndarray:
    """The episodes that a new run trains on: all but the fifth that it holds out.

    Those are drawn by their contents, so that neither names, the order of rows nor the seed changes
    them. None is in `inherited`, the records of the policy that training starts from.
    """
    fair = np.flatnonzero(log.is_whole & ~is_trained(log, inherited))
    drawn = fair[np.argsort(log.lots[fair])]
    most = np.diff(log.starts)[drawn].cumsum().searchsorted(_MOST_HELD_OUT_ROWS)
    count = min(int(_HELD_OUT_SHARE * len(log)), int(most))
    if count < FEWEST_EPISODES:  # They could give no estimate.
        count = 0
    return np.setdiff1d(np.arange(len(log)), drawn[:count])


def resumed_training_episodes(record_path: Path, log: Log) -> np.ndarray | None:
    """The episodes that a run has trained on so far, or None if it has written no record."""
    if not record_path.exists():
        return None
    record = read_record(record_path)
    if record.is_of(log):
        return np.flatnonzero(record.found_in_own(log))
    if not log.is_whole.any():
        raise InputError(
            "The data are loose transitions, and not the episodes that the run has trained on. "
            "If it took each row to follow the last, and that is so, leave the next_ columns "
            f"out by {spell_columns(ignore='NAME')}. Or else start a new run."
        )
    raise InputError(
        "The data are no longer those that the run has trained on. Name the first log by "
        "data, or start a new run on this one with init_from."
    )


def note_training(
    record_path: Path, log: Log, episodes: np.ndarray, inherited: Sequence[Path]
) -> None:
    """Writes a run's record, and beside it a numbered copy of each that it inherits."""
    for number, path in enumerate(inherited, 1):
        write_atomically(record_path.with_stem(f"{record_path.stem}-{number}"), path.read_bytes())
    TrainedEpisodes.of(log, episodes).write(record_path)


def records_beside(record_path: Path) -> list[Path]:
    """A run's own record, if it has one, and those that it inherited."""
    return sorted(record_path.parent.glob(f"{record_path.stem}*{record_path.suffix}"))


def is_trained(log: Log, records: Sequence[Path]) -> np.ndarray:
    """Whether each episode is in any of the records."""
    found = np.zeros(len(log), bool)
    for path in records:
        found |= read_record(path).found_in(log)
    return found


def read_record(path: Path) -> "TrainedEpisodes | FirstReleaseRecord":
    file = read_tensors(path)
    kind = FirstReleaseRecord if "fingerprints" in file.arrays else TrainedEpisodes
    fields: dict[str, Any] = file.about | file.arrays
    try:
        return kind(**fields)
    except TypeError:
        raise DamagedFile(f"{path} is no record of trained episodes.") from None


class _Kinds(NamedTuple):
    """The trained episodes by kind. Episodes of one kind are exactly alike."""

    fingerprints: np.ndarray  # Sorted.
    counts: np.ndarray
    is_usual: np.ndarray


@dataclasses.dataclass(frozen=True)
class TrainedEpisodes:
    """The record of which episodes of its log a run trained on. Its fields are those of the file.

    The first four arrays have an entry for each episode of that log.
    """

    episodes: np.ndarray  # Their fingerprints.
    names: np.ndarray  # Hashes of their names.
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
        stretches, stretch_length = _telling_stretches(log, is_trained)
        return cls(
            episodes=log.fingerprints,
            names=hashing.made_distinct(log.ids),
            is_trained=is_trained,
            is_usual=log.returns == returns[counts.argmax()],
            stretches=stretches,
            stretch_length=stretch_length,
            checksum=log.checksum,
        )

    def write(self, path: Path) -> None:
        about = {"stretch_length": self.stretch_length, "checksum": self.checksum}
        write_tensors(path, {name: x for name, x in vars(self).items() if name not in about}, about)

    def is_of(self, log: Log) -> bool:
        """Whether a log is the run's own, in any order or format."""
        return self.checksum == log.checksum

    def found_in_own(self, log: Log) -> np.ndarray:
        """For each episode of the run's own log, whether the run trained on it."""
        return np.isin(log.lots, hashing.made_distinct(self.episodes)[self.is_trained])

    def found_in(self, log: Log) -> np.ndarray:
        """For each episode of any log, whether the run trained on it or on a part of it."""
        if np.array_equal(np.sort(log.fingerprints), np.sort(self.episodes)):
            return self.found_in_own(log)
        return self._found_whole(log) | self._shares_a_stretch(log)

    def _found_whole(self, log: Log) -> np.ndarray:
        """Finds whole episodes by the surest way that works: contents, names or places, or odds."""
        kinds = self._trained_kinds()
        repeated = kinds.counts[kinds.counts > 1].sum()
        if repeated <= _RARE * kinds.counts.sum():
            return np.isin(log.fingerprints, kinds.fingerprints)
        for pair in (self._paired_by_name, self._paired_by_place):
            here, there = pair(log)
            if self._are_same_episodes(log.fingerprints[here], there):
                found = np.zeros(len(log), bool)
                found[here] = self.is_trained[there]
                return found
        return _likely_copies(log.fingerprints, kinds)

    def _trained_kinds(self) -> _Kinds:
        fingerprints, firsts, counts = np.unique(
            self.episodes[self.is_trained], return_index=True, return_counts=True
        )
        return _Kinds(fingerprints, counts, self.is_usual[self.is_trained][firsts])

    def _shares_a_stretch(self, log: Log) -> np.ndarray:
        """Finds episodes by a few of their steps, since a window of time may cut them short."""
        found = np.zeros(len(log), bool)
        if len(self.stretches):
            hashes, episodes = _stretches(log, log.step_hashes(), self.stretch_length)
            found[episodes[np.isin(hashes, self.stretches)]] = True
        return found

    def _are_same_episodes(self, fingerprints: np.ndarray, paired: np.ndarray) -> bool:
        """Whether episodes match the record's `paired` ones far better than their neighbours."""
        unlike = np.count_nonzero(fingerprints != self.episodes[paired])
        unlike_by_chance = np.count_nonzero(fingerprints != self.episodes[np.roll(paired, 1)])
        allowed = 2 + _RARE * unlike_by_chance  # A window may have cut the first and the last.
        return bool(unlike_by_chance >= _FEWEST_UNLIKE and unlike <= allowed)

    def _paired_by_name(self, log: Log) -> tuple[np.ndarray, np.ndarray]:
        """The episodes that have the same name: their indices in the log, and in the record."""
        names = hashing.made_distinct(log.ids)
        _, here, there = np.intersect1d(names, self.names, return_indices=True)
        return here, there

    def _paired_by_place(self, log: Log) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of indices, at the shift at which the log best matches the record.

        A window that has moved on holds the same episodes in the same order, further up.
        """
        from scipy import signal  # It is slow to import.

        old = hashing.mixed(self.episodes) / 2.0**64
        new = hashing.mixed(log.fingerprints) / 2.0**64
        shifts = signal.correlation_lags(len(old), len(new))
        overlaps = np.minimum(len(new), len(old) - shifts) - np.maximum(0, -shifts)
        likeness = signal.correlate(old - old.mean(), new - new.mean(), method="fft")
        best = np.where(overlaps >= _FEWEST_UNLIKE, likeness / np.sqrt(overlaps), 0).argmax()
        here = max(0, -int(shifts[best])) + np.arange(overlaps[best])
        return here, here + shifts[best]


def _stretches(log: Log, step_hashes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each stretch of so many steps, wherever in an episode it lies, and its episode.

    `length` is a power of two, so that each round can join two stretches into one.
    """
    episodes = np.repeat(np.arange(len(log)), np.diff(log.starts))
    firsts = np.flatnonzero(log.times() + length <= log.steps[episodes])
    hashes, span = step_hashes, 1
    while span < length:
        hashes = hashing.combined(hashes[:-span], hashes[span:])
        span *= 2
    return hashes[firsts], episodes[firsts]


def _telling_stretches(log: Log, is_trained: np.ndarray) -> tuple[np.ndarray, int]:
    """The stretches of a length at which episodes seldom share one by chance, and that length."""
    none = np.zeros(0, np.uint64), 0
    if log.steps.max() == 1 and log.is_whole.all():  # No window cuts a single decision.
        return none
    step_hashes = log.step_hashes()
    for length in _STRETCH_LENGTHS:
        stretches, is_telling = _unshared_stretches(log, step_hashes, is_trained, length)
        if not is_telling:
            continue
        if 8 * length <= np.median(log.steps):  # Twice the length makes seldom all but never.
            longer, _ = _unshared_stretches(log, step_hashes, is_trained, 2 * length)
            return longer, 2 * length
        return stretches, length
    return none


def _unshared_stretches(
    log: Log, step_hashes: np.ndarray, is_trained: np.ndarray, length: int
) -> tuple[np.ndarray, bool]:
    """The stretches that only one trained episode has, and whether they tell it from fresh ones."""
    hashes, episodes = _stretches(log, step_hashes, length)
    # Hashes are uniform, so those below a limit are a fair sample, and the same in every log.
    limit = np.uint64(min(2**64 - 1, 2**64 * _MOST_STRETCHES // int(log.starts[-1])))
    is_kept = is_trained[episodes] & (hashes <= limit)
    hashes, episodes = hashes[is_kept], episodes[is_kept]
    _, once_per_episode = np.unique(hashing.combined(hashes, episodes), return_index=True)
    hashes, episodes = hashes[once_per_episode], episodes[once_per_episode]
    distinct, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    unshared = distinct[counts == 1]
    # Had either of two that share one been fresh, it would have been taken for the other.
    mistaken = len(np.unique(episodes[counts[inverse] == 2]))
    return unshared, mistaken <= _RARE * is_trained.sum() and len(unshared) > len(hashes) / 2


def _likely_copies(fingerprints: np.ndarray, trained: _Kinds) -> np.ndarray:
    """Marks as many of each kind of episode in a log as were probably trained on.

    The log is taken for a share of the trained episodes beside fresh ones. Kinds that were never
    trained on tell how many are fresh (Good, 1953), and those trained on once then tell the share.
    """
    none = np.zeros(len(fingerprints), bool)
    # For each kind in the log: how many are `present`, and how many `copies` were trained on.
    kinds, kind_of, present = np.unique(fingerprints, return_inverse=True, return_counts=True)
    index = trained.fingerprints.searchsorted(kinds) % len(trained.fingerprints)
    copies = np.where(trained.fingerprints[index] == kinds, trained.counts[index], 0)

    singles = int(np.sum(trained.counts == 1))  # Kinds that were trained on once,
    doubles = int(np.sum(trained.counts == 2)) + 1  # and twice. One more keeps it above zero.
    if not singles:
        return none
    novel = int(present[copies == 0].sum())
    fresh_per_trained = min(novel / singles, len(fingerprints) / int(trained.counts.sum()))

    # Fresh episodes too fall in the kinds that were trained on once. Only an excess is an overlap.
    met_by_chance = fresh_per_trained * 2 * doubles
    most_of_a_kind = 3 + 5 * met_by_chance / singles
    met = int(present[copies == 1].clip(max=most_of_a_kind).sum())
    relative_variance = 1 / max(novel, 1) + 1 / singles + 1 / doubles
    variance = 2 * met_by_chance + met_by_chance**2 * relative_variance
    if met <= met_by_chance + _SURELY * np.sqrt(variance + 1):
        return none
    share = min((met - met_by_chance) / singles, 1 - 1e-9)

    # How many fresh episodes of each kind to expect. One copy overstates how common its kind is.
    rates = fresh_per_trained * copies
    for is_in_group in (trained.is_usual, ~trained.is_usual):
        group_singles = int(np.sum(trained.counts[is_in_group] == 1))
        group_doubles = int(np.sum(trained.counts[is_in_group] == 2))
        rate = fresh_per_trained * 2 * group_doubles / max(group_singles, 1)
        rates[(copies == 1) & is_in_group[index]] = rate
    counts = _drawn_counts(present, copies, share, rates)
    return hashing.copy_numbers(fingerprints) < counts[kind_of]


def _drawn_counts(
    present: np.ndarray, copies: np.ndarray, share: float, rates: np.ndarray
) -> np.ndarray:
    """For each kind, a draw of how many of those `present` are among its trained `copies`.

    Each copy is there with the chance `share`, and fresh ones come at the Poisson `rates`.
    """
    # Every possible count of every kind, end to end.
    options = np.minimum(present, copies) + 1
    firsts = options.cumsum() - options
    kinds = np.repeat(np.arange(len(options)), options)
    taken = np.arange(options.sum()) - firsts[kinds]

    # The logarithm of a binomial times a Poisson, less what is the same within a kind.
    absent = copies[kinds] - taken
    fresh = present[kinds] - taken
    likelihoods = xlogy(taken, share) + xlog1py(absent, -share)
    likelihoods += xlogy(fresh, rates[kinds] + 1e-9)
    likelihoods -= gammaln(taken + 1) + gammaln(absent + 1) + gammaln(fresh + 1)

    # With Gumbel noise added, the likeliest count of each kind is a draw from its distribution.
    noisy = likelihoods + np.random.default_rng(0).gumbel(size=len(kinds))
    likeliest_first = np.lexsort((-noisy, kinds))
    return taken[likeliest_first[firsts]]


@dataclasses.dataclass(frozen=True)
class FirstReleaseRecord:
    """The record in the first release's runs, with the methods of `TrainedEpisodes`.

    An episode's fingerprint was a sum of hashes of its actions and rewards, plus the checksum of
    its name, and then scrambled by `_sealed`. It held nothing of the observations.
    """

    fingerprints: np.ndarray
    checksum: int

    def is_of(self, log: Log) -> bool:
        """Whether a log is the run's own. Names may differ: decimals were spelled as floats."""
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
        with_last, without_last = self._sums(log)
        return self._found(with_last, log.ids) | self._found(without_last, log.ids)

    def _has_checksum(self, log: Log) -> bool:
        return any(
            self.checksum == zlib.crc32(np.sort(self._sealed(sums + log.ids)))
            for sums in self._sums(log)
        )

    def _found(self, sums: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Finds episodes by their sums, or if many are alike, by their sums and names."""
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
        """Each episode's sum with its last observation, and without: next_ columns gave none."""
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
        """Undoes `_sealed`, by the inverse of its factor."""
        return cls._sealed(words, np.uint64(pow(int(hashing.ODD), -1, 2**64)))
