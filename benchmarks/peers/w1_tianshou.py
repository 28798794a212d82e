"""Times Tianshou's DQN on W1, with prioritised replay and double Q as in qfleet."""

import w1_common as w1

PACKAGES = ("tianshou", "torch", "gymnasium", "numpy")


def main() -> None:
    # As with Stable-Baselines3, Python's cost per update dominates.
    options = w1.parse_options(__doc__, cores=1, updates_per_group=64)
    w1.pin_to_cores(options.cores)

    import gymnasium
    import numpy as np
    import torch
    from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
    from tianshou.algorithm.optim import TorchOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.torch_utils import policy_within_training_step

    torch.set_num_threads(options.cores)
    torch.set_flush_denormal(True)
    torch.manual_seed(options.seed)
    np.random.seed(options.seed)
    envs = DummyVectorEnv(
        [lambda: gymnasium.make(w1.ENV_ID, disable_env_checker=True)] * w1.NUM_ENVS
    )
    envs.seed(options.seed)
    shape, actions = envs.observation_space[0].shape, envs.action_space[0]
    network = Net(state_shape=shape, action_shape=actions.n, hidden_sizes=w1.HIDDEN_SIZES)
    dqn = DQN(
        policy=DiscreteQLearningPolicy(
            model=network, action_space=actions, eps_training=w1.EPSILON
        ),
        optim=TorchOptimizerFactory(torch.optim.Adam, lr=w1.LEARNING_RATE, fused=True),
        gamma=w1.DISCOUNT,
        n_step_return_horizon=w1.N_STEP,
        target_update_freq=w1.TARGET_UPDATE_PERIOD,
        huber_loss_delta=1.0,
    )
    replay = PrioritizedVectorReplayBuffer(w1.MAX_REPLAY_SIZE, w1.NUM_ENVS, alpha=0.6, beta=0.4)
    # Its search of the whole buffer for NaN, after each collection, is left off.
    collector = Collector(dqn, envs, replay, exploration_noise=True, raise_on_nan_in_buffer=False)
    collector.reset()
    updates = 0

    def run_round() -> w1.Counts:
        nonlocal updates
        steps = options.updates_per_group * w1.ENV_STEPS_PER_UPDATE
        for _ in range(w1.ENV_STEPS_PER_ROUND // steps):
            collector.collect(n_step=steps)
            for _ in range(options.updates_per_group * (len(replay) >= w1.MIN_REPLAY_SIZE)):
                dqn.update(replay, w1.BATCH_SIZE)
                updates += 1
        return w1.Counts(collector.collect_step, updates, collector.collect_step)

    with policy_within_training_step(dqn.policy):
        w1.time_and_report(run_round, options.seconds, PACKAGES)


if __name__ == "__main__":
    main()
