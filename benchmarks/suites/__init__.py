"""Every suite, by the name of its results file and of its marker in the docs."""

from benchmarks.suites import (
    ceilings,
    memory,
    minatar,
    pixels,
    pong,
    replay,
    scaling,
    scores,
    soak,
    startup,
    teams,
    w1,
)

SUITES = {
    "w1": w1.ONE_PROCESS,
    "w1-launchpad": w1.ON_LAUNCHPAD,
    "w1-ray": w1.ON_RAY,
    "startup": startup.SUITE,
    "soak": soak.SUITE,
    "replay": replay.SUITE,
    "pong-speed": pixels.PONG,
    "minatar-speed": pixels.MINATAR,
    "atari-actor": pixels.ACTOR,
    "compression": pixels.COMPRESSION,
    "memory": memory.SUITE,
    "scores": scores.SUITE,
    "minatar": minatar.SUITE,
    "pong": pong.SUITE,
    "teams": teams.SUITE,
    "scaling": scaling.SUITE,
    "ceilings": ceilings.SUITE,
}
