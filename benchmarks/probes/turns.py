"""Times kinds of work in turn, since the machine's speed swings more than they differ."""

import time
from collections.abc import Callable, Mapping


def steps_per_second(turns: Mapping[str, Callable[[], int]], seconds: float) -> dict[str, float]:
    """A turn gives the steps that it took. The first of each is not timed."""
    for turn in turns.values():
        turn()
    steps, spent = dict.fromkeys(turns, 0), dict.fromkeys(turns, 0.0)
    while min(spent.values()) < seconds:
        for kind, turn in turns.items():
            started = time.perf_counter()
            steps[kind] += turn()
            spent[kind] += time.perf_counter() - started
    return {kind: steps[kind] / spent[kind] for kind in turns}
