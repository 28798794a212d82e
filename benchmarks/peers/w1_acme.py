"""Times Acme's JAX DQN (double, prioritised, on Reverb) on W1.

It draws 8 samples per environment step. Its adder also writes n - 1 shorter transitions per
episode, so samples per insert, counted at the table, come out a little under 8.
"""

import contextlib
import ctypes
import sys

import w1_common as w1

PACKAGES = ("dm-acme", "dm-reverb", "tensorflow-cpu", "jax", "jaxlib", "gymnasium", "numpy")


def restore_jax_names() -> None:
    """Puts back two names that Acme 0.4.0 reads on import and JAX has since moved."""
    import jax

    jax.interpreters.xla.Device = jax.Device
    jax.interpreters.xla.DeviceArray = jax.Array


def main() -> None:
    # Reverb's threads and the learner gain from a second core. Groups above 16 are no faster.
    options = w1.parse_options(__doc__, cores=2, updates_per_group=16)
    w1.pin_to_cores(options.cores)
    restore_jax_names()
    with contextlib.suppress(OSError):  # Reverb needs it, and finds only the system's by itself.
        ctypes.CDLL(f"{sys.base_prefix}/lib/libpython3.10.so.1.0")

    from w1_acme_agent import build_dqn

    w1.time_and_report(build_dqn(options), options.seconds, PACKAGES)


if __name__ == "__main__":
    main()
