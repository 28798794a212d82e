"""Times SBX's DQN on MinAtar."""

from typing import Any

import pixels_common as common
import w1_common

PACKAGES = ("sbx-rl", "jax", "flax", "gymnasium", "minatar")


def main() -> None:
    options = w1_common.parse_options(__doc__, cores=2, updates_per_group=64)
    w1_common.pin_to_cores(options.cores)

    import sbx
    import torch
    from flax import linen

    class MinAtarNetwork(linen.Module):
        n_actions: int
        n_units: int
        activation_fn: Any

        @linen.compact
        def __call__(self, x: Any) -> Any:
            x = linen.relu(linen.Conv(16, (3, 3), padding="VALID")(x.reshape(-1, 10, 10, 4)))
            x = linen.relu(linen.Dense(self.n_units)(x.reshape(len(x), -1)))
            return linen.Dense(self.n_actions)(x)

    sbx.dqn.policies.QNetwork = MinAtarNetwork  # Its policy has no setting for the network.
    torch.set_num_threads(1)
    work, network = common.MINATAR, {"net_arch": [common.MINATAR.hidden_size]}
    envs = common.minatar_envs()
    common.time_dqn(
        sbx.DQN, envs, work, options, PACKAGES, policy="MlpPolicy", policy_kwargs=network
    )


if __name__ == "__main__":
    main()
