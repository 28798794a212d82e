"""W1 on RLlib's DQN with two runners. Run it under scripts/offline."""

import w1_common as w1

RUNNERS = 2


def main() -> None:
    options = w1.parse_options(__doc__, cores=2, updates_per_group=64)
    import ray
    import torch
    from ray.rllib.algorithms.dqn import DQNConfig

    torch.set_num_threads(1)
    ray.init(num_cpus=RUNNERS + 1, include_dashboard=False)
    steps_per_group = options.updates_per_group * w1.ENV_STEPS_PER_UPDATE
    config = (
        DQNConfig()
        .environment(w1.ENV_ID, disable_env_checking=True)
        .env_runners(
            num_env_runners=RUNNERS,
            num_envs_per_env_runner=w1.NUM_ENVS // RUNNERS,
            rollout_fragment_length=steps_per_group // w1.NUM_ENVS,
        )
        .training(
            train_batch_size_per_learner=w1.BATCH_SIZE,
            # RLlib reckons with one more runner than it has, and would sample half as much again.
            training_intensity=w1.SAMPLES_PER_INSERT * RUNNERS / (RUNNERS + 1),
            n_step=w1.N_STEP,
            gamma=w1.DISCOUNT,
            lr=w1.LEARNING_RATE,
            epsilon=w1.EPSILON,
            dueling=False,
            grad_clip=None,
            target_network_update_freq=w1.TARGET_UPDATE_PERIOD * w1.ENV_STEPS_PER_UPDATE,
            num_steps_sampled_before_learning_starts=w1.MIN_REPLAY_SIZE,
            replay_buffer_config={
                "type": "PrioritizedEpisodeReplayBuffer",
                "capacity": w1.MAX_REPLAY_SIZE,
                "alpha": 0.6,
                "beta": 0.4,
            },
        )
        .rl_module(
            model_config={
                "fcnet_hiddens": list(w1.HIDDEN_SIZES),
                "fcnet_activation": "relu",
                "head_fcnet_hiddens": [],
            }
        )
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=1024)
        .debugging(seed=options.seed)
    )
    algorithm = config.build_algo()
    updates, update = [0], algorithm.learner_group.update

    def counted_update(*arguments: object, **keywords: object) -> object:
        updates[0] += 1
        return update(*arguments, **keywords)

    algorithm.learner_group.update = counted_update

    def run_round() -> w1.Counts:
        algorithm.train()
        inserts = algorithm.local_replay_buffer.get_added_timesteps()
        return w1.Counts(env_steps=inserts, learner_steps=updates[0], inserts=inserts)

    w1.time_and_report(run_round, options.seconds, ["ray", "torch", "gymnasium"])
    ray.shutdown()


if __name__ == "__main__":
    main()
