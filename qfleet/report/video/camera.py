"""Pictures of an environment: its own rendering, or else an observation that is an image."""

import colorsys
import os
import warnings

import gymnasium
import numpy as np
from PIL import Image

from qfleet.envs.fields import Field
from qfleet.envs.source import EnvSource
from qfleet.envs.spec import Observation, Spec
from qfleet.errors import InputError, notify

_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",  # Its greeting would spoil the output of --json.
}
_DEFAULT_FPS = 15.0
_SMALLEST_SIDE = 256  # Smaller pictures are enlarged, since players would blur them.


class Camera:
    """Makes the environment. Of a vector environment it shows the one at index 0."""

    def __init__(self, source: EnvSource, spec: Spec, seed: int) -> None:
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
                self._refusal = f" Asked for that mode, it raised {error!r}."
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
        zoom = -(-_SMALLEST_SIDE // max(picture.size))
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
        for field in [] if self._spec.agents else images + boards:
            notify(f"The environment renders no pictures, so the video shows {field.name}.")
            return field
        raise InputError(
            "The environment cannot be filmed: it renders no pictures, and its observation is "
            'not an image. Have it take render_mode="rgb_array" and return an RGB array from '
            f"render(), or leave out --video.{self._refusal}"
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
    """None unless it is a grey, RGB or RGBA picture."""
    if frame.dtype.kind not in "biuf" or frame.ndim not in (2, 3) or not frame.size:
        return None
    if frame.ndim == 3 and frame.shape[-1] not in (1, 3, 4):
        return None
    if frame.dtype.kind in "bf" and frame.max() <= 1:
        frame = frame * 255.0
    pixels = frame if frame.dtype == np.uint8 else frame.clip(0, 255).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
