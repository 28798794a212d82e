"""W1 through the DQN interface that Stable-Baselines3 and SBX share."""

import argparse

import gymnasium
import w1_common as w1
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv


def build_dqn(
    dqn_class: type[OffPolicyAlgorithm], options: argparse.Namespace, **policy_kwargs: object
) -> w1.RunRound:
    """Sets `dqn_class` up for W1, with no logging and no episode monitor."""
    envs = DummyVecEnv([lambda: gymnasium.make(w1.ENV_ID, disable_env_checker=True)] * w1.NUM_ENVS)
    model = dqn_class(
        "MlpPolicy",
        envs,
        learning_rate=w1.LEARNING_RATE,
        buffer_size=w1.MAX_REPLAY_SIZE,
        learning_starts=w1.MIN_REPLAY_SIZE,
        batch_size=w1.BATCH_SIZE,
        gamma=w1.DISCOUNT,
        n_steps=w1.N_STEP,
        # train_freq counts steps of the whole vector; target_update_interval, single steps.
        train_freq=options.updates_per_group * w1.ENV_STEPS_PER_UPDATE // w1.NUM_ENVS,
        gradient_steps=options.updates_per_group,
        target_update_interval=w1.TARGET_UPDATE_PERIOD * w1.ENV_STEPS_PER_UPDATE,
        exploration_initial_eps=w1.EPSILON,
        exploration_final_eps=w1.EPSILON,
        policy_kwargs={"net_arch": list(w1.HIDDEN_SIZES), **policy_kwargs},
        seed=options.seed,
        device="cpu",
    )
    model.set_logger(Logger(folder=None, output_formats=[]))

    def run_round() -> w1.Counts:
        # Both libraries read the loss after training, so no update is in flight on return.
        model.learn(w1.ENV_STEPS_PER_ROUND, log_interval=None, reset_num_timesteps=False)
        return w1.Counts(
            env_steps=model.num_timesteps,
            learner_steps=model._n_updates,
            inserts=model.num_timesteps,  # Each step is stored once; returns are summed later.
        )

    return run_round
