"""Makes environments from the `env` setting."""

import contextlib
import functools
import inspect
import itertools
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.config.stored import restored_keywords
from qfleet.envs import in_jax, registry
from qfleet.envs.atari import with_whole_games
from qfleet.envs.batched import BatchedEnv, GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.dm import DmAsGymnasium
from qfleet.envs.envpool import require_one_player
from qfleet.envs.inspection import Inspection, inspect_env
from qfleet.envs.mask_sources import with_mask_in_info
from qfleet.envs.opponents import opponent_rule
from qfleet.envs.running_statistics import may_drift, refuse_known_normalisers
from qfleet.envs.seeding import Reseeding, with_reseeding
from qfleet.envs.sharing import are_one_object, share_a_simulator
from qfleet.envs.spec import Spec
from qfleet.envs.subprocesses import SubprocessEnvs
from qfleet.envs.team import Team
from qfleet.envs.trials import refusal_after_trials
from qfleet.envs.turns import OneSeat, SelfPlay
from qfleet.envs.worker_link import Limits
from qfleet.envs.workers import WorkerEnvs, ask_a_worker
from qfleet.errors import InputError, RunError
from qfleet.seeds import derive_seed, own_global_generators, reseeding_global_generators

_FEWER_COPIES = (
    "If only so many can be open at once, set max_copies. If a process can hold only one, use "
    "vectorization=subprocess."
)


class EnvSource:
    """A Gymnasium id or a callable, with its keywords and wrappers."""

    def __init__(self, config: Config) -> None:
        self._makers = registry.find(config)
        self._kwargs = restored_keywords(config.env_kwargs)
        if references.GIVEN_IN_PYTHON in config.wrappers:
            raise InputError(
                "wrappers held a function that a config file cannot name. Give it again."
            )
        self._wrappers = [references.resolve(wrapper, "wrappers") for wrapper in config.wrappers]
        self._seat, self._opponent = config.seat, opponent_rule(config)
        self._action_mask, self._cooperative = config.action_mask, config.cooperative
        at_once = 1 if config.launch == "local" else config.actors
        self._limits = Limits(config.step_timeout, config.max_restarts, at_once)
        self._is_supervised = config.launch != "local"
        # `inspect` finds these out.
        self.fixed_count: int | None = None  # Of a vector that the callable returns.
        self.is_jax = self._cannot_fork = self._has_wrappers = False
        self._mask_names: tuple[str | None, ...] = ()
        self._reseeding = Reseeding.NONE

    @property
    def is_single(self) -> bool:
        """Whether each copy is made and stepped apart, so that `vectorization` has a say."""
        return not (self.fixed_count or self.is_jax)

    @property
    def _is_a_librarys(self) -> bool:
        """Whether it is in JAX, or is just what a library that qfleet knows has made."""
        return self.is_jax or (self._makers.is_trusted and not self._wrappers)

    def has_workers(self, vectorization: str) -> bool:
        spawns = vectorization == "workers" or (vectorization == "subprocess" and self._cannot_fork)
        return spawns and self.is_single

    def make(self, seed: int, **extra: Any) -> Any:
        """One Gymnasium environment, or the vector environment that the callable returns."""
        return with_reseeding(self._make_as_written(seed, **extra), self._reseeding)

    def _make_as_written(self, seed: int, **extra: Any) -> Any:
        with reseeding_global_generators(derive_seed(seed, "made")):
            env = self._call(seed, self._kwargs | extra)
            for wrapper in self._wrappers:
                if (env := wrapper(env)) is None:
                    raise InputError(f"In wrappers, {wrapper} must return the wrapped environment.")
        if self._seat is None:
            env = _as_gymnasium(env, self._action_mask, self._cooperative)
        else:
            env = OneSeat(_as_turns(env), self._seat, self._opponent, self._action_mask)
        return self._with_masks(env)

    def _with_masks(self, env: Any) -> Any:
        return with_mask_in_info(env, *self._mask_names) if self._mask_names else env

    def inspect(self, config: Config, **choosing: Any) -> Inspection:
        """Makes one environment, and closes it. `choosing` is for `actions_of`."""
        with own_global_generators(0), contextlib.closing(self._make_as_written(0)) as env:
            self.fixed_count = env.num_envs if isinstance(env, VectorEnv) else None
            self.is_jax, self._has_wrappers = in_jax.is_jax(env), may_drift(env)
            if not self._is_a_librarys:
                refuse_known_normalisers(env)
            found = inspect_env(env, config, self.is_jax, self._is_seeded(env), **choosing)
        self._reseeding = found.reseeding
        self._mask_names = (found.action_mask,) * found.needs_mask_wrapper
        if config.vectorization == "subprocess" and self.is_single:
            self._cannot_fork = bool(
                ask_a_worker("imports_jax", self.make, found.spec, self._limits)
            )
        return found

    def require_independent_copies(self, spec: Spec, vectorization: str) -> None:
        """For a run that has several in one process."""
        if self.is_jax or self._makers.is_trusted:
            return
        # Reseeded, a generator that the copies share would pass for a shared simulator.
        make = self._make_as_written
        with own_global_generators(0), contextlib.ExitStack() as stack:
            try:
                with _naming_max_copies():
                    envs = [stack.enter_context(contextlib.closing(make(0))) for _ in "12"]
            except RunError as error:
                raise InputError(str(error)) from error.__cause__
            if are_one_object(envs):
                raise InputError(
                    "env returns the same object each time, but a run steps many copies side by "
                    "side. Have it make a new one (env=MyEnv, not env=lambda: my_env). If there "
                    "can only be one, set max_copies=1, or use vectorization=subprocess."
                )
            has_workers = self.has_workers(vectorization)  # Then a step may crash its process.
            shares = (
                self.is_single and not has_workers and share_a_simulator(envs[0], envs[1], spec)
            )
        if has_workers:
            shares = ask_a_worker("shares_a_simulator", make, spec, self._limits)
        if shares:
            raise InputError(
                "Copies of the environment share a simulator: stepping one changes another. "
                "Use vectorization=subprocess, which gives each a process, or max_copies=1."
            )

    def require_sound_trials(self, spec: Spec, vectorization: str) -> None:
        """For a new run."""
        if self._is_a_librarys:
            return
        if not (spec.agents or spec.players or self._has_wrappers):
            return
        if self.is_single and vectorization in ("workers", "subprocess"):  # A step may crash.
            refusal = ask_a_worker("refusal_after_trials", self.make, spec, self._limits)
        else:
            refusal = refusal_after_trials(functools.partial(self.make, 0), spec)
        if refusal:
            raise InputError(refusal)

    def make_batched(self, spec: Spec, count: int, vectorization: str, seed: int) -> BatchedEnv:
        """`count` environments, unless the callable returns a vector of its own size."""
        if self.has_workers(vectorization):
            one_each = vectorization == "subprocess"
            return WorkerEnvs(self._make_more, spec, count, seed, self._limits, one_each)
        seeds = [derive_seed(seed, "make", index) for index in range(count)]
        if vectorization == "subprocess" and self.is_single:
            timeout = None if self._is_supervised else self._limits.step_timeout
            return SubprocessEnvs(self._make_more, seeds, spec, timeout)
        is_plain = not self._wrappers and self._reseeding is Reseeding.NONE
        if self._mask_names:  # Of native vectors, only EnvPool's is known to give the same masks.
            is_plain &= self._makers.has_masks_in_info
        make_native = self._makers.vector if vectorization == "auto" and is_plain else None
        if make_native and (native := make_native(count, **self._kwargs)):
            return GymnasiumVectorEnvs(self._with_masks(native), spec)
        first = self._make_more(seeds[0])
        if isinstance(first, VectorEnv):
            return GymnasiumVectorEnvs(first, spec)
        if in_jax.is_jax(first):
            from qfleet.envs.in_jax.base import JaxEnvs

            return GymnasiumVectorEnvs(JaxEnvs(first, count), spec)
        with contextlib.ExitStack() as stack:  # If one fails, the others give up what they hold.
            envs = itertools.chain([first], map(self._make_more, seeds[1:]))
            batch = SyncEnvs([stack.enter_context(contextlib.closing(x)) for x in envs], spec)
            stack.pop_all()
        return batch

    def _make_more(self, seed: int) -> Any:
        with _naming_max_copies():
            return self.make(seed)

    def _is_seeded(self, env: Any) -> bool:
        """Whether its copies are known to follow the seeds that they are given."""
        if isinstance(env, DmAsGymnasium):  # It has no other seed than its constructor's.
            return self._takes_seed() and "seed" not in self._kwargs
        return self._is_a_librarys

    def _takes_seed(self) -> bool:
        signature = _signature(self._makers.single) if self._makers.is_users else None
        return signature is not None and "seed" in signature.parameters

    def _call(self, seed: int, kwargs: dict[str, Any]) -> Any:
        if self._takes_seed():
            # One JAX environment serves every copy and every seed, which differ by their keys.
            kwargs = {"seed": 0 if self.is_jax else seed} | kwargs
        try:
            return self._makers.single(**kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"The environment needs another package. {_remedy(error)}") from None
        except TypeError as error:
            blamed = [key for key in kwargs if f"unexpected keyword argument '{key}'" in str(error)]
            if blamed:
                raise InputError(f"The environment takes no keyword {blamed[0]!r}.") from None
            if missing := _missing_arguments(error):
                raise InputError(
                    f"The environment needs {missing}. Give that in env_kwargs, as in "
                    "--env-kwargs name=value, or name a function that passes it."
                ) from None
            raise


@contextlib.contextmanager
def _naming_max_copies() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        cause = f"One copy of the environment could be made, but a further one raised {error!r}."
        raise RunError(f"{cause} {_FEWER_COPIES}") from error


def _as_gymnasium(env: Any, action_mask: str | None, cooperative: bool) -> Any:
    if isinstance(env, VectorEnv):
        return _checked_vector(env)
    if isinstance(env, gymnasium.Env):
        return env
    if jax_env := in_jax.adapted(env):
        return jax_env
    if _is_pettingzoo(env):
        if hasattr(env, "agent_iter"):
            return SelfPlay(_with_agents(env))
        return Team(_with_agents(env), action_mask, cooperative)
    if hasattr(env, "observation_spec") and hasattr(env, "action_spec"):
        return DmAsGymnasium(env)
    name, packages = type(env).__name__, {x.__module__.partition(".")[0] for x in type(env).__mro__}
    if "gym" in packages:
        raise registry.refuse_old_gym(f"env returned {name}, which is written for")
    if "stable_baselines3" in packages:
        raise InputError(
            f"env returned {name}, a vector of Stable-Baselines3. Name the function that makes one "
            "environment instead. qfleet makes the copies, and normalises as VecNormalize would."
        )
    raise InputError(
        f"env returned {name}, not a Gymnasium, dm-env, PettingZoo, gymnax, pgx "
        "or Jumanji environment. The simplest is a subclass of gymnasium.Env."
    )


def _checked_vector(env: VectorEnv) -> VectorEnv:
    inner = env.unwrapped
    if getattr(inner, "is_async", False):
        raise InputError(
            "This EnvPool answers with only some of its copies at a time. Leave out its batch_size."
        )
    if hasattr(inner, "async_reset"):
        require_one_player(inner)
    return with_whole_games(env)


def _is_pettingzoo(env: Any) -> bool:
    return hasattr(env, "possible_agents") or hasattr(type(env), "max_num_agents")


def _as_turns(env: Any) -> Any:
    if (game := in_jax.as_turns(env)) is not env:
        return game
    if not _is_pettingzoo(env):
        raise InputError("seat is for a game of turns, or another of PettingZoo. Leave it out.")
    if hasattr(_with_agents(env), "agent_iter"):
        return env
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*render_mode")
        return references.import_module("pettingzoo.utils").parallel_to_aec(env)


def _with_agents(env: Any) -> Any:
    if not hasattr(env, "possible_agents"):
        raise InputError("This PettingZoo environment must list its possible_agents.")
    return env


def _missing_arguments(error: TypeError) -> str | None:
    """Those of our own call, or Gymnasium's. A call within the user's code keeps its traceback."""
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    found = re.search(
        r"missing \d+ required [\w-]+ (arguments?): (.*?')(?: was raised|$)", str(error)
    )
    is_ours = all(module.startswith(("qfleet.", "gymnasium.")) for module in modules)
    return f"the {found[1]} {found[2]}" if found and is_ours else None


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Compiled callables may have none.
        return None


def _remedy(error: Exception) -> str:
    is_box2d = "Box2D" in str(error)
    return 'Install it with: pip install "gymnasium[box2d]"' if is_box2d else str(error)
