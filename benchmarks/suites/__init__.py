"""Every suite, by the name of its results file and of its marker in the docs."""

from benchmarks.suites import memory, pixels, pong, scores, startup, w1

SUITES = {
    "w1": w1.ONE_PROCESS,
    "w1-launchpad": w1.ON_LAUNCHPAD,
    "w1-ray": w1.ON_RAY,
    "startup": startup.SUITE,
    "pong-speed": pixels.PONG,
    "minatar-speed": pixels.MINATAR,
    "atari-actor": pixels.ACTOR,
    "compression": pixels.COMPRESSION,
    "memory": memory.SUITE,
    "scores": scores.SUITE,
    "pong": pong.SUITE,
}
