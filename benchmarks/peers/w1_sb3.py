"""Times Stable-Baselines3's DQN on W1. It has uniform replay and no double Q."""

import w1_common as w1

PACKAGES = ("stable-baselines3", "torch", "gymnasium", "numpy")


def main() -> None:
    # Python's cost per update dominates: the largest group helps a little, and neither a second
    # core nor a second torch thread helps measurably.
    options = w1.parse_options(__doc__, cores=1, updates_per_group=64)
    w1.pin_to_cores(options.cores)

    import stable_baselines3
    import torch
    from w1_baselines import build_dqn

    torch.set_num_threads(1)
    # In a long window, Adam's moments for dead units can decay into slow denormal numbers.
    torch.set_flush_denormal(True)
    # Fused Adam makes one call for all the weights, where the default makes several for each.
    run_round = build_dqn(stable_baselines3.DQN, options, optimizer_kwargs={"fused": True})
    w1.time_and_report(run_round, options.seconds, PACKAGES)


if __name__ == "__main__":
    main()
