"""The complete description of a run."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

from qfleet.config.declare import Settings, declarations, setting
from qfleet.config.environment import EnvironmentSettings
from qfleet.config.games import GameSettings
from qfleet.config.learning import LearningSettings, NetworkSettings
from qfleet.config.logs import LogSettings
from qfleet.config.memory import MemorySettings
from qfleet.errors import InputError, unknown_name

# The tables that each launcher can use, its default first.
TABLES = {
    "local": ("embedded", "reverb"),
    "launchpad": ("reverb",),
    "ray": ("embedded",),
    "compiled": ("flashbax",),
}
TORSOS = ("nature", "data-efficient", "impala", "impala-btr", "minatar", "glimpse")
_LEAST_LEARNING_RATE_FACTOR = 0.01  # A short run may make all its updates at its last step.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Run"""

    env: str | Callable[..., Any] | None = setting(
        None,
        "A Gymnasium id, or module:callable that returns an environment.",
        in_task=True,
        in_score=True,
    )
    env_kwargs: dict[str, Any] = setting(
        {}, "Keywords for the environment: key=value ...", in_task=True, in_score=True
    )
    agent: str | Callable[..., Any] = setting(
        "dqn", "A name from `qfleet list`, or module:class for an agent of your own.", fixed=True
    )
    steps: int = setting(
        200_000, "The budget, in environment steps over all actors.", at_least=1, at_most=2**63 - 1
    )
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How learning_rate falls over the budget, if it does."
    )
    run_dir: str | None = setting(None, "Where the run is kept; none is a new folder in runs/.")
    torso: str | Callable[..., Any] | None = setting(
        None,
        f"For images, one of {', '.join(TORSOS)}; none chooses by their size. Or "
        "module:callable, a Haiku function from observations to features.",
    )
    init_from: str | None = setting(
        None, "A run directory or policy file whose parameters start this run.", fixed=True
    )
    stop_at_return: float | None = setting(
        None, "Ends the run once an evaluation reaches this, and fresh episodes confirm it."
    )
    eval_every: int | None = setting(
        10_000,
        "Environment steps between evaluations; 0 is only at the end. none is up to 10,000, or "
        "more where they would take over a fifth as many steps as training.",
        at_least=0,
    )
    eval_episodes: int | None = setting(
        10,
        "Episodes per evaluation. none is 10, and more while steps are spare and the score unsure.",
        at_least=1,
        at_most=10**7,
    )
    eval_epsilon: float = setting(
        0.0, "The chance of a random action in evaluation.", at_least=0, at_most=1, in_score=True
    )
    eval_max_steps: int | None = setting(
        None,
        "Steps after which an evaluation episode is cut off. none plays whole episodes, and scores "
        "a task with no end by its reward per step.",
        at_least=1,
        in_score=True,
    )
    checkpoint_every: float = setting(
        60.0, "Seconds between checkpoints; 0 is only at the start and the end.", at_least=0
    )
    checkpoint_replay: bool = setting(True, "Saves replay too, when it fits the disk.")
    progress: bool = setting(True, "Shows progress.")
    on_metrics: str | Callable[..., Any] | None = setting(
        None, "module:callable, called with each row of metrics."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchSettings(Settings):
    """Processes"""

    launch: Literal["local", "launchpad", "ray", "compiled"] = setting(
        "local", "Where the roles run. compiled is one loop on the device, for environments in JAX."
    )
    private_network: bool = setting(
        False, "Runs a Launchpad program, or a local Ray, in a network namespace of its own."
    )
    address: str | None = setting(
        None, "A Ray cluster, as host:port or auto; none is RAY_ADDRESS, or else a local Ray."
    )
    cpus_per_actor: float = setting(
        1.0, "CPUs that each actor reserves on a Ray cluster.", at_least=0
    )
    max_restarts: int = setting(
        10,
        "Restarts allowed to each role or worker within an hour.",
        at_least=0,
    )
    step_timeout: float | None = setting(
        60.0,
        "Seconds after which a process whose environments have not finished a step is "
        "restarted. Starting them may take ten times as long; none waits for ever. A local run "
        "restarts only its workers, and otherwise says where it is stuck.",
        above=0,
        at_most=10**6,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActingSettings(Settings):
    """Acting"""

    actors: int = setting(1, "The number of actors.", at_least=1, at_most=10**4)
    envs_per_actor: int = setting(
        16, "Environments that each actor steps together.", at_least=1, at_most=2**18
    )
    vectorization: Literal["auto", "sync", "workers", "subprocess"] = setting(
        "auto",
        "How they are stepped. auto takes a native vector form if there is one, workers shares "
        "them out among the cores, and subprocess gives each a process.",
    )
    inference: Literal["auto", "actors", "learner"] = setting(
        "auto",
        "Where actions are computed: on the actors' CPUs, or in batches on the learner's device. "
        "auto is the second for a large network in a local run with an accelerator.",
    )
    exploration: Literal["schedule", "ladder"] = setting(
        "schedule",
        "One falling epsilon, or Ape-X's ladder (the default with several actors, except in "
        "self-play), which follows min_replay_size steps of random play.",
    )
    epsilon: float | None = setting(
        None,
        "A constant epsilon, which wins over exploration. It defaults to 0 for boot-dqn, and for "
        "noisy and soft agents with a preset; and to 0.1 for others with a novelty_bonus and one "
        "actor.",
        at_least=0,
        at_most=1,
    )
    epsilon_start: float = setting(1.0, "The schedule's first epsilon.", at_least=0, at_most=1)
    epsilon_end: float = setting(0.05, "The schedule's last epsilon.", at_least=0, at_most=1)
    epsilon_decay_steps: int = setting(
        40_000,
        "Environment steps between the two. By default half the budget; with a preset, memory, or "
        "a noisy or soft agent, a fifth.",
        at_least=1,
    )
    exploration_hold: int = setting(
        1, "Steps for which a random action is repeated.", at_least=1, at_most=1000
    )
    ez_greedy: bool = setting(
        False, "Repeats each random action for n steps, with a chance that falls as 1 / n**2."
    )
    novelty_bonus: float = setting(
        0.0,
        "Steers exploration towards observations that are seldom seen (RND). 1 weighs a novel one "
        "like a usual reward.",
        at_least=0,
        fixed=True,
    )
    discounts: tuple[float, ...] = setting(
        (),
        "Several gammas in place of discount, dealt out to the environments and shown to the "
        "network. Evaluation uses the largest.",
        at_least=0,
        at_most=1,
        fixed=True,
    )
    action_bins: int | None = setting(
        None,
        "Cuts each dimension of a Box of actions into this many.",
        at_least=2,
        at_most=2**16,
        fixed=True,
    )
    frame_stack: int = setting(
        1, "Observations shown together.", at_least=1, at_most=10**4, fixed=True
    )
    normalize_observations: bool | Literal["auto"] = setting(
        False,
        "Standardises vector observations by their running mean and variance. auto does so for "
        "numbers of any size, and for each channel of an image.",
        fixed=True,
    )
    normalize_images: bool = setting(False, "Standardises each pixel of an image.", fixed=True)
    normalize_rewards: bool = setting(
        False,
        "Divides rewards by their usual size for learning. Values stay in the reward's units.",
        fixed=True,
    )
    reward_clip: float | None = setting(
        None,
        "Each reward is cut to this size for learning, before reward_scale and the n-step sum.",
        above=0,
        fixed=True,
    )
    reward_scale: float = setting(
        1.0, "Multiplies rewards for learning; reported returns stay raw.", above=0, fixed=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(
    MemorySettings,
    NetworkSettings,
    LearningSettings,
    GameSettings,
    ActingSettings,
    LaunchSettings,
    LogSettings,
    EnvironmentSettings,
    RunSettings,
):
    own: dict[str, Any] = dataclasses.field(default_factory=dict)  # The agent's own settings.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env is None and self.data is None:
            raise InputError(
                "Nothing to train on. Name a preset (`qfleet train cartpole`), a config file, "
                "an environment (`qfleet train --env CartPole-v1`) or a log (`--data FILE`)."
            )
        is_word = isinstance(self.torso, str) and self.torso.replace("-", "").isalnum()
        if is_word and self.has_own_torso:
            hint = f"Choose from {', '.join(TORSOS)}, or give module:callable."
            raise unknown_name("torso", str(self.torso), TORSOS, hint)
        if self.replay not in TABLES[self.launch]:
            raise InputError(
                f"launch={self.launch} cannot use replay={self.replay}. "
                f"Use replay={' or '.join(TABLES[self.launch])}, or leave it out."
            )
        if self.private_network and (self.launch in ("local", "compiled") or self.address):
            raise InputError(
                "private_network needs launch=launchpad, or launch=ray with no address. "
                "Add that, or leave it out."
            )
        if self.data is not None:
            self._check_offline()
        if self.launch == "compiled":
            self._check_compiled()
        if self.address and self.launch != "ray":
            raise InputError("address names a Ray cluster. Add launch=ray, or leave it out.")
        if len(set(self.discounts)) < len(self.discounts):
            raise InputError(f"discounts holds a value twice: {self.discounts}. Give each once.")

    def flat(self) -> dict[str, Any]:
        """Every setting by its name, as users give them."""
        return {name: getattr(self, name) for name in declarations(Config)} | self.own

    def learning_rate_factor(self, env_steps: int) -> float:
        done = min(1.0, env_steps / self.steps)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return max(factors[self.learning_rate_schedule], _LEAST_LEARNING_RATE_FACTOR)

    @property
    def eval_period(self) -> int:
        return min(10_000, -(-self.steps // 10)) if self.eval_every is None else self.eval_every

    @property
    def least_eval_episodes(self) -> int:
        return self.eval_episodes or 10

    @property
    def has_support(self) -> bool:
        """Whether values lie between `v_min` and `v_max`."""
        return self.distributional or self.own.get("hl_gauss", False)

    @property
    def divides_rewards(self) -> bool:
        """A support is in the reward's own units, and its loss has none."""
        return self.normalize_rewards and not self.has_support

    @property
    def has_own_torso(self) -> bool:
        return self.torso is not None and self.torso not in TORSOS

    def gammas(self, first: int, count: int) -> list[float]:
        """The discounts of `count` environments, from the one with the number `first`."""
        choices = self.discounts or (self.discount,)
        return [choices[number % len(choices)] for number in range(first, first + count)]

    def _check_offline(self) -> None:
        refusals = {
            f"launch={self.launch}": self.launch != "local",
            "several actors": self.actors > 1,
            "discounts": self.discounts,
            "novelty_bonus": self.novelty_bonus,
            "replay=reverb": self.replay == "reverb",
        }
        for what in filter(refusals.get, refusals):
            raise InputError(f"A run on data has only a learner, so no {what}. Leave that out.")
        if self.stop_at_return is not None and self.env is None:
            raise InputError("stop_at_return needs an env, in which the return is confirmed.")

    def _check_compiled(self) -> None:
        refusals = {
            "several actors. Raise envs_per_actor instead": self.actors > 1,
            "several learner_devices": self.learner_devices > 1,
            "discounts": self.discounts,
            "a seat, whose opponent moves in Python": self.seat is not None,
            "demonstrations": self.own.get("demonstrations") is not None,
            "samples_per_insert=none: acting and learning take turns": not self.samples_per_insert,
        }
        for what in filter(refusals.get, refusals):
            raise InputError(f"launch=compiled cannot have {what}. Or use launch=local.")


TASK_SETTINGS = tuple(name for name, x in declarations(Config).items() if x.in_task)
SCORE_SETTINGS = tuple(name for name, x in declarations(Config).items() if x.in_score)
