"""What is refused or said before a run makes anything: of its environment, and of its sizes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
from gymnasium import spaces

from qfleet.actors.watchdog import call_watched
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.registry import loss_terms
from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK
from qfleet.envs.spec import Spec
from qfleet.envs.trials import run_trials
from qfleet.errors import InputError, notify
from qfleet.learners.learner import make_limiter
from qfleet.replay.capacity import usable_memory
from qfleet.replay.table import ItemKind, Layout
from qfleet.runs.task import Task

_COPIES_OF_PARAMETERS = 8  # Online, target, Adam's two, the gradient, and those that are sent.
_BYTES_PER_PROCESS = 10 * 2**20
_BYTES_PER_MOVE = 2000  # Python's objects for one step of a block.
_FLOAT = 4  # Bytes.

Needs = dict[str, float]  # Bytes, by what they are for and how to need fewer.


def check_environment(
    task: Task, given: Mapping[str, Any], actors_take_turns: bool, spent: int
) -> int:
    """Refuses an environment that a new run would misread. `given` are the user's settings.

    It gives the steps that the environment has then taken, with those that were `spent` before.
    """
    config, found = task.config, task.inspection
    assert found
    wanted = given.get("envs_per_actor", 1)
    if wanted > config.envs_per_actor and not task.source.fixed_count:
        raise InputError(
            f"max_copies={config.max_copies} is too few for actors={config.actors} with "
            f"envs_per_actor={wanted}. Raise it, or leave envs_per_actor out."
        )
    if found.is_mask_ambiguous:
        raise InputError(
            f"For actions of sizes {task.spec.actions.sizes}, the shape of {MASK} could hold an "
            "entry for each combination, or the choices of each dimension. Say which, by "
            "mask_layout=combinations or mask_layout=dimensions, or give a tuple of masks."
        )
    several = _has_copies_in_one_process(task, actors_take_turns)
    steps = call_watched(
        config.step_timeout,
        lambda: run_trials(task.source, task.spec, config, has_several_copies=several, spent=spent),
    )
    for name, space in found.left_out.items():
        if isinstance(space, spaces.Sequence | spaces.Graph | spaces.OneOf):
            raise InputError(
                f"{name} is a {type(space).__name__}, which qfleet cannot read, so the agent would "
                "be blind to it. It reads lists of flat rows, in one environment with one player. "
                "Name a function in wrappers that makes it such, or a Box. To train without it, "
                "name the other fields in observation_keys."
            )
    if found.left_out:
        notify(
            f"Left out, for not being numbers: {', '.join(found.left_out)}. If the task depends on "
            "that, turn it into numbers with one of wrappers."
        )
    if found.doubt:
        notify(found.doubt)
    if "candidates" not in given and not task.spec.has_events:
        _say_how_lists_are_read(task.spec)
    if config.action_mask not in (MASK, None, given.get("action_mask")):
        notify(f"Allowed actions are read from {config.action_mask}; see action_mask.")
    return steps


def _say_how_lists_are_read(spec: Spec) -> None:
    if spec.candidates:
        notify(
            f"An action picks a row of {spec.candidates}, and the rows' order counts for nothing. "
            "If that is not so, set candidates=none."
        )
    elif spec.lists:
        notify(
            f"{min(spec.lists)} is read as a set, in no order. If an action picks one of its rows, "
            "name it in candidates."
        )


def _has_copies_in_one_process(task: Task, actors_take_turns: bool) -> bool:
    """Whether the run will make two copies side by side, which must then share no state."""
    config = task.config
    if config.max_copies and config.max_copies < 2 * (task.source.fixed_count or 1):
        return False
    return actors_take_turns or max(config.envs_per_actor, task.evaluation_copies) > 1


def check_self_play(task: Task) -> None:
    """Refuses, in a game of turns, whatever runs over consecutive moves."""
    config, players = task.config, task.spec.players
    if not players:
        return
    if dataclasses.replace(task.algorithm, is_greedy=True).state_shape:
        what = "memory, or any agent that remembers"
    elif config.frame_stack > 1:
        what = "a frame_stack"
    elif config.own.get("demonstrations") is not None:
        what = "demonstrations"
    else:
        return
    raise InputError(
        f"Self-play cannot have {what}: the two sides' moves would be mixed in it. Leave that "
        f"out, or train one side against an opponent, as in seat={players[0]}."
    )


def check_sizes(task: Task, actors_take_turns: bool) -> None:
    """Refuses a run that cannot fit in memory, by low estimates that need nothing to be built."""
    config, layout = task.config, task.layout
    if layout.kind is ItemKind.ROLLOUT:
        items = config.envs_per_actor
    else:
        samples = make_limiter(config, layout, config.envs_per_actor).samples_per_call
        items = samples // layout.length * (1 + config.prefetch_size)
    params = _shapes_of(task.algorithm)
    copies = config.envs_per_actor * (config.actors if actors_take_turns else 1)
    needs = _learner_needs(config, params, layout) | _batch_needs(items, layout, beside_frames=32)
    _require_memory(needs | _acting_needs(task, params, copies))


def check_learner_sizes(config: Config, algorithm: Algorithm, layout: Layout) -> None:
    """Refuses a run on a log that cannot fit in memory."""
    items = config.batch_size * (config.updates_per_call or 1) * (1 + config.prefetch_size)
    needs = _learner_needs(config, _shapes_of(algorithm), layout)
    _require_memory(needs | _batch_needs(items, layout, beside_frames=64 * config.n_step))


def _require_memory(needs: Needs) -> None:
    total, memory = sum(needs.values()), usable_memory()
    if total > memory:
        raise InputError(
            f"This run needs over {total / 1e9:,.1f} GB beside replay, and this machine has "
            f"{memory / 1e9:.1f} GB. Most of it is for {max(needs, key=needs.__getitem__)}."
        )


def _shapes_of(algorithm: Algorithm) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(algorithm.param_shapes())]


def _layer_widths(params: list[tuple[int, ...]]) -> list[int]:
    """The outputs of each matrix or kernel, which a forward pass holds for every sample."""
    return [shape[-1] for shape in params if len(shape) > 1]


def _learner_needs(config: Config, params: list[tuple[int, ...]], layout: Layout) -> Needs:
    network = _FLOAT * _COPIES_OF_PARAMETERS * sum(map(math.prod, params))
    per_sample = 2 * sum(_layer_widths(params)) + loss_terms(config)
    update = _FLOAT * per_sample * config.batch_size * layout.length
    return {
        "the network. Lower hidden_sizes, frame_stack or the number of atoms": network,
        "an update. Lower batch_size, hidden_sizes or the number of atoms": update,
    }


def _batch_needs(items: int, layout: Layout, beside_frames: int) -> Needs:
    remedy = "batches. Lower batch_size, frame_stack, updates_per_call or prefetch_size"
    return {remedy: items * (layout.sampled_bytes + beside_frames)}


def _acting_needs(task: Task, params: list[tuple[int, ...]], copies: int) -> Needs:
    config = task.config
    frame, actions = task.layout.observation_dtype.itemsize, task.spec.actions.exists.size
    actions = 0 if task.spec.candidates else actions
    steps = min(config.block_steps, -(-config.steps // config.envs_per_actor))
    per_step = frame + 16 * (actions + config.frame_stack + config.n_step)
    block = steps * (config.envs_per_actor * per_step + _BYTES_PER_MOVE)
    per_copy = 2 * config.frame_stack * frame + _FLOAT * max(_layer_widths(params), default=0)
    if config.vectorization == "subprocess":
        per_copy += _BYTES_PER_PROCESS
    return {
        "a block. Lower block_steps, envs_per_actor, n_step or frame_stack": block,
        "the environments. Lower envs_per_actor, actors or frame_stack": copies * per_copy,
    }
