"""Films one greedy episode."""

import contextlib
import errno
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from qfleet.actors.greedy import play_greedily
from qfleet.actors.horizon import limits_of
from qfleet.envs.batched import GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.spec import Observation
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
    seed = derive_seed(run.task.config.seed, "video")
    partial = path.with_name(f".{path.name}.partial")
    with contextlib.closing(Camera(run.task.source, run.task.spec, seed)) as camera:
        frames = map(camera.shoot, _observations(run, camera.env, seed))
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


def _observations(run: SavedRun, env: Any, seed: int) -> Iterator[Observation]:
    """One episode of the environment at index 0."""
    spec, is_vector = run.task.spec, isinstance(env, VectorEnv)
    # A reset would come before the last state could be drawn.
    envs = GymnasiumVectorEnvs(env, spec) if is_vector else SyncEnvs([env], spec, resets=False)
    first, moves = play_greedily(
        run.forward, run.params, envs, run.task.config, seed, run.task.match
    )
    yield first
    for _, step, *_ in itertools.islice(moves, limits_of(run.task.config, run.horizon).cut_at):
        if not step.first[0]:  # Or else it has been reset, and shows the next episode.
            yield step.observation
        if step.ended[0]:
            return
