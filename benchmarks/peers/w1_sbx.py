"""Times SBX's DQN on W1. It has uniform replay and no double Q."""

import w1_common as w1

PACKAGES = ("sbx-rl", "stable-baselines3", "jax", "jaxlib", "flax", "gymnasium", "numpy")


def main() -> None:
    # SBX compiles a group into one scan, so the largest is fastest. A second core slows it:
    # XLA's hand-offs between threads cost more than they bring on so small a network.
    options = w1.parse_options(__doc__, cores=1, updates_per_group=64)
    w1.pin_to_cores(options.cores)

    import sbx
    import torch
    from w1_baselines import build_dqn

    torch.set_num_threads(1)  # SBX uses torch only to carry batches out of replay.
    w1.time_and_report(build_dqn(sbx.DQN, options), options.seconds, PACKAGES)


if __name__ == "__main__":
    main()
