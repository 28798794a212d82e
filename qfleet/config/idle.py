"""Settings that a run accepts, but that the others leave with nothing to do."""

from qfleet.agents.registry import AGENTS, recipe_of
from qfleet.config.declare import declarations
from qfleet.config.games import GameSettings, is_atari, is_minatar
from qfleet.config.settings import Config

_SCHEDULE = "epsilon_start epsilon_end epsilon_decay_steps"
_OF_REPLAY = (
    "min_replay_size max_replay_size replay_compression checkpoint_replay priority_exponent "
    "importance_sampling_exponent importance_sampling_anneal_steps prefetch_size updates_per_call "
    "n_step double target_update_period target_update_rate sequence_length burn_in"
)
_OF_ACTING = (
    f"{_SCHEDULE} epsilon exploration exploration_hold ez_greedy block_steps inference "
    "min_replay_size max_replay_size replay_compression checkpoint_replay samples_per_insert "
    "priority_exponent importance_sampling_exponent importance_sampling_anneal_steps"
)
_WITHOUT_DOUBLE = ("m-dqn", "m-iqn", "soft-q", "sac-discrete")


def idle_settings(config: Config, has_images: bool, has_box: bool) -> dict[str, str]:
    """Each with the words that complete "It has no effect ..."."""
    on_atari, launch = is_atari(config.env), config.launch
    is_supervised = launch in ("ray", "launchpad") or config.vectorization in (
        "workers",
        "subprocess",
    )
    rules = [
        (" ".join(declarations(GameSettings)), not on_atari, "outside Atari"),
        ("discount", bool(config.discounts), "beside discounts"),
        (f"{_SCHEDULE} exploration", config.epsilon is not None, "beside epsilon"),
        (_SCHEDULE, config.exploration == "ladder", "with the ladder"),
        ("exploration_hold", config.ez_greedy, "beside ez_greedy"),
        ("ez_greedy", config.epsilon == 0, "with epsilon=0"),
        ("importance_sampling_exponent", not config.priority_exponent, "with uniform replay"),
        ("normalize_images", not has_images, "without images"),
        ("action_bins", not has_box, "on discrete actions"),
        ("replay_compression", config.replay != "embedded", f"on {config.replay}"),
        ("prefetch_size vectorization inference", launch == "compiled", "when compiled"),
        ("max_copies", launch == "compiled", "when compiled"),
        ("stop_at_return", config.eval_every == 0, "with eval_every=0"),
        ("normalize_rewards", config.has_support, "on a support, which has the reward's units"),
        ("step_timeout", launch == "compiled", "when compiled"),
        ("max_restarts", not is_supervised, f"with launch={launch}"),
        ("cpus_per_actor", launch != "ray", "outside Ray"),
        ("noise sigma_zero", not config.noisy, "without noisy"),
    ]
    if not recipe_of(config.agent).has_replay:
        rules.append((_OF_REPLAY, True, f"on {config.agent}, which has no replay or target"))
    if config.data is not None:
        rules.append((_OF_ACTING, True, "on a log"))
        rules.append(("eval_episodes eval_epsilon eval_max_steps", not config.env, "without env"))
    else:
        rules.append(
            ("columns one_decision", config.own.get("demonstrations") is None, "without data")
        )
    if config.agent in AGENTS:  # An agent of the user's own may read any of these.
        has_distribution = config.has_support or "kappa" in config.own
        rules += [
            ("v_min v_max num_atoms", not config.has_support, "without distributional or hl_gauss"),
            ("memory_size sequence_length burn_in", config.memory == "none", "without memory"),
            ("rescale_eps", not config.value_rescale, "without value_rescale"),
            ("double", config.agent in _WITHOUT_DOUBLE, f"on {config.agent}"),
            ("huber_loss_parameter", has_distribution, "on a distribution"),
        ]
    idle = {name: reason for names, holds, reason in rules if holds for name in names.split()}
    if config.exploration == "ladder":  # Its random play lasts that long.
        idle.pop("min_replay_size", None)
    if is_minatar(config.env):
        del idle["sticky_actions"]
    return idle
