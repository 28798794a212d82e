"""What is refused or said before a run makes anything."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from qfleet.agents.task import Task
from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, notify
from qfleet.learners.learner import make_limiter
from qfleet.replay.capacity import usable_memory
from qfleet.replay.table import Layout

_COPIES_OF_PARAMETERS = 8  # Online, target, Adam's two, the gradient, and those that are sent.
_BYTES_PER_PROCESS = 10 * 2**20
_BYTES_PER_MOVE = 2000  # Python's objects for one step of a block.


def check_environment(task: Task, chosen: Mapping[str, Any]) -> None:
    """For a new run. `chosen` are the user's settings."""
    config, found = task.config, task.inspection
    assert found
    wanted = chosen.get("envs_per_actor", 1)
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
    shares_process = config.launch == "local" and config.max_copies != 1
    shares_process |= max(config.envs_per_actor, task.evaluation_copies) > 1
    has_two = (config.max_copies or math.inf) >= 2 * (task.source.fixed_count or 1)
    if shares_process and has_two and config.vectorization != "subprocess":
        task.source.require_independent_copies(task.spec, config.vectorization)
    task.source.require_sound_trials(task.spec, config.vectorization)
    for name, space in found.left_out.items():
        if isinstance(space, spaces.Sequence | spaces.Graph | spaces.OneOf):
            raise InputError(
                f"{name} is a {type(space).__name__}, which qfleet cannot read, so the agent would "
                "be blind to it. Name a function in wrappers that pads it to a Box. To train "
                "without it, name the other fields in observation_keys."
            )
    if found.left_out:
        notify(
            f"Left out, for not being numbers: {', '.join(found.left_out)}. If the task depends on "
            "that, turn it into numbers with one of wrappers."
        )
    if config.action_mask not in (MASK, None, chosen.get("action_mask")):
        notify(f"Allowed actions are read from {config.action_mask}; see action_mask.")


def check_self_play(task: Task) -> None:
    config, players = task.config, task.spec.players
    if not players:
        return
    refusals = {
        "memory, or any agent that remembers": dataclasses.replace(
            task.algorithm, is_greedy=True
        ).state_shape,
        "a frame_stack": config.frame_stack > 1,
        "demonstrations": config.own.get("demonstrations") is not None,
    }
    for what in filter(refusals.get, refusals):
        raise InputError(
            f"Self-play cannot have {what}: the two sides' moves would be mixed in it. Leave that "
            f"out, or train one side against an opponent, as in seat={players[0]}."
        )


def check_sizes(task: Task, actors_take_turns: bool = False) -> None:
    """Refuses sizes that cannot fit in memory, by low estimates that need nothing to be built."""
    config, layout = task.config, task.layout
    _require_memory(_learner_bytes(config, task.spec, layout) | _acting_bytes(task))


def check_learner_sizes(config: Config, spec: Spec, layout: Layout) -> None:
    """The same, for a run on a log."""
    needs = _learner_bytes(config, spec, layout)
    items = config.batch_size * (config.updates_per_call or 1) * (1 + config.prefetch_size)
    _require_memory(needs | _batch_bytes(items, layout, 64 * config.n_step))


def _require_memory(needs: Mapping[str, float]) -> None:
    memory = usable_memory()
    if (total := sum(needs.values())) > memory:
        raise InputError(
            f"This run needs over {total / 1e9:,.1f} GB beside replay, and this machine has "
            f"{memory / 1e9:.1f} GB. Most of it is for {max(needs, key=needs.__getitem__)}."
        )


def _widths(config: Config, spec: Spec) -> tuple[int, ...]:
    inputs = sum(sum(x.categories) or x.size for x in spec.fields if not x.is_image)
    memory = (4 * config.memory_size,) * (config.memory != "none")
    return (
        inputs * config.frame_stack * (not config.has_own_torso),
        *memory,
        *config.hidden_sizes,
        spec.actions.exists.size * _atoms(config),
    )


def _atoms(config: Config) -> int:
    return config.num_atoms if config.has_support else config.own.get("num_quantiles", 1)


def _learner_bytes(config: Config, spec: Spec, layout: Layout) -> dict[str, float]:
    widths, atoms = _widths(config, spec), _atoms(config)
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    per_sample = 2 * sum(widths) + atoms * config.own.get("target_quantiles", atoms)
    network = 4 * weights * _COPIES_OF_PARAMETERS
    update = 4 * per_sample * config.batch_size * layout.length
    return {
        "the network. Lower hidden_sizes, frame_stack or the number of atoms": network,
        "an update. Lower batch_size, hidden_sizes or the number of atoms": update,
    }


def _batch_bytes(items: int, layout: Layout, beside_frames: int = 32) -> dict[str, float]:
    remedy = "batches. Lower batch_size, frame_stack, updates_per_call or prefetch_size"
    return {remedy: items * (layout.sampled_bytes + beside_frames)}


def _acting_bytes(task: Task) -> dict[str, float]:
    config, layout = task.config, task.layout
    frame, actions = layout.observation_dtype.itemsize, task.spec.actions.exists.size
    items = make_limiter(config, layout, config.envs_per_actor).samples_per_call // layout.length
    items = config.envs_per_actor if layout.is_rollout else items * (1 + config.prefetch_size)
    copies = config.envs_per_actor * (config.actors if config.launch == "local" else 1)
    steps = min(config.block_steps, -(-config.steps // config.envs_per_actor))
    per_step = frame + 16 * (actions + config.frame_stack + config.n_step)
    per_copy = 2 * config.frame_stack * frame + 4 * max(_widths(config, task.spec))
    per_copy += _BYTES_PER_PROCESS * (config.vectorization == "subprocess")
    block = steps * (config.envs_per_actor * per_step + _BYTES_PER_MOVE)
    return {
        **_batch_bytes(items, layout),
        "a block. Lower block_steps, envs_per_actor, n_step or frame_stack": block,
        "the environments. Lower envs_per_actor, actors or frame_stack": copies * per_copy,
    }
