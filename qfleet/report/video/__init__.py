"""Films one greedy episode."""

import contextlib
import errno
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from qfleet.actors.exploration import nearly_greedy
from qfleet.envs.batched import GymnasiumVectorEnvs
from qfleet.envs.spec import Observation
from qfleet.envs.stacking import FrameStack
from qfleet.errors import RunError, notify
from qfleet.policy.evaluation import SavedRun
from qfleet.report.video.camera import Camera
from qfleet.report.video.encoders import ENCODERS
from qfleet.seeds import derive_seed
from qfleet.system.files import prepare_output

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def film_episode(run: SavedRun, path: Path) -> None:
    """Writes each frame as it comes, so a long episode takes no more memory than a short one."""
    prepare_output(path, ENCODERS)
    config, seed = run.task.config, derive_seed(run.task.config.seed, "video")
    partial = path.with_name(f".{path.name}.partial")
    with contextlib.closing(Camera(run.task.source, run.task.spec, seed)) as camera:
        play = _play_vector if isinstance(camera.env, VectorEnv) else _play_single
        moments = play(run, camera.env, seed)
        frames = map(camera.shoot, itertools.islice(moments, config.eval_max_steps + 1))
        try:
            ENCODERS[path.suffix.lower()](frames, camera.fps, partial)
            partial.replace(path)
        except OSError as error:
            if error.errno not in _WRITE_ERRORS:  # It came from the environment.
                raise
            raise RunError(f"Cannot write {path}: {error.strerror}.") from None
        finally:
            partial.unlink(missing_ok=True)
    notify(f"Wrote {path}")


def _play_single(run: SavedRun, env: gymnasium.Env[Any, Any], seed: int) -> Iterator[Observation]:
    """Steps it directly: `SyncEnvs` would reset it before its last state could be drawn."""
    random = np.random.default_rng(seed)
    nest, info = env.reset(seed=seed)
    observation = run.task.spec.stack([nest], [info])
    stack = FrameStack(observation, run.task.config.frame_stack)
    yield observation
    terminated = truncated = False
    while not (terminated or truncated):
        action = run.task.spec.actions.decode(_best(run, stack, random))[0]
        nest, _, terminated, truncated, info = env.step(action if action.ndim else action.item())
        observation = run.task.spec.stack([nest], [info])
        stack.push(observation, np.zeros(1, bool))
        yield observation


def _play_vector(run: SavedRun, env: VectorEnv, seed: int) -> Iterator[Observation]:
    """Plays one episode of the environment at index 0."""
    envs = GymnasiumVectorEnvs(env, run.task.spec)
    random = np.random.default_rng(seed)
    observation = envs.reset(seed)
    stack = FrameStack(observation, run.task.config.frame_stack)
    yield observation
    while True:
        step = envs.step(_best(run, stack, random))
        stack.push(step.observation, step.first)
        if not step.first[0]:  # Or else it has been reset, and shows the next episode.
            yield step.observation
        if step.ended[0]:
            return


def _best(run: SavedRun, stack: FrameStack, random: np.random.Generator) -> np.ndarray:
    scores = run.forward(run.params, stack.frames)
    return nearly_greedy(scores, run.task.config.eval_epsilon, random)
