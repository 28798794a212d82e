"""The least CPU time that a piece of work could take: in its simulator, and in matrix products."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.extend.core
import numpy as np
from pettingzoo import AECEnv

from qfleet.learners import learner
from qfleet.learners.devices import fused_call


class Play(NamedTuple):
    """The CPU seconds of a simulator alone."""

    step: float
    episode: float


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def bare_play(env: Any, seconds: float = 0.3) -> Play:
    """Times a simulator under the first action that is allowed, which costs nothing to choose."""
    started, steps, episodes = time.process_time(), 0, 0
    while time.process_time() - started < seconds:
        env.reset(seed=None if episodes else 0)
        episodes, has_ended = episodes + 1, False
        while not has_ended:
            steps += 1
            if isinstance(env, AECEnv):
                env.step(env.last()[0]["action_mask"].argmax())
                has_ended = any(env.terminations.values())
            else:
                has_ended = any(env.step(0)[2:4])
    spent = time.process_time() - started
    return Play(spent / steps, spent / episodes)


def seconds_per_multiplication() -> float:
    """The time of one multiplication, in matrices large enough to run at the processor's best."""
    matrix = np.ones((512, 512), np.float32)
    return min(cpu_seconds(lambda: matrix @ matrix) for _ in range(20)) / 512**3


def multiplications(jaxpr: Any) -> int:
    """Those of the matrix products and convolutions in a program."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            [summed, _], _ = params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += equation.outvars[0].aval.size * depth
        elif name == "conv_general_dilated":
            kernel, outputs = equation.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
            total += equation.outvars[0].aval.size * kernel.size // kernel.shape[outputs]
        inner = jax.extend.core.jaxprs_in_params(params)
        total += params.get("length", 1) * sum(map(multiplications, inner))
    return total


@contextlib.contextmanager
def counted_updates() -> Iterator[Callable[[], float]]:
    """Watches a learner's calls. Gives a function for the multiplications in them all."""
    usual, updates = learner.compile_call, []
    calls: collections.Counter[Any] = collections.Counter()
    examples: dict[Any, Any] = {}  # The arguments of one call, for each shape of batch.

    def compile_call(update: Any, *arguments: Any) -> Any:
        call = usual(update, *arguments)
        updates.append(update)

        def counted(state: Any, batches: Any, *rest: Any) -> Any:
            shapes = tuple(x.shape for x in jax.tree.leaves(batches))
            if shapes not in examples:
                examples[shapes] = jax.eval_shape(lambda: (state, batches, *rest))
            calls[shapes] += 1
            return call(state, batches, *rest)

        return counted

    def in_all() -> float:
        trace = jax.make_jaxpr(fused_call(updates[0]))
        each = {shapes: multiplications(trace(*x).jaxpr) for shapes, x in examples.items()}
        return sum(each[shapes] * count for shapes, count in calls.items())

    with mock.patch.object(learner, "compile_call", compile_call):
        yield in_all
