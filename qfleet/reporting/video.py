"""Films one greedy episode, as a GIF or an MP4.

The pictures are the environment's own rendering or, if it has none, an observation that is an
image. Each frame is written as it comes, so a long episode takes no more memory than a short one.
"""

import colorsys
import contextlib
import errno
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from PIL import GifImagePlugin, Image, ImageChops

from qfleet.actors.greedy import play_greedily
from qfleet.actors.scores import limits_of
from qfleet.envs.batched import BatchedEnv, GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.make import EnvFactory
from qfleet.envs.spec import Field, Observation, Spec
from qfleet.errors import InputError, RunError, by_caller, display_value, notify
from qfleet.policy.evaluation import SavedRun
from qfleet.seeds import derive_seed
from qfleet.system.files import prepare_output

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHORTEST_GIF_DELAY = 2  # In hundredths of a second. Browsers slow anything shorter to 10.
_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",  # Its greeting would spoil the output of --json.
}
_DEFAULT_FPS = 15.0
_SMALLEST_SIDE = 256  # Smaller pictures are enlarged, since players would blur them.


def film_episode(run: SavedRun, path: Path) -> None:
    """Writes the video to `path`. An earlier file there stays until the new one is whole."""
    prepare_output(path, _ENCODERS)
    seed = derive_seed(run.task.config.seed, "video")
    partial = path.with_name(f".{path.name}.partial")
    with contextlib.closing(Camera(run.task.source, run.task.spec, seed)) as camera:
        frames = map(camera.shoot, _observations(run, camera.env, seed))
        try:
            _ENCODERS[path.suffix.lower()](frames, camera.fps, partial)
            partial.replace(path)
        except OSError as error:
            if error.errno not in _WRITE_ERRORS:  # It came from the environment.
                raise
            raise RunError(f"Cannot write {path}: {error.strerror}.") from None
        finally:
            partial.unlink(missing_ok=True)
    notify(f"Wrote {path}")


def _observations(
    run: SavedRun, env: gymnasium.Env | VectorEnv, seed: int
) -> Iterator[Observation]:
    """Plays one episode of the copy at index 0, and pauses at each of its states."""
    envs: BatchedEnv
    if isinstance(env, VectorEnv):
        envs = GymnasiumVectorEnvs(env, run.task.spec)
    else:  # A reset would come before the last state could be drawn.
        envs = SyncEnvs([env], run.task.spec, resets=False)
    first, moves = play_greedily(
        run.forward, run.params, envs, run.task.config, seed, run.task.match
    )
    yield first
    for _, step, *_ in itertools.islice(moves, limits_of(run.task.config, run.horizon).cut_at):
        if not step.first[0]:  # Or else it has been reset, and shows the next episode.
            yield step.observation
        if step.ended[0]:
            return


class Camera:
    """Makes an environment and takes pictures of it, or of the first copy in a vector."""

    def __init__(self, source: EnvFactory, spec: Spec, seed: int) -> None:
        for name, value in _HEADLESS.items():
            os.environ.setdefault(name, value)
        self._spec = spec
        self._refusal = ""
        self._board: _Board | None = None
        self._size: tuple[int, int] | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*render.mode.*")
            try:
                self.env = source.make(seed, render_mode="rgb_array")
            except (AssertionError, TypeError, ValueError, gymnasium.error.Error) as error:
                # These are the ways in which environments refuse a mode. It may render anyway.
                self._refusal = f" Asked for that mode, it raised {display_value(error)}."
                self.env = source.make(seed)
        fps = self.env.metadata.get("render_fps")
        self.fps = float(fps) if fps and fps > 0 else _DEFAULT_FPS

    def shoot(self, observation: Observation) -> Image.Image:
        """An RGB picture of this moment. Each has the size of the first."""
        pixels = self._board.paint(observation) if self._board else self._rendering()
        if pixels is None:
            if self._size:
                raise InputError("The environment's render stopped returning pictures.")
            self._board = _Board(self._image_field())
            pixels = self._board.paint(observation)
        picture = Image.fromarray(pixels).convert("RGB")
        zoom = math.ceil(_SMALLEST_SIDE / max(picture.size))
        self._size = self._size or (picture.width * zoom, picture.height * zoom)
        return picture.resize(self._size, Image.Resampling.NEAREST)

    def close(self) -> None:
        self.env.close()

    def _rendering(self) -> np.ndarray | None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*render.mode.*")
                frame = self.env.render()
        except NotImplementedError:
            return None
        except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
            remedy = "Install it with: pip install pygame-ce" if "pygame" in str(error) else error
            raise InputError(f"Drawing this environment needs another package. {remedy}") from None
        if isinstance(frame, list | tuple) or np.ndim(frame) == 4:  # From a vector.
            frame = frame[0] if len(frame) else None
        return _as_pixels(np.asarray(frame))

    def _image_field(self) -> Field:
        images = [field for field in self._spec.fields if field.is_image]
        boards = [f for f in self._spec.fields if len(f.shape) == 2 and min(f.shape) >= 5]
        if (images or boards) and not self._spec.agents:
            field = (images or boards)[0]
            notify(f"The environment renders no pictures, so the video shows {field.name}.")
            return field
        video = by_caller(command="--video", python="video")
        raise InputError(
            "The environment cannot be filmed: it renders no pictures, and its observation is "
            'not an image. Have it take render_mode="rgb_array" and return an RGB array from '
            f"render(), or leave out {video}.{self._refusal}"
        )


class _Board:
    """Paints an observation. Values other than pixels are scaled by the range seen so far."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._low, self._high = np.inf, -np.inf

    def paint(self, observation: Observation) -> np.ndarray:
        field = self._field
        planes = np.atleast_3d(observation[field.name][0]).astype(np.float64)
        if field.channels_first:
            planes = np.moveaxis(planes, 0, -1)
        channels, is_pixels = planes.shape[-1], field.scale != 1
        if not is_pixels:
            self._low, self._high = min(self._low, planes.min()), max(self._high, planes.max())
            planes = 255 * (planes - self._low) / (self._high - self._low or 1)
        if channels == 1 or (is_pixels and channels != 3):
            planes = planes.mean(axis=-1)
        elif channels != 3:  # One plane for each kind of object: give each a hue.
            planes = planes @ [colorsys.hsv_to_rgb(i / channels, 0.7, 1) for i in range(channels)]
        return planes.clip(0, 255).astype(np.uint8)


def _as_pixels(frame: np.ndarray) -> np.ndarray | None:
    """A rendered frame as bytes, or None if it is not a grey, RGB or RGBA picture."""
    if frame.dtype.kind not in "biuf" or frame.ndim not in (2, 3) or not frame.size:
        return None
    if frame.ndim == 3 and frame.shape[-1] not in (1, 3, 4):
        return None
    if frame.dtype.kind in "bf" and frame.max() <= 1:
        frame = frame * 255.0
    pixels = frame if frame.dtype == np.uint8 else frame.clip(0, 255).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _write_gif(frames: Iterator[Image.Image], fps: float, path: Path) -> None:
    """Writes a GIF frame by frame. Pillow's own `save` would hold them all until the last."""
    previous, elapsed = None, 0
    with path.open("wb") as file:
        for count, frame in enumerate(frames, 1):
            # Rounding the running total keeps the mean rate true.
            delay = round(100 * count / fps) - elapsed
            if previous is None:
                delay = max(delay, _SHORTEST_GIF_DELAY)
                file.writelines(GifImagePlugin.getheader(frame.quantize(), info={"loop": 0})[0])
                changed = (0, 0, *frame.size)
            elif delay < _SHORTEST_GIF_DELAY:
                continue
            else:
                changed = ImageChops.difference(frame, previous).getbbox() or (0, 0, 1, 1)
            patch = frame.crop(changed).quantize()
            options = {"duration": 10 * delay, "disposal": 1, "include_color_table": True}
            file.writelines(GifImagePlugin.getdata(patch, changed[:2], **options))
            previous, elapsed = frame, elapsed + delay
        file.write(b";")


def _write_mp4(frames: Iterator[Image.Image], fps: float, path: Path) -> None:
    try:
        import av
    except ImportError as error:
        raise InputError(
            f"Writing .mp4 needs the av package, which does not import ({error}). Install it "
            'with: pip install ".[video]" in a checkout of qfleet. Or write a .gif.'
        ) from None
    first = next(frames)
    # Every player takes the pixel format yuv420p, and it needs even sides.
    width, height = (side + side % 2 for side in first.size)
    rate = Fraction(fps).limit_denominator(1001)
    with av.open(str(path.absolute()), "w", "mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("h264", rate, width=width, height=height, pix_fmt="yuv420p")
        for frame in itertools.chain([first], frames):
            even = frame.resize((width, height), Image.Resampling.NEAREST)
            container.mux(stream.encode(av.VideoFrame.from_image(even)))
        container.mux(stream.encode(None))


_ENCODERS = {".gif": _write_gif, ".mp4": _write_mp4}
