"""Makes copies of an environment, one at a time or as a batch.

A `Blueprint` is the environment as the settings describe it. `inspection.inspect` tries one copy of
that, and returns an `EnvFactory`, whose copies also have what that look showed them to need.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper

from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.config.stored import restored_keywords
from qfleet.envs import adapters
from qfleet.envs.adapters.interface import AdapterOptions, Env, Maker, unknown_keyword_error
from qfleet.envs.batched import BatchedEnv, GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.games import OneSeat, opponent_rule
from qfleet.envs.masks import with_mask_in_info
from qfleet.envs.rules import SpecWithRule, with_rule
from qfleet.envs.seeding import Reseeding, with_reseeding
from qfleet.envs.spec import Spec
from qfleet.envs.workers import WorkerEnvs, WorkerLimits
from qfleet.errors import InputError, RunError, display_name, display_value, spell_setting
from qfleet.seeds import derive_seed, reseeding_global_generators

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """An environment as the settings describe it: an id or a callable, keywords and wrappers."""

    maker: Maker
    keywords: Mapping[str, Any]
    wrappers: tuple[Callable[[Any], Any], ...]
    options: AdapterOptions
    seat: str | None
    opponent: Callable[..., Any] | None  # None plays at random.
    measured: tuple[str, ...] = ()  # The names in info that measures need.

    @classmethod
    def of(cls, config: Config) -> "Blueprint":
        """Imports what the settings name, and makes no environment."""
        maker = adapters.find_maker(config)
        keywords = restored_keywords(config.env_kwargs)
        if references.GIVEN_IN_PYTHON in config.wrappers:
            raise InputError(
                "wrappers held a function that a config file cannot name. Give it again."
            )
        wrappers = tuple(references.resolve(wrapper, "wrappers") for wrapper in config.wrappers)
        options = AdapterOptions(
            config.action_mask, config.cooperative, config.own_rewards, config.candidates
        )
        opponent, measured = opponent_rule(config), config.watched.keys
        return cls(maker, keywords, wrappers, options, config.seat, opponent, measured)

    @property
    def is_trusted(self) -> bool:
        """Whether it is just what a library that qfleet knows has made, with no user's code."""
        return self.maker.is_trusted and not self.wrappers

    @property
    def takes_seed(self) -> bool:
        """Whether each copy is made with a `seed` of its own."""
        if not self.maker.is_users or "seed" in self.keywords:
            return False
        signature = signature_of(self.maker.single)
        return signature is not None and "seed" in signature.parameters

    def make(self, seed: int, /, **more_keywords: Any) -> Env:
        """One copy, wrapped and adapted. The seed goes to a callable that takes one."""
        keywords = {**self.keywords, **more_keywords}
        if self.takes_seed:
            keywords = {"seed": seed, **keywords}
        with reseeding_global_generators(derive_seed(seed, "made")):
            env = _call_maker(self.maker, keywords)
            if self.options.candidates is None and adapters.is_simulation(env):
                env.unwrapped.fix_count()
            for wrapper in self.wrappers:
                env = wrapper(env)
                if env is None:
                    raise InputError(
                        f"In wrappers, {display_name(wrapper)} must return the wrapped environment."
                    )
        if self.seat is None:
            return adapters.adapt(env, self.options)
        return OneSeat(adapters.as_turns(env), self.seat, self.opponent, self.options.action_mask)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class EnvFactory:
    """Makes the copies that a run steps. It can be pickled, and so makes them in any process."""

    blueprint: Blueprint
    limits: WorkerLimits
    fixed_count: int | None  # The size of the vector that the callable returns, if it returns one.
    is_jax: bool
    time_limit: int | None  # The steps after which a wrapper ends each episode.
    has_unknown_wrappers: bool  # Which may keep statistics from one episode to the next.
    ignores_reset_seed: bool  # As in dm-env: only the seed with which a copy is made counts.
    reseeding: Reseeding
    action_mask: str | None  # As the setting, with auto settled.
    needs_mask_wrapper: bool  # To put the mask in the info, under its usual name.
    # With vectorization=subprocess: those of `module_variables` that a copy does not itself change.
    script_variables: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def is_single(self) -> bool:
        """Whether each copy is made and stepped apart, so that `vectorization` has a say."""
        return not (self.fixed_count or self.is_jax)

    def has_workers(self, vectorization: str) -> bool:
        """Whether the copies are stepped in other processes, which have their own time-outs."""
        return vectorization in ("workers", "subprocess") and self.is_single

    def steps_as_one(self, vectorization: str) -> bool:
        """Whether a batch of the copies may be a vector, in which none can rest."""
        return not self.is_single or (vectorization == "auto" and self._has_native_vector)

    @property
    def _has_native_vector(self) -> bool:
        """Whether the library has a vector form that acts as the single copies would."""
        maker = self.blueprint.maker
        if maker.vector is None or self.blueprint.wrappers or self.reseeding is not Reseeding.NONE:
            return False
        return maker.vector_has_masks or not self.needs_mask_wrapper

    def make(self, seed: int, **more_keywords: Any) -> Any:
        """One Gymnasium environment, or the vector that the callable returns."""
        return with_reseeding(self.make_without_reseeding(seed, **more_keywords), self.reseeding)

    def make_without_reseeding(self, seed: int, **more_keywords: Any) -> Any:
        """A copy whose generators are left as its own code seeds them."""
        if self.is_jax and self.blueprint.takes_seed:
            # One JAX environment serves every copy and every seed, which differ by their keys.
            more_keywords = {"seed": 0, **more_keywords}
        env: Any = self.blueprint.make(seed, **more_keywords)
        if self.is_jax:
            env.unwrapped.measured = self.blueprint.measured
        return self._with_mask(env)

    def make_batched(
        self,
        spec: Spec,
        count: int,
        vectorization: str,
        seed: int,
        rule: Callable[..., Any] | None = None,
    ) -> BatchedEnv:
        """`count` environments, unless the callable returns a vector of its own size.

        With a `rule`, each observation comes with that rule's action.
        """

        def asking(env: Any) -> Any:
            return with_rule(env, rule, bool(spec.agents)) if rule else env

        def make(seed: int) -> Any:
            return asking(self._make_another(seed))

        spec, measured = SpecWithRule.of(spec) if rule else spec, self.blueprint.measured
        if self.has_workers(vectorization):
            one_each = vectorization == "subprocess"
            return WorkerEnvs(make, spec, count, seed, self.limits, one_each, measured)
        vector = self._make_vector(count, vectorization, derive_seed(seed, "make", 0))
        if vector is not None:
            is_users = bool(self.fixed_count)
            return GymnasiumVectorEnvs(asking(vector), spec, is_users, measured=measured)
        with contextlib.ExitStack() as stack:  # If one fails, the others give up what they hold.
            envs = []
            for index in range(count):
                env = make(derive_seed(seed, "make", index))
                stack.callback(env.close)
                envs.append(env)
            batch = SyncEnvs(envs, spec, measured=measured)
            stack.pop_all()
        return batch

    def _make_vector(self, count: int, vectorization: str, seed: int) -> VectorEnv | None:
        """All the copies as one vector. None if they must be made one by one."""
        if self.fixed_count:
            return self._make_another(seed)
        if self.is_jax:
            from qfleet.envs.adapters.in_jax import JaxEnvs

            return JaxEnvs(self._make_another(seed), count)
        make_native = self.blueprint.maker.vector
        if not (make_native and self.steps_as_one(vectorization)):
            return None
        vector = make_native(count, **self.blueprint.keywords)
        return None if vector is None else self._with_mask(vector)

    def _make_another(self, seed: int) -> Any:
        with explaining_limits_on_copies():
            return self.make(seed)

    def _with_mask(self, env: Env) -> Any:
        return with_mask_in_info(env, self.action_mask) if self.needs_mask_wrapper else env


@contextlib.contextmanager
def explaining_limits_on_copies() -> Iterator[None]:
    """Blames a failure to make a copy on their number, since the inspection could make one."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise RunError(
            "One copy of the environment could be made, but a further one raised "
            f"{display_value(error)}. If only so many can be open at once, set max_copies. If a "
            "process can hold only one, use vectorization=subprocess."
        ) from error


def borrow_vector(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with an `env` that is an already made vector turned into a callable.

    Its copies are all that there are, so they also evaluate.
    """
    vector = settings.get("env")
    if not isinstance(vector, VectorEnv):
        return dict(settings)
    if settings.get("env_kwargs") or str(settings.get("actors", 1)) != "1":
        raise InputError(
            "env is a vector that is already made, so it serves one actor and takes no env_kwargs. "
            "For those, give a function that makes it."
        )
    return {**settings, "env": lambda: _BorrowedVector(vector), "max_copies": vector.num_envs}


class _BorrowedVector(VectorWrapper):
    def close(self, **options: Any) -> None:
        """Does nothing: the vector is the user's, who may go on to use it."""


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Compiled callables may have none.
        return None


def _call_maker(maker: Maker, keywords: dict[str, Any]) -> Any:
    try:
        return maker.single(**keywords)
    except gymnasium.error.DependencyNotInstalled as error:
        remedy = str(error)
        if "Box2D" in remedy:
            remedy = 'Install it with: pip install "gymnasium[box2d]"'
        raise InputError(f"The environment needs another package. {remedy}") from None
    except TypeError as error:
        if refusal := _keywords_error(maker, keywords, error):
            raise refusal from None
        raise  # A wrong call within the user's own code keeps its traceback.


def _keywords_error(maker: Maker, keywords: dict[str, Any], error: TypeError) -> InputError | None:
    """The refusal, if the constructor's signature shows that `env_kwargs` caused the error."""
    signature = signature_of(_constructor_of(maker))
    parameters = list(signature.parameters.values()) if signature else []
    named = {x.name: x for x in parameters if x.kind not in _VARIADIC}
    passes_others_on = signature is None or any(x.kind is x.VAR_KEYWORD for x in parameters)
    # Gymnasium raises the error again, with every keyword in its text.
    cause = error.__context__ if isinstance(error.__context__, TypeError) else error
    for keyword in keywords:
        if keyword in named or repr(keyword) not in str(cause):
            continue
        if passes_others_on:  # To a function whose signature is out of sight.
            return InputError(
                f"The environment takes no keyword {keyword!r}, or not with that value: {cause}"
            )
        return unknown_keyword_error(keyword)
    missing = [name for name, x in named.items() if x.default is x.empty and name not in keywords]
    if not missing:
        return None
    return InputError(
        f"The environment needs the {'argument' if len(missing) == 1 else 'arguments'} "
        f"{' and '.join(map(repr, missing))}. Give that in env_kwargs, as in "
        f"{spell_setting('env_kwargs', {missing[0]: ...})}, or name a function that passes it."
    )


def _constructor_of(maker: Maker) -> Callable[..., Any]:
    """The function that gets the keywords. For a Gymnasium id, that is its entry point."""
    registered = maker.registration or getattr(maker.single, "__self__", None)
    if not isinstance(registered, EnvSpec):
        return maker.single
    entry_point: Any = registered.entry_point or registered.vector_entry_point
    constructor = entry_point if callable(entry_point) else load_env_creator(entry_point)
    supplied = dict(registered.kwargs)
    if registered.entry_point is None:
        supplied["num_envs"] = 1
    return functools.partial(constructor, **supplied)
